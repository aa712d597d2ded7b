"""Writes out the ops that hide products against a weight, and puts back those that stay in float."""

import inspect
from collections.abc import Callable, Container, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import map_arg

from qcompile import ir
from qcompile._torch import dynamo, tracing
from qcompile.patterns import match_product
from qcompile.patterns.contraction import Declined, Weight
from qcompile.patterns.indirect import INDIRECT
from qcompile.patterns.weights import match_chosen, source_of


class Decomposition(NamedTuple):
    old: list[Node]
    """The op and what only serves it. They stay in the graph, unread, until `settle`."""
    new: list[Node]
    results: dict[Node, Node]
    """The new node for each old one that the rest of the graph read."""


def decompose(graph: Graph, weights: Container[Node]) -> list[Decomposition]:
    candidates = [
        node for node in graph.nodes if ir.op_name(node) in INDIRECT and not _is_direct(node, weights)
    ]
    if not candidates:
        return []
    epochs, autocasts = ir.epochs(graph), tracing.autocasts(graph)

    def is_weight(node: Node) -> bool:
        return bool((source := source_of(node)) and source.weight in weights)

    decompositions = []
    for node in candidates:
        operands: dict[Node, Any] = {
            source: Weight(source) for source in node.all_input_nodes if is_weight(source)
        }  # type: ignore[arg-type]
        gathers = []
        for source in node.all_input_nodes:
            found = None if source in operands else match_chosen(source)
            # The choice is read later than it was, so nothing may write in between.
            if found and is_weight(found[0].stack) and epochs.get(found[1][-1]) == epochs[node]:
                operands[source] = found[0]
                gathers += found[1]
        if operands and (written := _written_out(node, operands, autocasts[node])):
            decompositions.append(written._replace(old=[*gathers, *written.old]))
    return decompositions


def settle(decompositions: Sequence[Decomposition], quantized: Container[Node]) -> None:
    """Keeps those with a product that is quantized. In float, torch's own op is the faster."""
    unused = []
    for old, new, results in decompositions:
        is_kept = any(node in quantized for node in new)
        unused += old if is_kept else new
        for original, result in () if is_kept else results.items():
            result.replace_all_uses_with(original, lambda user, new=new: user not in new)  # type: ignore[misc]
    if unused:
        ir.erase_unused(unused[0].graph, unused)


def _is_direct(node: Node, weights: Container[Node]) -> bool:
    return bool((found := match_product(node)) and found[0].weight in weights)


def _written_out(node: Node, operands: dict[Node, Any], autocasts: Sequence[Any]) -> Decomposition | None:
    row = INDIRECT[ir.op_name(node)]
    inputs: dict[Node, None] = {}
    for source in node.all_input_nodes:
        map_arg(operands.get(source, source), inputs.setdefault)
    expected = ir.value(node)
    parts = {user: user.args[1] for user in node.users} if isinstance(expected, tuple) else {}
    weights = {operand[0] for operand in operands.values()}
    are_plain = all(map(dynamo.is_plain_tensor, chain(*map(ir.tensors, {node, *inputs} - weights))))
    if not are_plain or any(ir.op_name(user) != "getitem" for user in parts) or not _takes(row, node):
        return None

    def compute(*values: Any) -> Any:
        given = dict(zip(inputs, values, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), lambda n: map_arg(operands.get(n, n), given.get))
        results = row(*args, **kwargs)
        if isinstance(expected, tuple):
            return tuple(map(_laid_out_like, results, expected))
        return _laid_out_like(results, expected)

    try:
        traced = tracing.trace(compute, [ir.value(source) for source in inputs], autocasts)
    except (Declined, GuardOnDataDependentSymNode):
        return None
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with node.graph.inserting_before(node):
        output: Any = node.graph.graph_copy(traced, copies)
    new = [copy for copy in copies.values() if copy not in inputs]
    for copy in new:
        copy.meta = {"example_value": copy.meta.get("val"), "stack_trace": node.meta.get("stack_trace")}
    results = (
        {user: output[index] for user, index in parts.items() if user.users} if parts else {node: output}
    )
    for original, result in results.items():
        original.replace_all_uses_with(result)
    return Decomposition([node, *parts], new, results)


def _takes(row: Callable[..., Any], node: Node) -> bool:
    try:
        inspect.signature(row).bind(*node.args, **node.kwargs)
    except TypeError:
        return False
    return True


def _laid_out_like(result: Any, expected: Any) -> Any:
    """Later views may rely on the strides that eager mode gave."""
    if not isinstance(expected, Tensor):
        return result
    if result.dtype != expected.dtype:
        raise Declined
    order = list(range(expected.dim()))
    with tracing.untraced():
        if not ir.is_contiguous(expected):
            order.sort(key=lambda axis: -(dynamo.traced_count([expected.stride(axis)]) or 0))
        if ir.is_contiguous(result.permute(order)):
            return result
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
