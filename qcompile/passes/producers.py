"""Moves the quantization of each `qlinear`'s input into what produces it: a norm, or another `qlinear`."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch.fx import Graph, Node

from qcompile import ir
from qcompile.gemm import WIDEST_NORM, Operand, qlinear, spec_for
from qcompile.kernels.target import Target
from qcompile.passes.fuse import flattened
from qcompile.patterns import norm_before


def fuse_producers(graph: Graph, target_for: Callable[[torch.device], Target]) -> None:
    epochs, symbols = ir.epochs(graph), ir.symbol_inputs(graph)
    for node in graph.find_nodes(op="call_function", target=qlinear):
        spec = spec_for(cast(str, node.args[3]))
        is_residual_too = node.args[0] in cast(Any, node.args[2])
        if not spec.scheme.inputs or is_residual_too:
            continue
        *views, made = _back_through_views(node)
        device = next(ir.value(step).device for step in (made, *views) if ir.value(step) is not None)
        if not target_for(device).fuses_producers:
            continue

        def is_private(step: Node, readers: Sequence[Node], node: Node = node) -> bool:
            others = step.users.keys() - set(readers)
            may_move = epochs[step] == epochs[node] and not ir.is_barrier(step)
            return may_move and all(_size(user, symbols) is not None for user in others)

        path = [node, *views]
        if not all(is_private(step, [reader]) for reader, step in zip(path, [*views, made], strict=True)):
            continue
        if made.target is operator.getitem and cast(Node, made.args[0]).target is qlinear:
            replaced = views if _feed(made, node) else []
        else:
            replaced = _absorb_norm(made, node, views, is_private) if spec.k <= WIDEST_NORM else []
        for user in [user for step in replaced for user in step.users if ir.op_name(user) == "size"]:
            user.replace_all_uses_with(_size(user, symbols))
            graph.erase_node(user)
        ir.erase_unused(graph, replaced)


def _back_through_views(node: Node) -> list[Node]:
    """From the node's input to the op that made its values."""
    steps = [cast(Node, node.args[0])]
    # Reshapes that `fuse` added keep their rows, though some of them have no traced value to show it.
    while ir.keeps_rows(steps[-1]) or ("pure" in steps[-1].meta and ir.op_name(steps[-1]) == "reshape"):
        steps.append(cast(Node, steps[-1].args[0]))
    return steps


def _size(user: Node, symbols: dict[Any, Node]) -> Any:
    """What can stand for the user, if it only asks for one size of its tensor."""
    if ir.op_name(user) != "size" or len(user.args) != 2 or ir.value(user.args[0]) is None:
        return None
    size = ir.value(user.args[0]).shape[user.args[1]]
    return size if isinstance(size, int) else symbols.get(size.node.expr)


def _feed(output: Node, consumer: Node) -> bool:
    producer: Any = output.args[0]
    spec, fed = spec_for(producer.args[3]), spec_for(cast(str, consumer.args[3]))
    asks_sizes = len(output.users) > 1
    # A scale for a whole row is known only when every tile of the row is.
    if len(spec.outputs) > 1 or asks_sizes or not (fed.scheme.inputs and fed.scheme.inputs.group_length):
        return False
    producer.update_arg(3, replace(spec, feeds=fed.scheme).key)
    consumer.update_arg(0, output)
    consumer.update_arg(3, replace(fed, is_fed=True).key)
    output.meta.pop("example_value", None)
    return True


def _absorb_norm(
    result: Node, node: Node, views: list[Node], is_private: Callable[[Node, Sequence[Node]], bool]
) -> list[Node]:
    """Returns the nodes that the `qlinear` no longer needs."""
    norm = norm_before(result, lambda step, ops: step is result or is_private(step, ops))
    if norm is None:
        return []
    _, weights, operands, key = cast(Any, node.args)
    spec = spec_for(key)
    spec = replace(
        spec,
        input_dtype=ir.value(norm.source).dtype,
        operands=(*spec.operands, *(Operand("vector", ir.value(vector).dtype) for vector in norm.vectors)),
        norm=norm.expression(first_operand=len(operands)),
    )
    with node.graph.inserting_before(node):
        vectors = [flattened(node.graph, vector, 1) for vector in norm.vectors]
        node.args = flattened(node.graph, norm.source, 2), weights, [*operands, *vectors], spec.key
    return [*views, *norm.ops]
