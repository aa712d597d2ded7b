"""Tensor subclasses: a base for our own, and the insides of DTensor."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree


class Wrapper(Tensor):
    """A tensor with no memory of its own, which torch.compile traces through to `core`."""

    core: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, core: Tensor, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device
    ) -> Self:
        wrapper = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        wrapper.core = core
        return wrapper

    def __init__(self, *_: Any) -> None:
        pass

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["core"], (self.dtype, self.device)

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], kind: Any, shape: Any, strides: Any) -> Self:
        return cls(inner["core"], shape, strides, *kind)


def map_wrappers(kind: type, change: Callable[[Any], Any], values: Any) -> Any:
    return _pytree.tree_map_only(kind, change, values)


def written_arguments(op: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    for index, parameter in enumerate(op._schema.arguments):
        if parameter.alias_info and parameter.alias_info.is_write:
            yield from _pytree.tree_leaves(args[index] if index < len(args) else kwargs.get(parameter.name))


def is_distributed(value: Any) -> bool:
    """Importing DTensor takes a while, and there can be none before that."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's shard, the same object on every call. Any other tensor is its own."""
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[no-any-return]


def with_local(tensor: Any, values: Tensor) -> Tensor:
    """What is to `values` as `tensor` is to `local(tensor)`."""
    return type(tensor)(values, tensor._spec, requires_grad=False) if is_distributed(tensor) else values  # type: ignore[no-any-return]
