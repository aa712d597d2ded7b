"""Matrix products against a weight. `indirect.py` turns other ops into these."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from qcompile import ir
from qcompile._torch import dynamo
from qcompile.patterns.weights import reading_of, source_of


class Operands(NamedTuple):
    x: Any
    matrix: Any
    is_transposed: bool
    """Whether the matrix is [K, N]."""
    bias: Any = None
    ends: Any = None
    """For a stack of experts: where each one's rows of `x` end."""


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Operands | None:
    return Operands(mat1, mat2, True, input) if beta == 1 and alpha == 1 else None


def _grouped_mm(x: Any, stack: Any, /, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    is_by_rows = offs is not None and bias is None and ir.value(x).dim() == 2
    return Operands(x, stack, True, ends=offs) if is_by_rows else None


PRODUCTS: dict[str, Callable[..., Operands | None]] = {
    "linear": lambda input, weight, bias=None: Operands(input, weight, False, bias),
    "addmm": _addmm,
    "matmul": lambda input, other: Operands(input, other, True),
    "mm": lambda input, mat2: Operands(input, mat2, True),
    "grouped_mm": _grouped_mm,
    "_grouped_mm": _grouped_mm,
}


def match_product(node: Node) -> tuple[ir.Product, list[Node]] | None:
    """The product that the node computes, and the views between it and its weight."""
    found = ir.apply(PRODUCTS, node, *node.args)
    if found is None or not (source := source_of(found.matrix)):
        return None
    matrix = ir.value(found.matrix)
    if not isinstance(matrix, Tensor) or matrix.dim() != (2 if found.ends is None else 3):
        return None
    reading = reading_of(source, found.is_transposed)
    if reading is None:
        return None
    return ir.Product(found.x, source.weight, reading, found.bias, found.ends), source.views


class Lookup(NamedTuple):
    ids: Node
    table: Node


def _embedding(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> Lookup | None:
    return Lookup(input, weight) if max_norm is None else None


def match_lookup(node: Node) -> Lookup | None:
    """An embedding whose table is a graph input."""
    found = _embedding(*node.args, **node.kwargs) if node.target is torch.nn.functional.embedding else None
    return (
        found
        if found and found.table.op == "placeholder" and dynamo.is_plain_tensor(ir.value(found.ids))
        else None
    )
