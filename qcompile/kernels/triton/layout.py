"""The one packed copy of sibling weights that every kernel reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from qcompile.kernels.triton.devices import Gpu
from qcompile.numerics import QuantizedWeight, given_input_scale
from qcompile.schemes import Scheme, WeightFormat

BLOCK_K = 128
"""The K values that one turn of a main loop takes. K is padded to a multiple."""

ROW_ALIGNMENT = 16
"""Each sibling starts at a multiple of this many rows, which keeps loads of its scales wide."""


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


@dataclass(frozen=True)
class Layout:
    """Siblings are stacked along N and cut along K into slabs, so that a tile is contiguous in memory.

    - `codes` [slabs, rows, row_length]. Codes that the tensor cores read as they are stay bytes, in the
      order of K. The others are int32 words in fragment order: see `_in_fragment_order`.
    - `groups` [groups, rows], int32: a bf16 scale in the upper half and the zero point in the lowest byte,
      or else a bf16 offset in the lower half. The byte between belongs to a wide scale, or has a nested
      group's multiple. That is only for `unpack`, as is a last row with an ungrouped format's fp32 scale.
    - `channel_scale` [rows], fp32: the rest of the scale. For grouped formats it is the power of two that
      puts the row's largest group scale in [1, 2), where fp16 neither overflows nor runs out of bits.
    - `column_scale` and `mean` [padded_k], fp32, for the formats that have them.
    - `input_scale` [1], fp32, for static inputs. Unless rows have scales, it is a factor of `channel_scale`.
    """

    scheme: Scheme
    k: int
    widths: tuple[int, ...]
    gpu: Gpu

    @property
    def padded_k(self) -> int:
        return round_up(self.k, BLOCK_K)

    @property
    def blocks(self) -> int:
        return self.padded_k // BLOCK_K

    @property
    def starts(self) -> list[int]:
        """Each sibling's first row."""
        return list(accumulate((round_up(n, ROW_ALIGNMENT) for n in self.widths[:-1]), initial=0))

    @property
    def rows(self) -> int:
        return sum(round_up(n, ROW_ALIGNMENT) for n in self.widths)

    @property
    def uniform_depth(self) -> int:
        """The longest stretch of a block over which no scale changes."""
        weights, inputs = self.scheme
        return min(BLOCK_K, weights.group_length or BLOCK_K, (inputs and inputs.group_length) or BLOCK_K)

    @property
    def slab_depth(self) -> int:
        """The K values in a slab: those of one `tl.dot`, for 16-bit models."""
        weights, inputs = self.scheme
        return BLOCK_K if weights.bits == 4 and not inputs else self.uniform_depth

    @property
    def slabs(self) -> int:
        return self.padded_k // self.slab_depth

    @property
    def in_words(self) -> bool:
        return self.scheme.weights.bits == 4 or not self.scheme.inputs

    @property
    def row_length(self) -> int:
        return self.slab_depth * self.scheme.weights.bits // 32 if self.in_words else self.slab_depth

    @property
    def lanes(self) -> int:
        """The weights in one 32-bit register of a tensor core's operand."""
        return 4 if self.scheme.inputs else 2

    @property
    def registers(self) -> int:
        """The operand registers that one word unpacks to."""
        return 32 // self.scheme.weights.bits // self.lanes

    @property
    def run(self) -> int:
        """The consecutive K values in one thread. For `mma`, Triton gives 16-bit operands four too."""
        return self.lanes if self.gpu.has_wgmma else 4

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        """The packed tensors, in order, by the names that kernels give them."""
        weights, inputs = self.scheme
        byte = torch.float8_e4m3fn if weights.dtype == "fp8" else torch.int8
        dtypes = {"codes": torch.int32 if self.in_words else byte, "groups": torch.int32}
        floats = {
            "channel_scale": True,
            "column_scale": weights.centred or weights.column_scaled,
            "mean": weights.centred,
            "input_scale": inputs and inputs.is_static,
        }
        return dtypes | {name: torch.float32 for name, is_there in floats.items() if is_there}


def pack(weights: Sequence[QuantizedWeight], scheme: Scheme, gpu: Gpu) -> list[Tensor]:
    layout = Layout(scheme, weights[0].codes.shape[1], tuple(len(weight.codes) for weight in weights), gpu)
    group_count = ceil_div(layout.padded_k, scheme.weights.group_length or layout.padded_k)
    group_count += not scheme.weights.group_length
    shapes = {
        "codes": (layout.slabs, layout.rows, layout.row_length),
        "groups": (group_count, layout.rows),
        "channel_scale": (layout.rows,),
        "column_scale": (layout.padded_k,),
        "mean": (layout.padded_k,),
        "input_scale": (1,),
    }
    device = weights[0].codes.device
    packed = {
        name: torch.zeros(shapes[name], dtype=dtype, device=device) for name, dtype in layout.dtypes.items()
    }
    for start, weight in zip(layout.starts, weights, strict=True):
        rows = slice(start, start + len(weight.codes))
        packed["codes"][:, rows] = _slabs(weight.codes, layout).transpose(0, 1)
        groups, channel_scale = _groups_and_channel_scale(weight)
        packed["groups"][: groups.shape[1], rows] = groups.T
        packed["channel_scale"][rows] = channel_scale
    vectors = weights[0].column_scale, weights[0].mean, given_input_scale(weights)
    for name, vector in zip(("column_scale", "mean", "input_scale"), vectors, strict=True):
        if vector is not None:
            packed[name][: len(vector)] = vector
    if scheme.inputs and scheme.inputs.has_constant_scale:
        packed["channel_scale"] *= packed["input_scale"]
    return list(packed.values())


