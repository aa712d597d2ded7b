"""Moves the 16-bit convolutions and products that stay torch's to fp32, on CPUs that cannot multiply 16 bits.

There torch falls back on loops that take up to sixty times as long. Results are still rounded to their dtype.
"""

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node, map_arg

from qcompile import _torch, ir
from qcompile._torch import dynamo, tracing

_CONVOLUTIONS = {f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)}
_OPS = {*_CONVOLUTIONS, "linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"}

_FEWEST_ROWS = 16
"""With fewer, copying the other factor takes longer than the slow product."""
_MOST_COPIED_VALUES = 1 << 24
"""Of a weight or a cache, whose copy could be far larger than anything else that the call allocates."""


def widen(graph: Graph) -> None:
    held = {storage for node in graph.find_nodes(op="placeholder") for storage in ir.storages(node)}
    for node in list(graph.nodes):
        name = ir.op_name(node)
        if name in _OPS and _is_slow(node) and (name in _CONVOLUTIONS or _repays_copies(node, held)):
            _move_to_fp32(node)


def _factors(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if not isinstance(ir.value(source), SymInt)]


def _is_slow(node: Node) -> bool:
    result, *factors = tensors = [ir.value(each) for each in (node, *_factors(node))]
    # An `einsum` of one tensor may be a view.
    if ir.is_barrier(node) or len(factors) < 2 or not all(map(dynamo.is_plain_tensor, tensors)):
        return False
    are_alike = all(each.dtype == result.dtype and not dynamo.is_transformed(each) for each in tensors)
    return are_alike and result.is_cpu and _torch.lacks_cpu_products(result.dtype)


def _repays_copies(node: Node, held: set[int]) -> bool:
    """By the sizes that were traced. Those that depend on the data count as small."""
    rows = dynamo.traced_count(ir.value(node).shape[:-1]) or 0
    copied = [ir.value(each).shape for each in _factors(node) if ir.storages(each) & held]
    return rows >= _FEWEST_ROWS and all((dynamo.traced_count(s) or 0) <= _MOST_COPIED_VALUES for s in copied)


def _move_to_fp32(node: Node) -> None:
    values = {source: ir.value(source) for source in node.all_input_nodes}
    function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    with tracing.keeping_symbols():
        values |= {source: values[source].float() for source in _factors(node)}
        args, kwargs = map_arg((node.args, node.kwargs), values.get)
        narrow, wide = ir.value(node), function(*args, **kwargs)
    # Autocast would undo the casts, and later views have been traced on these strides.
    if wide.dtype != torch.float32 or not ir.same_sizes(wide.stride(), narrow.stride()):
        return
    with node.graph.inserting_before(node):
        for source in _factors(node):
            node.replace_input_with(source, _cast(source, values[source]))
    with node.graph.inserting_after(node):
        rounded = _cast(node, narrow)
    node.replace_all_uses_with(rounded, lambda user: user is not rounded)
    node.meta["example_value"] = wide


def _cast(source: Node, result: Tensor) -> Node:
    node = ir.call(source.graph, "to", source, result.dtype)
    node.meta["example_value"] = result
    return node
