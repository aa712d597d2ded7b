"""Matrix products against a weight, however they are spelled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from qcompile import ir
from qcompile._torch import dynamo

Spelling = Callable[..., tuple[Any, Any, bool, Any] | None]
"""Takes the op's arguments and returns: the input, the matrix, whether that is [K, N], and the bias."""


def _matmul(input: Any, other: Any) -> tuple[Any, Any, bool, Any]:
    return input, other, True, None


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return (mat1, mat2, True, input) if beta == 1 and alpha == 1 else None


PRODUCTS: dict[str, Spelling] = {
    "linear": lambda input, weight, bias=None: (input, weight, False, bias),
    "addmm": _addmm,
    "matmul": _matmul,
    "mm": lambda input, mat2: _matmul(input, mat2),
}


def _swaps_axes(dim0: int, dim1: int) -> bool:
    return dim0 % 2 != dim1 % 2


def _permutes(*dims: Any) -> bool:
    first, _ = dims[0] if len(dims) == 1 else dims
    return first % 2 == 1


_SAME_MATRIX = ("to", "contiguous", "detach", "_get_data_attr", "to_local", "prim_to_local")

# Ops on a matrix that a pattern looks through, and whether they transpose it.
WEIGHT_VIEWS: dict[str, Callable[..., bool | None]] = {
    **{name: lambda: True for name in ("t", "numpy_T", "mT")},
    **{name: lambda *_, **__: False for name in _SAME_MATRIX},
    "transpose": _swaps_axes,
    "swapaxes": _swaps_axes,
    "permute": _permutes,
    "getattr": lambda name: {"T": True, "mT": True, "data": False}.get(name),
}


def match_product(node: Node) -> tuple[ir.Product, list[Node]] | None:
    """The product that the node computes, and the views between it and its weight."""
    found = ir.apply(PRODUCTS, node, *node.args)
    if found is None:
        return None
    x, weight, transposed, bias = found
    views = []
    while _is_matrix(weight) and weight.args and _is_matrix(weight.args[0]):
        swaps = ir.apply(WEIGHT_VIEWS, weight, *weight.args[1:])
        if swaps is None or ir.value(weight).device != ir.value(weight.args[0]).device:
            return None
        views.append(weight)
        weight, transposed = weight.args[0], transposed != swaps
    if _is_matrix(weight) and weight.op == "placeholder":
        return ir.Product(x, weight, transposed, bias), views
    return None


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


def _is_matrix(node: Any) -> bool:
    value = ir.value(node)
    return isinstance(value, Tensor) and value.dim() == 2 and value.is_floating_point()
