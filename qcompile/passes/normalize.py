"""Gives each operation one spelling, so that patterns need not know the others."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from qcompile import ir
from qcompile._torch import dynamo
from qcompile.passes.localize import localize
from qcompile.patterns.activations import POINTWISE

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_PLAIN_OPERATORS = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.itruediv: operator.truediv,
}


def normalize(module: GraphModule) -> Graph:
    """Returns a copy of the module's graph, which the other passes change in place."""
    graph = dynamo.copy_graph(module.graph)
    _inline_checkpoints(graph, module)
    for node in list(graph.nodes):
        if dynamo.sets_grad_mode(node):
            # Everything is compiled without gradients; the runtime leaves the mode as the graph would have.
            graph.erase_node(node)
        elif _is_constant_float(node):
            node.replace_all_uses_with(float(ir.value(node).node.expr))  # type: ignore[arg-type]
            graph.erase_node(node)
        elif _is_identity(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif _is_cast(node):
            node.target, node.args, node.kwargs = "to", (node.args[0], ir.value(node).dtype), {}
    localize(graph)
    _remove_private_writes(graph)
    return graph


def _inline_checkpoints(graph: Graph, module: GraphModule) -> None:
    """With no backward pass, an activation checkpoint only hides its layers."""
    for node in list(graph.nodes):
        if (body := dynamo.checkpointed_graph(node, module)) is None:
            continue
        _inline_checkpoints(body, module)
        function, *arguments = node.args
        given: Any = dict(zip(body.find_nodes(op="placeholder"), arguments, strict=True))
        with graph.inserting_before(node):
            results: Any = graph.graph_copy(body, given)
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)
        graph.erase_node(function)  # type: ignore[arg-type]


def _is_constant_float(node: Node) -> bool:
    """Arithmetic such as `sqrt(2 / pi)` on floats that were symbols when Dynamo traced it."""
    value = ir.value(node)
    return node.op == "call_function" and isinstance(value, torch.SymFloat) and value.node.expr.is_number


def _is_identity(node: Node) -> bool:
    """Ops that hand back their argument itself."""
    name, named = ir.op_name(node), ir.arguments(node)
    if not node.args or not isinstance(ir.value(node.args[0]), Tensor):
        return False
    if name in _DROPOUTS:
        return (
            named.get("training", named.get("train")) is False
            or node.args[2:3] == (False,)
            or named.get("p") == 0
        )
    return name in (*_CASTS, "contiguous") and ir.value(node) is ir.value(node.args[0])


def _is_cast(node: Node) -> bool:
    if node.op != "call_method" or node.target not in _CASTS or "memory_format" in node.kwargs:
        return False
    before, after = ir.value(node.args[0]), ir.value(node)
    return isinstance(after, Tensor) and before.device == after.device and before.dtype != after.dtype


def _remove_private_writes(graph: Graph) -> None:
    """Turns `y.relu_()` and `y += t` into plain ops where no other name for `y` can see the difference."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    aliases: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        written = ir.written_by(node)
        if written and node.args and written == [node.args[0]] and (plain := _out_of_place(node)):
            (target,) = written
            others = [alias for storage in ir.storages(target) for alias in aliases[storage]]
            hidden = all(
                alias.op.startswith("call")
                and (alias is target or all(order[u] < order[node] for u in alias.users))
                for alias in others
            )
            if hidden:
                node.target, node.args, node.kwargs = plain
                for user in [user for user in target.users if order[user] > order[node]]:
                    user.replace_input_with(target, node)
        for storage in ir.storages(node):
            aliases[storage].append(node)


def _out_of_place(node: Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The target and arguments that give the same values, dtype and strides in a new tensor."""
    result, name, named = ir.value(node), ir.op_name(node), ir.arguments(node)
    if not isinstance(result, Tensor) or not result.is_floating_point() or not ir.is_contiguous(result):
        return None
    if any(tensor.dtype != result.dtype for source in node.all_input_nodes for tensor in ir.tensors(source)):
        return None
    if node.target in _PLAIN_OPERATORS:
        return _PLAIN_OPERATORS[node.target], node.args, {}
    if named.pop("inplace", False) and name in POINTWISE:
        return node.target, (named.pop("input"),), named
    if name.endswith("_") and name[:-1] in POINTWISE:
        plain = name[:-1] if node.op == "call_method" else getattr(torch, name[:-1], None)
        return (plain, node.args, dict(node.kwargs)) if plain else None
    return None
