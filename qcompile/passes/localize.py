"""Turns products of DTensors into products of this rank's shards, which the other passes treat like any."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qcompile import ir
from qcompile._torch import subclasses
from qcompile.patterns import match_product
from qcompile.reading import Part


def localize(graph: Graph) -> None:
    for node in list(graph.nodes):
        found = match_product(node) if subclasses.is_distributed(ir.value(node)) else None
        if found is None or not _needs_no_communication(found[0], ir.value(node)):
            continue
        (x, weight, transposed, bias, _), views = found
        result = ir.value(node)
        summands = [
            size
            for size, p in zip(result.device_mesh.shape, result.placements, strict=True)
            if p.is_partial()
        ]
        with graph.inserting_before(node):
            matrix = _traced(graph, "to_local", weight)
            matrix = _traced(graph, "t", matrix) if transposed else matrix
            own_bias = bias and _traced(graph, "to_local", bias)
            if own_bias and summands:  # the ranks' results are added up later
                own_bias = _traced(graph, torch.div, own_bias, torch.Size(summands).numel())
            product = _traced(
                graph, torch.nn.functional.linear, _traced(graph, "to_local", x), matrix, own_bias
            )
            whole = ir.call(graph, _distributing(result.placements, result.shape[-1]), product, x)
        ir.take_over(product, node).meta["example_value"] = _value_of(product)
        node.replace_all_uses_with(ir.take_over(whole, node))
        ir.erase_unused(graph, [node, *views])


def _needs_no_communication(product: ir.Product, result: Any) -> bool:
    """Along each axis of the mesh, the outputs, the inputs, the rows or nothing may be divided."""
    x, weight, bias = map(ir.value, (product.x, product.weight, product.bias))
    are_sharded = all(subclasses.is_distributed(t) for t in (x, weight, bias) if t is not None)
    if not are_sharded or isinstance(product.reading, Part):
        return False
    if (bias is not None and bias.dim() != 1) or not x.dtype == weight.dtype == result.dtype:
        return False
    n, k, last = (*((1, 0) if product.reading else (0, 1)), x.dim() - 1)
    ways = {
        (None, n, 0, last),
        (last, k, None, "sum"),
        *((row, None, None, row) for row in (None, *range(last))),
    }
    for axis in range(result.device_mesh.ndim):
        way = [_division(tensor, axis) for tensor in (x, weight, bias, result)]
        if not any(
            way[:2] == [*known[:2]] and way[3] == known[3] and (bias is None or way[2] == known[2])
            for known in ways
        ):
            return False
    return True


def _division(tensor: Any, axis: int) -> Any:
    """The dimension that is divided, or how parts add up."""
    placement = None if tensor is None else tensor.placements[axis]
    if placement is None or placement.is_replicate():
        return None
    return (
        placement.dim % tensor.dim()
        if type(placement).__name__ == "Shard"
        else getattr(placement, "reduce_op", "?")
    )


def _distributing(placements: Any, width: int) -> Any:
    def distribute(values: Tensor, x: Any) -> Tensor:
        shape = torch.Size([*x.shape[:-1], width])
        strides = [1]
        for size in reversed(shape[1:]):
            strides.insert(0, strides[0] * size)
        return type(x).from_local(values, x.device_mesh, placements, shape=shape, stride=tuple(strides))  # type: ignore[no-any-return]

    return distribute


def _traced(graph: Graph, target: Any, *arguments: Any) -> Node:
    node = ir.call(graph, target, *arguments)
    node.meta["example_value"] = _value_of(node)
    return node


def _value_of(node: Any) -> Any:
    first, *rest = (ir.value(argument) if isinstance(argument, Node) else argument for argument in node.args)
    if node.target == "to_local":
        return subclasses.local(first)
    with first.fake_mode:
        return getattr(first, node.target)(*rest) if node.op == "call_method" else node.target(first, *rest)
