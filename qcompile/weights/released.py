"""The tensor that takes a released weight's place in its module.

qcompile's graphs read its pack. Anything else that uses it gets its values, dequantized for that one use.
"""

from typing import Any

import torch
from torch import Tensor, nn

from qcompile._torch.subclasses import Wrapper, map_wrappers, written_arguments
from qcompile.gemm import FLOAT_DTYPES
from qcompile.weights.held import Held, by_number

aten = torch.ops.aten


class _ReadOnly(Wrapper):
    def dequantize(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (
            isinstance(args[0], Released)
            and (result := args[0].as_released(op, *args[1:], **kwargs)) is not None
        ):
            return result
        if any(isinstance(tensor, _ReadOnly) for tensor in written_arguments(op, args, kwargs)):
            raise RuntimeError(
                f"{op} cannot change a released weight, which holds only codes; "
                "give it whole new values with copy_ or load_state_dict."
            )
        values, named = map_wrappers(_ReadOnly, lambda tensor: tensor.dequantize(), (args, kwargs))
        result = op(*values, **named)
        if not op.is_view:
            return result
        # A write to a view of the dequantized values would be lost without a word.
        with torch.inference_mode(args[0].is_inference()):
            return map_wrappers(
                Tensor, lambda view: _View(view, view.shape, view.stride(), view.dtype, view.device), result
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As plain values: a pack is for one instruction set, and only `qcompile.save` promises a format."""
        values = self.dequantize()
        return (nn.Parameter(values, False) if isinstance(self, nn.Parameter) else values).__reduce_ex__(
            protocol
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def tolist(self) -> Any:
        return self.dequantize().tolist()


class _View(_ReadOnly):
    def dequantize(self) -> Tensor:
        return self.core


class Released(_ReadOnly):
    """Its core only numbers its `Held`. So any backend can trace it, and all look alike to guards."""

    held: Held | None = None
    """None while it is being traced."""

    @classmethod
    def of(cls, held: Held, dtype: torch.dtype, device: torch.device) -> "Released":
        with torch.inference_mode(False):
            number = torch.tensor(held.number, device="cpu")
        weight = cls(number, held.shape, torch.empty(held.shape, device="meta").stride(), dtype, device)
        weight.held = held
        return weight

    def dequantize(self) -> Tensor:
        return _dequantize(self.core, list(self.shape), self.dtype, self.device)

    def as_released(self, op: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        """The result of an op that needs no dequantizing."""
        if op in (aten.detach.default, aten.alias.default):
            with torch.inference_mode(self.is_inference()):
                alias = Released(self.core, self.shape, self.stride(), self.dtype, self.device)
            alias.held = self.held
            return alias
        if op is aten.embedding.default:
            return _look_up(self.core, args[0], self.shape[1], self.dtype)
        if self.held is None:
            return None
        if op is aten.copy_.default:
            self._take(args[0])
            return self
        dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
        if (
            op in (aten.clone.default, aten._to_copy.default)
            and dtype in FLOAT_DTYPES
            and device.type in ("cpu", "cuda")
        ):
            device = torch.empty(0, device=device).device  # with its index
            return Released.of(self.held.copy_on(device), dtype, device)
        return None

    def _take(self, source: Tensor) -> None:
        assert self.held is not None
        if isinstance(source, Released) and source.held and source.shape == self.shape:
            self.held.become(source.held, self.device)
        else:
            with torch.inference_mode(False):
                self.held.requantize(
                    torch.empty(self.shape, dtype=self.dtype, device=self.device).copy_(source.detach())
                )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with torch.inference_mode(False):
            twin = self.detach().clone()
            return memo.setdefault(
                id(self), nn.Parameter(twin, False) if isinstance(self, nn.Parameter) else twin
            )  # type: ignore[no-any-return]


def parameter_for(held: Held, dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    with torch.inference_mode(False):
        return nn.Parameter(Released.of(held, dtype, device), requires_grad=False)


@torch.library.custom_op("qcompile::dequantize", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _dequantize(number: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return by_number[int(number)].dequantized(dtype)


@_dequantize.register_fake
def _(number: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return number.new_empty(shape, dtype=dtype, device=device)


@torch.library.custom_op("qcompile::look_up", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _look_up(number: Tensor, ids: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    held = by_number[int(number)].settled()
    if held.reading:
        return nn.functional.embedding(ids, held.dequantized(dtype))
    return held.place.pack.look_up(held.place.slot, ids, dtype).contiguous()


@_look_up.register_fake
def _(number: Tensor, ids: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return ids.new_empty((*ids.shape, width), dtype=dtype)
