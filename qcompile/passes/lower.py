"""Turns each fused node into a kernel call for its device, with the packed weights as new graph inputs."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor
from torch.fx import Graph, Node

from qcompile import ir, numerics
from qcompile._torch import dynamo
from qcompile.attention import attend
from qcompile.gemm import qlinear, spec_for
from qcompile.ir import Launch
from qcompile.kernels.target import AttentionKernel, Target

_PACKED_AS = {numerics.column_scale_of: "column_scale", numerics.given_input_scale: "input_scale"}
"""What the producer of a launch's input may ask of its weights."""


def find_launches(graph: Graph, target_for: Callable[[Any], Target]) -> dict[Node, Launch]:
    positions = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    launches = {}
    for node in graph.nodes:
        if node.target is qlinear:
            weights, transposed, *_ = node.args[1].args
            launches[node] = Launch(
                spec_for(node.args[3]),
                node.args[1].meta["recipe"],
                target_for(ir.value(weights[0]).device),
                rows=node.meta["rows"],
                positions=tuple(positions[weight] for weight in weights),
                transposed=tuple(transposed),
                source_lines=node.args[1].meta["source_lines"],
            )
    return launches


def find_attentions(graph: Graph) -> dict[Node, AttentionKernel]:
    return {node: node.meta["kernel"] for node in graph.find_nodes(op="call_function", target=attend)}


def lower(graph: Graph, launches: dict[Node, Launch], packed: Sequence[Sequence[Tensor]]) -> list[int]:
    """Returns the positions of the inputs that remain. The packed tensors follow those, launch by launch."""
    inputs = list(graph.find_nodes(op="placeholder"))
    body = next(node for node in graph.nodes if node.op != "placeholder")
    for node in inputs:
        body.prepend(node)
    with graph.inserting_before(body):
        placeholders = [
            [dynamo.add_static_input(graph, f"packed_{index}_{i}", t) for i, t in enumerate(tensors)]
            for index, tensors in enumerate(packed)
        ]
    replaced = []
    for index, ((node, launch), own) in enumerate(zip(launches.items(), placeholders, strict=True)):
        x, weights, operands, _ = cast(Any, node.args)
        with graph.inserting_before(node):
            call = launch.target.emit(graph, x, own, list(operands), launch.spec)
        call.meta.update(node.meta, launch=index)
        node.replace_all_uses_with(call)
        for reader in (user for user in weights.users if user is not node):
            name = _PACKED_AS[reader.target]
            reader.replace_all_uses_with(own[launch.target.packed_names(launch.spec).index(name)])
        replaced += [weights, *weights.users, *(inputs[position] for position in launch.positions)]
    for node, kernel in find_attentions(graph).items():
        with graph.inserting_before(node):
            call = kernel.emit(graph, list(cast(Any, node.args[0])))
        call.meta.update(node.meta)
        node.replace_all_uses_with(call)
        replaced.append(node)
    ir.erase_unused(graph, replaced)
    remaining = set(graph.find_nodes(op="placeholder"))
    return [position for position, node in enumerate(inputs) if node in remaining]
