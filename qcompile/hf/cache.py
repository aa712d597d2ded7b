"""A `past_key_values` for transformers that holds 8-bit keys and values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from qcompile import numerics

DTYPES = ("int8", "fp8", None)

_ROOM = 128
"""A growing layer holds a multiple of this many tokens."""
_ATTENTION_LAYERS = DynamicLayer, DynamicSlidingWindowLayer


def obstacle_for(config: Any) -> str | None:
    if "flash" in (config._attn_implementation or ""):
        return "flash attention takes no mask to hide the unused part; use attn_implementation='sdpa'"
    # Layers that hold no keys, such as those of linear attention, stay transformers' own.
    for layer in DynamicCache(config=config).layers:
        if isinstance(layer, CacheLayerMixin) and type(layer) not in _ATTENTION_LAYERS:
            return f"it needs a {type(layer).__name__}; use transformers' own cache"
    return None


class KVCache(Cache):
    """Keys and values in `dtype`, with a bf16 scale for each token and head. `None` keeps the model's dtype.

    With `max_cache_len` it takes its memory once. Without, it grows by half whenever it is full.
    """

    is_compileable = True
    """Which tells transformers never to leave out the mask."""

    def __init__(self, config: Any, dtype: str | None = "int8", max_cache_len: int | None = None) -> None:
        if dtype not in DTYPES:
            raise ValueError(f"dtype={dtype!r} is not valid for a KVCache; use 'int8', 'fp8' or None.")
        if max_cache_len is not None and (type(max_cache_len) is not int or max_cache_len < 1):
            raise ValueError(
                f"max_cache_len must be a positive number of tokens or None, not {max_cache_len!r}."
            )
        if obstacle := obstacle_for(config):
            raise ValueError(f"A KVCache cannot serve this model, as {obstacle}.")
        layers: list[Any] = [
            _Layer(dtype, max_cache_len, getattr(layer, "sliding_window", None))
            if type(layer) in _ATTENTION_LAYERS
            else layer
            for layer in DynamicCache(config=config).layers
        ]
        super().__init__(layers=layers)

    @property
    def nbytes(self) -> int:
        """Of the keys, values and scales, the room for later tokens included."""
        return sum(buffer.nbytes for layer in self.layers for buffer in getattr(layer, "buffers", ()))

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        # `generate` asks this before each call, which keeps these changes out of the compiled graphs.
        if not torch.compiler.is_compiling():
            for layer in self.layers:
                if isinstance(layer, _Layer):
                    layer.take_ownership()
                    layer.reserve(query_length)
        return super().get_mask_sizes(query_length, layer_idx)


class _Layer(CacheLayerMixin):
    """Attention gets the whole of the buffers, and the mask hides the rest, so that shapes seldom change."""

    is_compileable = is_croppable = True

    def __init__(self, dtype: str | None, longest: int | None, window: int | None) -> None:
        self.codes, self.longest, self.window = dtype, longest, window
        self.is_sliding, self.is_initialized, self.record_past = window is not None, False, False
        self.buffers: list[Tensor] = []
        """[batch, heads, room, ...]: keys and values, and then their scales if they are quantized."""
        self.seen = self.dropped = 0
        """How many tokens there have been, and how many of the first have left a sliding window."""
        self.position = torch.tensor(0)
        """`seen` again, for graphs to read. A CUDA graph would have to be recorded for each number."""
        self.is_from_a_graph = False

    keys = property(lambda self: self._held(0))  # type: ignore[assignment]
    values = property(lambda self: self._held(1))  # type: ignore[assignment]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtypes, self.device = (key_states.dtype, value_states.dtype), key_states.device
        if (
            self.codes == "fp8"
            and key_states.is_cuda
            and torch.cuda.get_device_capability(self.device) < (8, 9)
        ):
            raise ValueError("This GPU has no fp8 units (they come with sm_89); use an 'int8' cache instead.")
        room, _ = self.get_mask_sizes(key_states.shape[2])
        empty = self._encoded(key_states[:, :, :0], value_states[:, :, :0])
        self.position = key_states.new_zeros((), dtype=torch.int64)
        self._replace([part.new_zeros((*part.shape[:2], room, part.shape[3])) for part in empty])
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        count = key_states.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if len(key_states) != self.batch_size:
            raise ValueError(
                f"This KVCache holds {self.batch_size} sequences and was given {len(key_states)}; "
                "make a new one."
            )
        self.reserve(count)
        places = torch.arange(count, device=self.device) + (self.position - self.dropped)
        for buffer, part in zip(self.buffers, self._encoded(key_states, value_states), strict=True):
            buffer.index_copy_(2, places, part)
        self.position.add_(count)
        self.seen += count
        return self._decoded(0), self._decoded(1)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """The room and the number of dropped tokens, as they will be once that many more have come."""
        total = self.seen + query_length
        if self.longest is not None and total > self.longest:
            raise ValueError(
                f"This KVCache is for {self.longest} tokens and would need {total}; "
                "give it a larger max_cache_len, or None so that it grows."
            )
        if self.buffers and total - self.dropped <= self.buffers[0].shape[2]:
            return self.buffers[0].shape[2], self.dropped
        if self.window is None or self.record_past:
            dropped = self.dropped
        else:
            dropped = max(self.dropped, self.seen - self.window + 1)
        if self.longest is not None and (self.window is None or self.longest <= self.window):
            return self.longest, dropped
        needed = max(total - dropped, self.window if self.window and self.longest else 0)
        return (needed * 3 // 2 + _ROOM - 1) // _ROOM * _ROOM, dropped

    def reserve(self, count: int) -> None:
        room, dropped = self.get_mask_sizes(count)
        if self.buffers and self.seen + count - self.dropped > self.buffers[0].shape[2]:
            kept = [
                buffer[:, :, dropped - self.dropped : self.seen - self.dropped] for buffer in self.buffers
            ]
            self._replace([torch.nn.functional.pad(part, (0, 0, 0, room - part.shape[2])) for part in kept])
            self.dropped = dropped

    def take_ownership(self) -> None:
        """What a CUDA graph has allocated is overwritten when the next one runs."""
        if self.is_from_a_graph and self.position.is_cuda:
            self._change(Tensor.clone)

    def get_seq_length(self) -> Any:
        return self.position if self.is_initialized and torch.compiler.is_compiling() else self.seen

    def get_max_length(self) -> int:
        return -1 if self.longest is None else self.longest

    @property
    def batch_size(self) -> int:
        if not self.buffers:
            raise AttributeError("batch_size")  # which is how transformers tells that it is not known yet
        return self.buffers[0].shape[0]

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def crop(self, tokens: int) -> None:
        """Removes `-tokens` tokens, or keeps at most `tokens`."""
        length = min(self.seen, tokens) if tokens > 0 else max(self.seen + tokens, 0)
        if self.window and self.dropped > max(length - self.window + 1, 0):
            raise ValueError(
                "The sliding window has dropped tokens that this crop would need again; "
                "call activate_past_recording() on the cache before filling it."
            )
        self._forget_from(length)

    def reset(self) -> None:
        self.dropped = 0
        self._forget_from(0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if not self.buffers or len(beam_idx) != self.batch_size:
            return self.batch_select_indices(beam_idx)
        # In place, as graphs may rely on the addresses.
        for buffer in self.buffers:
            used = buffer[:, :, : self.seen - self.dropped]
            used.copy_(used[beam_idx.to(self.device)])
        return None

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change(lambda buffer: buffer[indices.to(self.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change(lambda buffer: buffer.repeat_interleave(repeats, 0))

    def _forget_from(self, length: int) -> None:
        # A hidden NaN would still spoil torch's attention.
        for buffer in self.buffers:
            buffer[:, :, length - self.dropped :].zero_()
        self.seen = length
        self.position.fill_(length)

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        self._replace(list(map(change, self.buffers)))

    def _replace(self, buffers: list[Tensor]) -> None:
        self.buffers, self.is_from_a_graph = buffers, torch.compiler.is_compiling()
        if not self.is_from_a_graph:
            self.position = self.position.clone()
            for tensor in (*buffers, self.position):
                torch._dynamo.mark_static_address(tensor, guard=False)

    def _encoded(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        if self.codes is None:
            return [keys, values]
        (keys, key_scales), (values, value_scales) = (
            numerics.quantize_heads(x, self.codes) for x in (keys, values)
        )
        return [keys, values, key_scales, value_scales]

    def _decoded(self, which: int) -> Tensor:
        if self.codes is None:
            return self.buffers[which]
        return numerics.dequantize_heads(self.buffers[which], self.buffers[2 + which], self.dtypes[which])

    def _held(self, which: int) -> Tensor | None:
        return self._decoded(which)[:, :, : self.seen - self.dropped] if self.buffers else None
