"""Turns each `qlinear` into a kernel call for its device, with the packed weights as new graph inputs."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor
from torch.fx import Graph, Node

from qcompile import ir
from qcompile._torch import dynamo
from qcompile.gemm import qlinear, spec_for
from qcompile.ir import Launch
from qcompile.kernels.target import Target


def find_launches(graph: Graph, target_for: Callable[[Any], Target]) -> dict[Node, Launch]:
    positions = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    launches = {}
    for node in graph.nodes:
        if node.target is qlinear:
            matrices = [quantizer.args[0] for quantizer in node.args[1]]
            weights = [matrix if matrix in positions else matrix.args[0] for matrix in matrices]
            spec, target = spec_for(node.args[3]), target_for(ir.value(weights[0]).device)
            launches[node] = Launch(
                spec,
                target,
                rows=node.meta["rows"],
                positions=tuple(positions[weight] for weight in weights),
                transposed=tuple(matrix not in positions for matrix in matrices),
                source_lines=tuple(map(dynamo.source_line, node.args[1])),
            )
    return launches


def lower(graph: Graph, launches: dict[Node, Launch], packed: Sequence[Sequence[Tensor]]) -> list[int]:
    """Returns the positions of the inputs that remain. The packed tensors follow those, launch by launch."""
    inputs = list(graph.find_nodes(op="placeholder"))
    body = next(node for node in graph.nodes if node.op != "placeholder")
    for node in inputs:
        body.prepend(node)
    replaced = []
    for index, ((node, launch), tensors) in enumerate(zip(launches.items(), packed, strict=True)):
        x, quantizers, operands, _ = cast(Any, node.args)
        with graph.inserting_before(body):
            placeholders = [
                dynamo.add_static_input(graph, f"packed_{index}_{i}", t) for i, t in enumerate(tensors)
            ]
        with graph.inserting_before(node):
            call = launch.target.emit(graph, x, placeholders, list(operands), launch.spec)
        call.meta.update(node.meta, launch=index)
        node.replace_all_uses_with(call)
        replaced += [node, *quantizers, *(quantizer.args[0] for quantizer in quantizers)]
        replaced += [inputs[position] for position in launch.positions]
    ir.erase_unused(graph, replaced)
    remaining = set(graph.find_nodes(op="placeholder"))
    return [position for position, node in enumerate(inputs) if node in remaining]
