"""Folds sibling linears, their quantize and dequantize nodes and their epilogues into `qlinear` nodes."""

import operator
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

from qcompile import epilogue, ir, numerics
from qcompile._torch import dynamo
from qcompile.gemm import GemmSpec, Operand, Output, qlinear
from qcompile.patterns import CHAINS, Chain, Region
from qcompile.patterns.chain import operand_kind

_LINEARS = (numerics.linear, numerics.linear_by_expert)


class _Linear(NamedTuple):
    """A node of `_LINEARS`, read back through its dequantize and quantize nodes."""

    x: Node
    weights: Node
    """The node that quantizes its weight and its siblings'."""
    bias: Node | None
    ends: Node | None
    scaffolding: list[Node]

    @classmethod
    def of(cls, node: Any) -> "_Linear":
        x, dequantized, third, *_ = node.args
        bias, ends = (third, None) if node.target is numerics.linear else (None, third)
        scaffolding = [dequantized, dequantized.args[0]]
        if x.target is numerics.dequantize_input:
            scaffolding += [x, x.args[0]]
            x = x.args[0].args[0]
        return cls(x, dequantized.args[0].args[0], bias, ends, scaffolding)


def fuse(graph: Graph) -> None:
    order = {node: index for index, node in enumerate(graph.nodes)}
    epochs = ir.epochs(graph)
    linears = {node: _Linear.of(node) for node in graph.nodes if node.target in _LINEARS}
    families = defaultdict(list)
    for node, linear in linears.items():
        families[linear.weights].append(node)

    # Going backwards gives `f(a) + g(b)` to g, which runs when f's result is there already.
    taken: dict[Node, None] = {}
    results: dict[Node, Node] = {}
    groups = []
    for siblings in reversed(families.values()):
        groups.append(_chains(siblings, order, epochs, taken))
        taken.update({node: None for chain in groups[-1] for node in chain.nodes})
    for chains in reversed(groups):
        results.update(_emit(graph, chains, linears, order))
    for old, new in results.items():
        old.replace_all_uses_with(new)
    ir.erase_unused(graph, [*taken, *(node for linear in linears.values() for node in linear.scaffolding)])


def _chains(
    siblings: list[Node], order: dict[Node, int], epochs: dict[Node, int], taken: dict[Node, None]
) -> list[Chain]:
    """One launch gives all the results where the first of them stood, so it can read nothing later."""
    deadline = len(order)
    while True:
        chains: list[Chain] = []
        mine: dict[Node, None] = {}
        region = Region(order, epochs, ChainMap(mine, taken), deadline)
        for index, product in enumerate(siblings):
            if product not in mine:
                free = [other for other in siblings[index + 1 :] if other not in mine]
                chains.append(next(filter(None, (pattern(product, free, region) for pattern in CHAINS))))
                mine.update(dict.fromkeys(chains[-1].nodes))
        deadline = min(deadline, *(order[chain.result] for chain in chains))
        if all(order[operand] < deadline for chain in chains for operand in chain.operands()):
            return chains


def _emit(
    graph: Graph, chains: Sequence[Chain], linears: dict[Node, _Linear], order: dict[Node, int]
) -> dict[Node, Node]:
    """Adds the `qlinear`, and returns what replaces each chain's result."""
    products = sorted((node for chain in chains for node in chain.products), key=order.__getitem__)
    first = linears[products[0]]
    k = int(ir.value(first.x).shape[-1])
    widths = tuple(int(ir.value(node).shape[-1]) for node in products)
    operands: list[tuple[Node, Operand]] = []
    if first.ends:
        operands.append((first.ends, Operand("ends", ir.value(first.ends).dtype)))
    outputs = tuple(_output(chain, products, linears, operands) for chain in chains)
    scheme = first.weights.meta["recipe"].scheme
    kinds, experts = tuple(kind for _, kind in operands), len(ir.value(first.ends)) if first.ends else 0
    spec = GemmSpec(scheme, k, widths, ir.value(first.x).dtype, kinds, outputs, experts=experts)

    with graph.inserting_before(min((chain.result for chain in chains), key=order.__getitem__)):
        tensors = [flattened(graph, node, 2 if operand.kind == "matrix" else 1) for node, operand in operands]
        x = flattened(graph, first.x, 2)
        fused = ir.call(graph, qlinear, x, first.weights, tensors, spec.key)
        fused.meta["rows"] = dynamo.traced_count(ir.value(first.x).shape[:-1])

    results = {}
    for index, chain in enumerate(chains):
        with graph.inserting_before(chain.result):
            results[chain.result] = _unflattened(
                graph, ir.call(graph, operator.getitem, fused, index), chain, linears
            )
    return results


def _output(
    chain: Chain, products: list[Node], linears: dict[Node, _Linear], operands: list[tuple[Node, Operand]]
) -> Output:
    """Appends the tensors that the chain reads to `operands`."""
    symbols: dict[Node, sympy.Expr] = {}

    def leaf(node: Node, reader: Node) -> sympy.Expr:
        if node not in symbols:
            kind = operand_kind(ir.value(node), ir.value(reader))
            assert kind is not None
            symbols[node] = epilogue.operand(len(operands))
            operands.append((node, Operand(kind, ir.value(node).dtype)))
        return symbols[node]

    indices = tuple(map(products.index, chain.products))
    starts = []
    for index, node in zip(indices, chain.products, strict=True):
        product, bias = epilogue.product(index), linears[node].bias
        starts.append(product if bias is None else epilogue.call("add", product, leaf(bias, node)))
    return Output(indices, chain.expression(leaf, starts), ir.value(chain.result).dtype)


def flattened(graph: Graph, node: Node, dimensions: int) -> Node:
    value = ir.value(node)
    if value.dim() == dimensions:
        return node
    return ir.call(graph, "reshape", node, *[-1, int(value.shape[-1])][-dimensions:])


def _unflattened(graph: Graph, matrix: Node, chain: Chain, linears: dict[Node, _Linear]) -> Node:
    """Gives [M, N] the shape of the chain's result, which is that of a view in it or of a product."""
    result = ir.value(chain.result)
    if result.dim() == 2:
        return ir.take_over(matrix, chain.result)
    views = [op for op in chain.ops if ir.keeps_rows(op) and ir.same_shape(ir.value(op), result)]
    if views and result.dim() > 1:
        given = (*views[0].args[1:], *views[0].kwargs.values())
        sizes: Any = given[0] if len(given) == 1 else given
    else:
        x = linears[chain.products[0]].x
        rows = [
            size if isinstance(size, int) else ir.call(graph, "size", x, axis)
            for axis, size in enumerate(result.shape[:-1])
        ]
        sizes = [*rows, int(result.shape[-1])]
    # The function, not the method: AOTAutograd caches no graph that calls a method on an untraced value.
    return ir.take_over(ir.call(graph, torch.reshape, matrix, sizes), chain.result)