def unpack(tensors: Sequence[Tensor], layout: Layout, index: int, rows: Tensor | range) -> QuantizedWeight:
    (format, inputs), k, packed = layout.scheme, layout.k, dict(zip(layout.dtypes, tensors, strict=True))
    own = slice(layout.starts[index], layout.starts[index] + layout.widths[index])
    chosen = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
    slabs, groups = packed["codes"].transpose(0, 1)[own], packed["groups"].T[own][chosen]
    if layout.in_words:
        places = torch.arange(32 // format.bits, dtype=torch.int32, device=slabs.device) * format.bits
        codes = (slabs[chosen][..., None] >> places & 2**format.bits - 1).to(torch.uint8)
        by_thread = codes.unflatten(3, (layout.lanes, layout.registers)).transpose(3, 4).flatten(2)
        codes = by_thread.unflatten(2, (4, -1, layout.run)).transpose(2, 3)
    else:
        codes = slabs.view(torch.uint8)[chosen] ^ format.middle_code
    codes = codes.flatten(1)[:, :k].contiguous()

    tables = {
        "scale": groups[:, 1:].contiguous().view(torch.float32),
        "zero_point": groups[:, :1].to(torch.uint8),
    }
    if format.group_length:
        groups, unit = (
            groups[:, : ceil_div(k, format.group_length)],
            packed["channel_scale"][own][chosen, None],
        )
        unit = unit / packed["input_scale"] if inputs and inputs.has_constant_scale else unit
        tables = {
            "scale": (groups & scale_mask(format)).view(torch.float32) * unit,
            "zero_point": groups.to(torch.uint8),
        }
        if format.nested:
            tables["multiple"] = (groups >> 8).to(torch.uint8)
        if format.offsets:
            tables["offset"] = (groups << 16).view(torch.float32) * unit
            tables["zero_point"] = torch.full_like(tables["zero_point"], format.middle_code)
    vectors = {name: packed[name][:k] for name in ("column_scale", "mean", "input_scale") if name in packed}
    codes = codes.view(torch.float8_e4m3fn) if format.dtype == "fp8" else codes
    return QuantizedWeight(format, codes, **tables, **vectors)


def scale_mask(format: WeightFormat) -> int:
    """The bits of an entry in `groups` that are its scale."""
    return ~0xFF if format.wide_scales else ~0xFFFF


def _slabs(codes: Tensor, layout: Layout) -> Tensor:
    """[N, K] codes as [N, slabs, row_length]. Any finite code will do for padding, as it meets zeros."""
    padded = torch.nn.functional.pad(codes.view(torch.uint8), (0, layout.padded_k - layout.k))
    slabs = padded.unflatten(1, (-1, layout.slab_depth))
    if layout.in_words:
        return _in_fragment_order(slabs, layout)
    return (slabs ^ layout.scheme.weights.middle_code).view(layout.dtypes["codes"])


def _in_fragment_order(slabs: Tensor, layout: Layout) -> Tensor:
    """Puts side by side the codes that one thread hands to the tensor cores.

    Four threads share a row of the left operand, and take turns along K, a run each. Storing the row as
    (thread, word, lane, register) gives each thread one wide load, and each of its registers one shift and
    one mask, with no exchange between threads.
    """
    by_thread = slabs.unflatten(2, (-1, 4, layout.run)).transpose(2, 3).flatten(2)
    codes = by_thread.unflatten(2, (-1, layout.registers, layout.lanes)).transpose(3, 4).flatten(2)
    if layout.scheme.weights.bits == 4:
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    return codes.contiguous().view(torch.int32)


def _groups_and_channel_scale(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    if not weight.format.group_length:
        return torch.cat(
            [weight.zero_point.int(), weight.scale.contiguous().view(torch.int32)], 1
        ), weight.scale[:, 0]
    channel_scale = weight.scale.abs().amax(1)
    if weight.offset is not None:  # which may be far above a narrow group's scale
        channel_scale = channel_scale.maximum(weight.offset.abs().amax(1) / 256)
    exponent = (channel_scale.view(torch.int32) >> 23 & 0xFF).clamp(1, 253)
    channel_scale = (exponent << 23).view(torch.float32)
    # A wide scale is rounded to 16 significant bits, which hold any fp16.
    relative = (weight.scale / channel_scale[:, None]).view(torch.int32) + 0x80
    lower = weight.zero_point if weight.multiple is None else weight.zero_point | weight.multiple.int() << 8
    if weight.offset is not None:
        lower = (weight.offset / channel_scale[:, None]).view(torch.int32) >> 16 & 0xFFFF
    return relative & scale_mask(weight.format) | lower, channel_scale
