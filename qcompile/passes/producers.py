"""Moves the work on each `qlinear`'s input into what produces it: a norm, or another `qlinear`."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import sympy
import torch
from torch.fx import Graph, Node

from qcompile import epilogue, ir, numerics
from qcompile.gemm import WIDEST_NORM, GemmSpec, Operand, qlinear, spec_for
from qcompile.kernels.target import Target
from qcompile.passes.fuse import flattened
from qcompile.patterns import Norm, norm_before
from qcompile.patterns.activations import POINTWISE

_LEFT_TO_INDUCTOR = {*POINTWISE, "layer_norm", "rms_norm"}
"""Ops whose kernel can apply column scales too. After others ours does, and lets the GEMM start early."""


def fuse_producers(graph: Graph, target_for: Callable[[torch.device], Target]) -> None:
    """A CPU kernel prepares its input anyway and takes any norm along. On a GPU that is a launch to save."""
    epochs, symbols = ir.epochs(graph), ir.symbol_inputs(graph)

    def is_private(node: Node, step: Node, readers: Sequence[Node]) -> bool:
        """Whether the step can move into the node, as only `readers` need its values."""
        may_move = epochs.get(step) == epochs[node] and not ir.is_barrier(step)
        return may_move and all(_size(user, symbols) is not None for user in step.users.keys() - set(readers))

    unused: list[Node] = []
    for node in graph.find_nodes(op="call_function", target=qlinear):
        target = target_for(ir.value(cast(Any, node.args[1]).args[0][0]).device)
        replaced = _fuse_producer(node, target.is_gpu, partial(is_private, node))
        for user in [user for step in replaced for user in step.users if ir.op_name(user) == "size"]:
            user.replace_all_uses_with(_size(user, symbols))
            graph.erase_node(user)
        unused += replaced
    ir.erase_unused(graph, unused)


def _fuse_producer(node: Any, is_gpu: bool, is_private: Callable[[Node, Sequence[Node]], bool]) -> list[Node]:
    """Returns the nodes that the `qlinear` no longer needs."""
    spec = _spec(node)
    if spec.scheme.weights.permuted:
        return []  # its input is gathered first
    *views, made = _back_through_views(node)
    path = zip([node, *views], [*views, made], strict=True)
    is_residual_too = node.args[0] in node.args[2]
    is_ours = not is_residual_too and all(is_private(step, [reader]) for reader, step in path)
    is_product = made.target is operator.getitem and cast(Node, made.args[0]).target is qlinear
    is_sole_product = is_ours and is_product and len(_spec(made.args[0]).outputs) == 1

    # A weight-only GPU kernel multiplies in its input's dtype, which taking the norm along must not change.
    keeps_dtype = is_gpu and not spec.scheme.inputs

    norm = None
    if is_ours and not is_product and spec.k <= WIDEST_NORM:
        norm = norm_before(made, lambda step, ops: step is made or is_private(step, ops))
    if norm and not (keeps_dtype and ir.value(norm.source).dtype != spec.input_dtype):
        _absorb_norm(norm, node)
        return [*views, *norm.ops]
    if is_gpu and spec.scheme.inputs:
        return views if is_sole_product and _feed(made, node) else []
    if is_gpu and spec.scheme.weights.column_scaled and spec.input_dtype != torch.float32:
        if is_sole_product:
            _scale_in_epilogue(made, node, spec.input_dtype)
        elif ir.op_name(made) in _LEFT_TO_INDUCTOR:
            _scale_in_graph(node)
    return []


def _spec(node: Any) -> GemmSpec:
    return spec_for(node.args[3])


def _change(node: Any, **fields: Any) -> None:
    node.update_arg(3, replace(_spec(node), **fields).key)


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
    scheme, asks_sizes = _spec(consumer).scheme, len(output.users) > 1
    # A scale for a whole row is known only when every tile of the row is.
    if asks_sizes or scheme.inputs is None or scheme.inputs.has_row_scales:
        return False
    if scheme.weights.column_scaled:
        _scale_in_epilogue(output, consumer, torch.float32)
    if scheme.inputs.is_static:
        _hand_over(output, consumer, numerics.given_input_scale, "scale")
    _change(output.args[0], feeds=scheme)
    _change(consumer, is_fed=True)
    consumer.update_arg(0, output)
    output.meta.pop("example_value", None)
    return True


def _scale_in_epilogue(output: Node, consumer: Node, dtype: torch.dtype) -> None:
    """Has the producer round its result as before, multiply it by the column scales, and round to `dtype`."""
    scale = _hand_over(output, consumer, numerics.column_scale_of, "vector")
    (result,) = _spec(output.args[0]).outputs
    scaled = epilogue.call("mul", POINTWISE["to"](result.epilogue, result.dtype), scale)
    _change(output.args[0], outputs=(result._replace(epilogue=scaled, dtype=dtype),))
    _change(consumer, is_prescaled=True)


def _hand_over(output: Node, consumer: Node, getter: Callable[..., Any], kind: Any) -> sympy.Expr:
    """Makes something of the consumer's weights an operand of the producer."""
    producer, weights = cast(Any, (output.args[0], consumer.args[1]))
    if weights > producer:
        producer.prepend(weights)
    with producer.graph.inserting_before(producer):
        operands = [*producer.args[2], ir.call(producer.graph, getter, weights)]
    producer.update_arg(2, operands)
    _change(producer, operands=(*_spec(producer).operands, Operand(kind, torch.float32)))
    return epilogue.operand(len(operands) - 1)


def _scale_in_graph(node: Node) -> None:
    """As ordinary ops, which Inductor fuses into the norm or whatever else comes before."""
    graph, k = node.graph, _spec(node).k
    # The reshape that `fuse` added has no traced value, so the graph could not be cut after it.
    reader: Any = node if ir.value(node.args[0]) is not None else node.args[0]
    x = reader.args[0]
    with graph.inserting_before(reader):
        scale = ir.call(graph, torch.narrow, ir.call(graph, numerics.column_scale_of, node.args[1]), 0, 0, k)
        product = ir.call(graph, torch.mul, x, scale)
        scaled = ir.call(graph, "to", product, ir.value(x).dtype)
    product.meta["example_value"] = ir.value(x) * ir.value(x).new_empty(k, dtype=torch.float32)
    scaled.meta["example_value"] = ir.value(product).to(ir.value(x).dtype)
    reader.update_arg(0, scaled)
    _change(node, is_prescaled=True)


def _absorb_norm(norm: Norm, node: Node) -> None:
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
