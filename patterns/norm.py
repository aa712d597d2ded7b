"""The norm before a product, as one op or spelled out: pointwise work and means along each row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from qcompile import epilogue, ir
from qcompile.epilogue import call
from qcompile.gemm import FLOAT_DTYPES
from qcompile.patterns.activations import POINTWISE, Value
from qcompile.patterns.chain import LARGEST_TREE, operand_kind, translate

_MOST_OPS = 24


def _rms_norm(
    input: sympy.Expr, normalized_shape: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> sympy.Expr | None:
    if len(normalized_shape) != 1:
        return None
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    normalized = call("mul", input, call("rsqrt", call("add", call("mean", call("mul", input, input)), eps)))
    return normalized if weight is None else call("mul", normalized, weight)


def _layer_norm(
    input: sympy.Expr,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> sympy.Expr | None:
    scaled = _rms_norm(call("sub", input, call("mean", input)), normalized_shape, weight, eps)
    return scaled if scaled is None or bias is None else call("add", scaled, bias)


# Which dimension a mean takes is read from its result's shape.
_REDUCTIONS: dict[str, Callable[..., sympy.Expr | None]] = {
    "mean": lambda input, dim, keepdim: call("mean", input),
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
}
_OPS: dict[str, Callable[..., sympy.Expr | None]] = {
    **POINTWISE,
    **_REDUCTIONS,
    "sqrt": lambda input: call("sqrt", input),
    "rsqrt": lambda input: call("rsqrt", input),
}


class Norm(NamedTuple):
    """Ops in graph order, from `source` and `vectors` to a result of the source's shape."""

    source: Node
    vectors: list[Node]
    ops: list[Node]

    def expression(self, first_operand: int) -> sympy.Expr:
        values = {node: epilogue.operand(index) for index, node in enumerate(self.vectors, first_operand)}
        values[self.source] = epilogue.ROW
        for op in self.ops:
            values[op] = translate(op, values.__getitem__, _OPS)
        result = self.ops[-1]
        return POINTWISE["to"](values[result], ir.value(result).dtype)


def norm_before(result: Node, is_private: Callable[[Node, Sequence[Node]], bool]) -> Norm | None:
    """The longest norm that ends in `result`. `is_private(node, ops)` tells if only `ops` need the node."""
    rows = ir.value(result)
    found = None
    ops: list[Node] = []
    pending, vectors = {result}, []
    while pending and len(ops) < _MOST_OPS:
        node = max(pending)  # Nodes compare by their place in the graph.
        pending.remove(node)
        if _fits(node, rows) and is_private(node, ops):
            ops.insert(0, node)
            pending.update(node.all_input_nodes)
        elif operand_kind(ir.value(node), rows) == "vector":
            vectors.append(node)
        else:
            break
        kinds = {other: operand_kind(ir.value(other), rows) for other in sorted(pending)}
        others = [other for other, kind in kinds.items() if kind != "vector"]
        if [kinds[other] for other in others] == ["matrix"] and any(
            ir.op_name(op) in _REDUCTIONS for op in ops
        ):
            found = Norm(others[0], [*vectors, *(other for other in kinds if other not in others)], list(ops))
    return found if found and _size(found.expression(0)) <= LARGEST_TREE else None


def _fits(node: Node, rows: Tensor) -> bool:
    value = ir.value(node)
    if not isinstance(value, Tensor) or value.dtype not in FLOAT_DTYPES:
        return False
    if ir.keeps_rows(node) or translate(node, lambda _: epilogue.ROW, _OPS) is None:
        return False
    is_column = value.dim() == rows.dim() and ir.same_sizes(value.shape, (*rows.shape[:-1], 1))
    if ir.op_name(node) in _REDUCTIONS:
        takes_rows = bool(node.args) and operand_kind(ir.value(node.args[0]), rows) == "matrix"
        return takes_rows and (is_column or ir.op_name(node) != "mean")
    return is_column or operand_kind(value, rows) is not None


def _size(expression: sympy.Expr) -> int:
    leaves = {epilogue.operand(index): 1 for index in range(3 * _MOST_OPS)} | {epilogue.ROW: 1}
    return epilogue.fold(expression, leaves, lambda _: 1, lambda _, sizes: 1 + sum(sizes))
