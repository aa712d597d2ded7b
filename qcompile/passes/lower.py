"""Turns each fused node into a kernel call for its device, with the packed weights as new graph inputs."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qcompile import ir, numerics
from qcompile._torch import dynamo
from qcompile.attention import attend
from qcompile.gemm import GemmSpec, qlinear, spec_for
from qcompile.ir import Launch
from qcompile.kernels import target_for
from qcompile.kernels.target import AttentionKernel, Target
from qcompile.reading import from_argument
from qcompile.schemes import InputFormat, Scheme, WeightFormat
from qcompile.weights.packing import Pack

_PACKED_AS = {numerics.column_scale_of: "column_scale", numerics.given_input_scale: "input_scale"}
"""What the producer of a launch's input may ask of its weights."""


def find_launches(graph: Graph, targets: Callable[[Any], Target]) -> dict[Node, Launch]:
    positions = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    launches = {}
    for node in graph.nodes:
        if node.target in (qlinear, numerics.look_up):
            source = _weights_of(node)
            weights, readings, *_ = source.args
            launches[node] = Launch(
                spec_for(node.args[3]) if node.target is qlinear else None,
                source.meta["recipe"],
                targets(ir.value(weights[0]).device),
                rows=node.meta.get("rows"),
                positions=tuple(positions[weight] for weight in weights),
                readings=tuple(map(from_argument, readings)),
                source_lines=source.meta["source_lines"],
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
        weights = _weights_of(node)
        with graph.inserting_before(node):
            call = (
                _emit(node, launch.spec, launch.target, own)
                if launch.spec
                else _emit_lookup(node, launch, own)
            )
        call.meta.update(node.meta | ({"launch": index} if launch.spec else {}))
        node.replace_all_uses_with(call)
        for reader in (user for user in weights.users if user.target in _PACKED_AS):
            name = _PACKED_AS[reader.target]
            reader.replace_all_uses_with(
                own[launch.target.packed_names(cast(GemmSpec, launch.spec)).index(name)]
            )
        replaced += [node, weights, *weights.users, *(inputs[position] for position in launch.positions)]
    for node, kernel in find_attentions(graph).items():
        with graph.inserting_before(node):
            call = kernel.emit(graph, list(cast(Any, node.args[0])))
        call.meta.update(node.meta)
        node.replace_all_uses_with(call)
        replaced.append(node)
    ir.erase_unused(graph, replaced)
    remaining = set(graph.find_nodes(op="placeholder"))
    return [position for position, node in enumerate(inputs) if node in remaining]


def _weights_of(node: Any) -> Any:
    return node.args[1] if node.target is qlinear else node.args[0].args[0]


def _emit(node: Any, spec: GemmSpec, target: Target, packed: list[Node]) -> Node:
    x, _, operands, _ = node.args
    if spec.scheme.weights.permuted:
        x, packed = ir.call(node.graph, torch.index_select, x, 1, packed[-1]), packed[:-1]
    return target.emit(node.graph, x, packed, list(operands), spec)


def _emit_lookup(node: Any, launch: Launch, packed: list[Node]) -> Node:
    table, ids = ir.value(_weights_of(node).args[0][0]), node.args[1]
    emulate = launch.target.name if launch.target.is_gpu and table.device.type == "cpu" else None
    return ir.call(
        node.graph, look_up, packed, ids, *launch.recipe.scheme, *table.shape, table.dtype, emulate
    )


def look_up(
    packed: list[Tensor],
    ids: Tensor,
    format: WeightFormat,
    inputs: InputFormat | None,
    n: int,
    k: int,
    dtype: torch.dtype,
    emulate: str | None,
) -> Tensor:
    """Inductor traces through this."""
    return Pack(packed, Scheme(format, inputs), target_for(ids.device, emulate), k, (n,)).look_up(
        0, ids, dtype
    )
