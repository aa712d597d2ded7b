"""The way from a graph input to the matrix of a product: casts, transposes, slices and regroupings."""

from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from qcompile import _torch, ir
from qcompile._torch import dynamo
from qcompile.reading import Part, Reading, Strided

_SAME_VALUES = ("to", "contiguous", "detach", "_get_data_attr", "to_local", "prim_to_local")
_ATTRIBUTES = ("T", "mT", "data")
_TRANSPOSES = ("t", "numpy_T", "mT", "transpose", "swapaxes", "permute", "movedim", "getattr")
_SLICES = (
    "getitem",
    "slice",
    "select",
    "narrow",
    "chunk",
    "split",
    "split_with_sizes",
    "tensor_split",
    "unbind",
)
_REGROUPINGS = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
"""Only these may copy."""


class Source(NamedTuple):
    weight: Node
    """A graph input."""
    views: list[Node]
    """From it to the node."""


def source_of(node: Any) -> Source | None:
    """The input that the node is a fixed view or a cast of."""
    views: list[Node] = []
    while isinstance(node, Node) and node.op != "placeholder" and _is_fixed_view(node):
        views.insert(0, node)
        node = node.args[0]
    weight = ir.value(node)
    is_matrix = isinstance(weight, Tensor) and weight.dim() >= 2 and weight.is_floating_point()
    return Source(node, views) if is_matrix and node.op == "placeholder" else None


def reading_of(source: Source, is_transposed: bool) -> Reading | None:
    """Found by taking the same views of an empty tensor. `is_transposed` tells that they end in [K, N]."""
    shape: Any = tuple(dynamo.traced_count([size]) for size in ir.value(source.weight).shape)
    if None in shape:
        return None
    with dynamo.real_tensors():
        view: Any = torch.empty(shape, device="meta")
        whole, copied = _strided(view), []
        for node in source.views:
            before, view = view, _repeated(node, view)
            if ir.op_name(node) in _REGROUPINGS and _torch.storage_id(view) != _torch.storage_id(before):
                copied.append(_strided(before))
        views = (*copied, _strided(view.mT if is_transposed else view))
    plain: dict[Any, Reading] = {(whole,): False, ((whole[0][::-1], whole[1][::-1], 0),): True}
    return plain.get(views, Part(views)) if len(shape) == 2 else Part(views)


class Chosen(NamedTuple):
    """`stack[ids]`, for experts that are chosen at run time."""

    stack: Any
    ids: Any
    is_transposed: bool


def match_chosen(node: Any) -> tuple[Chosen, list[Node]] | None:
    """Also gives the nodes between the stack and `node`."""
    steps, is_transposed = [node], False
    while isinstance(node, Node) and ir.op_name(node) in _TRANSPOSES + _SAME_VALUES and _is_fixed_view(node):
        axes = torch.empty([2] * ir.value(node).dim(), device="meta")
        strides = _repeated(node, axes).stride()
        if strides[:-2] != axes.stride()[:-2]:
            return None
        is_transposed ^= strides != axes.stride()
        steps.append(node := node.args[0])
    found = ir.apply(_CHOICES, node, *node.args) if isinstance(node, Node) else None
    if found is None or getattr(ir.value(found[0]), "ndim", None) != 3:
        return None
    ids = ir.value(found[1])
    is_index = isinstance(ids, SymInt) or (
        isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64)
    )
    return (Chosen(found[0], found[1], is_transposed), steps) if is_index else None


_CHOICES: dict[str, Any] = {
    "getitem": lambda input, index: (input, index),
    "select": lambda input, dim, index: (input, index) if dim == 0 else None,
    "index_select": lambda input, dim, index: (input, index) if dim == 0 else None,
}


def _is_fixed_view(node: Any) -> bool:
    name, before = ir.op_name(node), next(ir.tensors(node.args[0]), None) if _has_input(node) else None
    after = next(ir.tensors(node), None)
    if before is None or after is None or before.device != after.device or not after.is_floating_point():
        return False
    if name in _SAME_VALUES:
        return True
    rest = (*node.args[1:], *node.kwargs.values())
    if name == "getitem":
        index = rest[0] if isinstance(rest[0], tuple) else rest
        if any(isinstance(part, list | tuple | bool) for part in index):
            return False  # these gather
    is_known = name in _TRANSPOSES + _SLICES + _REGROUPINGS and (name != "getattr" or rest[0] in _ATTRIBUTES)
    others = (ir.constant(other) for other in node.all_input_nodes if other is not node.args[0])
    return is_known and before.dtype == after.dtype and None not in others


def _has_input(node: Node) -> bool:
    return bool(node.args) and isinstance(node.args[0], Node)


def _repeated(node: Node, tensor: Any) -> Any:
    """The node's op on another tensor."""
    name = ir.op_name(node)
    if name in _SAME_VALUES:
        return tensor
    args, kwargs = map_arg((node.args[1:], node.kwargs), ir.constant)
    if name == "view":  # the `contiguous` that it may rely on was skipped
        return tensor.reshape(*args, *kwargs.values())
    function: Any = getattr(Tensor, name) if node.op == "call_method" else node.target
    return function(tensor, *args, **kwargs)


def _strided(view: Tensor) -> Strided:
    return tuple(view.shape), view.stride(), int(view.storage_offset())
