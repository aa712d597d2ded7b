"""A chain of pointwise ops after a product: bias, activation, scale, residual, in any order."""

import heapq
import math
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qcompile import ir
from qcompile._torch import dynamo
from qcompile.gemm import FLOAT_DTYPES
from qcompile.patterns.activations import POINTWISE

LARGEST_TREE = 128
"""An epilogue's key spells out its tree, which a chain that reuses its values can double at every op."""


class Region(NamedTuple):
    """The part of the graph that a chain may use."""

    order: Mapping[Node, int]
    epochs: Mapping[Node, int]
    """Counts the barriers before each node. A chain stays within the epoch of its products."""
    taken: Container[Node]
    """What other chains have absorbed."""
    deadline: int
    """Tensors from outside the chain must be there before this place in `order`."""


class Chain(NamedTuple):
    """Products and the ops after them, in graph order. Only the last node is read from outside."""

    products: tuple[Node, ...]
    ops: tuple[Node, ...]

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (*self.products, *self.ops)

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    def expression(
        self, leaf: Callable[[Node, Node], sympy.Expr], products: Sequence[sympy.Expr]
    ) -> sympy.Expr:
        """`leaf(tensor, reader)` names each tensor that comes from outside the chain."""
        values = dict(zip(self.products, products, strict=True))

        def lookup(reader: Node, node: Node) -> sympy.Expr:
            return values[node] if node in values else leaf(node, reader)

        for op in self.ops:
            values[op] = translate(op, partial(lookup, op))
        return values[self.result]

    def operands(self) -> list[Node]:
        inside = set(self.nodes)
        return [n for op in self.ops if not ir.keeps_rows(op) for n in op.all_input_nodes if n not in inside]


def operand_kind(tensor: Any, result: Tensor) -> Literal["vector", "matrix"] | None:
    """How a kernel would read `tensor` in an op that gives `result`, if it can."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_DTYPES or tensor.device != result.device:
        return None
    if dynamo.is_transformed(tensor):
        return None
    if tensor.dim() > 1 and ir.same_shape(tensor, result):
        return "matrix"
    one_row = tensor.dim() and all(statically_known_true(size == 1) for size in tensor.shape[:-1])
    return "vector" if one_row and statically_known_true(tensor.shape[-1] == result.shape[-1]) else None


def longest_chain(product: Node, siblings: Sequence[Node], region: Region) -> Chain | None:
    return chain_from((product,), region)


def chain_from(products: tuple[Node, ...], region: Region) -> Chain | None:
    """The longest chain whose result depends on all the products."""
    reached = _reach(products, region)
    for result in reversed(reached):
        if _widens(result):
            continue  # the kernel would only write twice the bytes
        cone = {result}
        for node in reversed(reached):
            if node in cone and node not in products:
                cone.update(argument for argument in node.all_input_nodes if argument in reached)
        if cone.issuperset(products) and all(cone.issuperset(node.users) for node in cone - {result}):
            return Chain(products, tuple(node for node in reached if node in cone and node not in products))
    return None


def _widens(node: Node) -> bool:
    return ir.op_name(node) == "to" and ir.value(node).dtype == torch.float32


def _reach(products: tuple[Node, ...], region: Region) -> dict[Node, int]:
    """All that could be computed from the products, in graph order, with the size of each node's tree."""
    reached = dict.fromkeys(products, 1)
    frontier = [(region.order[user], user) for user in {user for node in products for user in node.users}]
    heapq.heapify(frontier)
    seen = {user for _, user in frontier}
    while frontier:
        _, node = heapq.heappop(frontier)
        size = 1 + sum(reached.get(argument, 1) for argument in node.args if isinstance(argument, Node))
        size *= 4 if ir.op_name(node) in ("pow", "square", "hardswish") else 1
        if node in reached or size > LARGEST_TREE or not _fits(node, reached, region):
            continue
        reached[node] = size
        for user in node.users.keys() - seen:
            seen.add(user)
            heapq.heappush(frontier, (region.order[user], user))
    return reached


def _fits(node: Node, reached: Mapping[Node, int], region: Region) -> bool:
    result = ir.value(node)
    if node in region.taken or region.epochs[node] != region.epochs[next(iter(reached))]:
        return False
    # Kernels write contiguous results, and later views may rely on the strides that eager mode gave.
    if not isinstance(result, Tensor) or result.dtype not in FLOAT_DTYPES or not ir.is_contiguous(result):
        return False
    if ir.keeps_rows(node):
        return node.args[0] in reached
    if translate(node, lambda _: sympy.Symbol("x")) is None:
        return False
    return all(
        ir.same_shape(ir.value(argument), result)
        if argument in reached
        else region.order[argument] < region.deadline and operand_kind(ir.value(argument), result)
        for argument in node.all_input_nodes
    )


def translate(
    node: Node, lookup: Callable[[Node], sympy.Expr], table: Mapping[str, Callable[..., Any]] = POINTWISE
) -> sympy.Expr | None:
    if ir.keeps_rows(node):
        return lookup(node.args[0])  # type: ignore[arg-type]
    if any(
        isinstance(argument, float) and math.isnan(argument)
        for argument in (*node.args, *node.kwargs.values())
    ):
        return None
    args = [lookup(argument) if isinstance(argument, Node) else argument for argument in node.args]
    kwargs = {name: lookup(argument) for name, argument in node.kwargs.items() if isinstance(argument, Node)}
    return ir.apply(table, node, *args, **kwargs)
