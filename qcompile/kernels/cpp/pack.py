"""The CPU layout of quantized weights: one byte string for all siblings, read front to back.

It starts with what the input needs, in fp32: the column scales, the mean row and the static scale, as far as
there are any. Then each weight is cut into strips of `STRIP` outputs. For each group along K a strip holds a
header and the codes. The header has the scales (bf16, or fp32 if they are wide or there is one group), and
then the zero points or the bf16 offsets. A nest has one header: its unit, and a byte for each group, with the
multiple less one in the high nibble and the zero point in the low.

Codes are [step][output][depth] bytes. `depth` is how many K values one lane of the dot instruction takes;
4-bit codes put the next `depth` values in the high nibbles. So a vector is a run of outputs, and no kernel
ever sums across lanes.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import chain
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcompile.kernels.cpp.isa import BF16, FLOAT, OPPOSED, Dot, Isa
from qcompile.kernels.cpp.memory import empty_bytes
from qcompile.numerics import QuantizedWeight, given_input_scale, grouped
from qcompile.schemes import NEST, NESTED_GROUP, Scheme, WeightFormat

STRIP = 64
CHUNK = 32
"""K is padded to a multiple of this, which divides every group size."""

_FP8_AS_FLOAT16 = 256.0
_STRIPS_AT_A_TIME = 16


class Layout(NamedTuple):
    dot: Dot
    block: int
    """How far along K a tile sums before it rescales: within one header's reach and one input group."""
    large_tile: Literal["amx", "opposed"] | None
    """The header whose tile serves many rows, in place of the one in `tiles.h`."""


def header_interval(format: WeightFormat) -> int | None:
    return NEST if format.nested else format.group_length


def layout_for(scheme: Scheme, isa: Isa, input_dtype: torch.dtype = torch.float32) -> Layout:
    weights, inputs = scheme
    if inputs and inputs.dtype == "int8":
        dot = isa.int4_dot if weights.bits == 4 else isa.int8_dot
    else:
        # A head's inputs need more than bf16's eight bits once their columns are scaled.
        fits_bf16 = inputs is not None or (input_dtype == torch.bfloat16 and not weights.centred)
        dot = BF16 if isa.has_bf16 and fits_bf16 else FLOAT
    # The first limit keeps a block's decoded weights and inputs in L1, and its integer sums exact in fp32.
    longest = 128 if dot in (FLOAT, BF16, OPPOSED) else 256
    limits = longest, header_interval(weights), inputs and inputs.group_length
    block = min(filter(None, limits))
    if isa.has_matrix_unit and dot != FLOAT:
        return Layout(dot, block, "amx")
    return Layout(dot, block, "opposed" if dot == OPPOSED else None)


def pack(weights: Sequence[QuantizedWeight], scheme: Scheme, isa: Isa) -> Tensor:
    depth = layout_for(scheme, isa).dot.packed_depth
    vectors = weights[0].column_scale, weights[0].mean, given_input_scale(weights)
    prefix = [
        pad(vector, (0, -len(vector) % CHUNK)).view(torch.uint8) for vector in vectors if vector is not None
    ]
    strip_bytes = _strips(weights[0], slice(1), depth).numel()
    strip_count = sum(-(-len(weight.codes) // STRIP) for weight in weights)
    packed = empty_bytes(sum(map(len, prefix)) + strip_count * strip_bytes)

    rows, end = STRIP * _STRIPS_AT_A_TIME, 0
    strips = (
        _strips(w, slice(row, row + rows), depth) for w in weights for row in range(0, len(w.codes), rows)
    )
    for part in chain(prefix, strips):
        end += part.numel()
        packed[end - part.numel() : end].view_as(part).copy_(part)
    return packed


def _field_bytes(format: WeightFormat) -> tuple[int, int]:
    """What each output has in a header: its scale, and the rest."""
    rest = 4 if format.nested else 2 if format.offsets else int(format.has_zero_points)
    return 2 if format.group_length and not format.wide_scales else 4, rest


def _strips(weight: QuantizedWeight, rows: slice, depth: int) -> Tensor:
    """Those rows of the weight as [strip, byte]."""
    format, k = weight.format, weight.codes.shape[1]
    padded_k = k + -k % CHUNK
    group = header_interval(format) or padded_k

    def by_strip(table: Tensor) -> Tensor:
        """[rows, G] as [strip, G, output]."""
        return pad(table, (0, 0, 0, -len(table) % STRIP)).unflatten(0, (-1, STRIP)).transpose(1, 2)

    def as_bytes(table: Tensor) -> Tensor:
        return table.clone(memory_format=torch.contiguous_format).view(torch.uint8)

    scale = weight.scale[rows] * (_FP8_AS_FLOAT16 if format.dtype == "fp8" else 1.0)
    rest = [weight.zero_point[rows]] if format.has_zero_points else []
    if weight.offset is not None:
        rest = [weight.offset[rows].bfloat16()]
    if weight.multiple is not None:
        groups = NEST // NESTED_GROUP
        entries = grouped(weight.multiple[rows] - 1 << 4 | weight.zero_point[rows], groups)
        scale, rest = (scale / weight.multiple[rows])[:, ::groups], [entries.view(torch.int32)[..., 0]]
    fields = [
        as_bytes(by_strip(table))
        for table in (scale.bfloat16() if _field_bytes(format)[0] == 2 else scale, *rest)
    ]

    # Moving `depth` codes as one wider integer makes the transpose that many times cheaper.
    lane = {1: torch.uint8, 4: torch.int32}[depth]
    codes = weight.codes[rows].view(torch.uint8)
    lanes = pad(codes, (0, -k % group)).view(lane)
    if format.bits == 4:
        lanes = lanes[:, 0::2] | lanes[:, 1::2] << 4
    steps = as_bytes(by_strip(lanes))
    fields.append(steps.view(*fields[0].shape[:2], -1))

    strips = torch.cat(fields, dim=2).flatten(1)
    past_the_end = (-padded_k % group) * STRIP * format.bits // 8
    return strips[:, : strips.shape[1] - past_the_end]


def unpack(
    packed: Tensor, scheme: Scheme, isa: Isa, k: int, before: Sequence[int], rows: Tensor | range, n: int
) -> QuantizedWeight:
    """Those rows of the weight [n, k] whose earlier siblings have the widths `before`."""
    (format, inputs), depth = scheme, layout_for(scheme, isa).dot.packed_depth
    padded_k = k + -k % CHUNK
    lengths = {"column_scale": k * (format.column_scaled or format.centred), "mean": k * format.centred}
    vectors, start = {}, 0
    for name, length in {**lengths, "input_scale": int(bool(inputs and inputs.is_static))}.items():
        if length:
            vectors[name] = _floats(packed[start : start + 4 * length].view(-1, 4))
            start += 4 * (length + -length % CHUNK)

    group, (scale_bytes, rest_bytes) = header_interval(format) or padded_k, _field_bytes(format)
    header = STRIP * (scale_bytes + rest_bytes)
    group_bytes, whole = header + group * STRIP * format.bits // 8, padded_k // group
    strip_bytes = header * -(-padded_k // group) + padded_k * STRIP * format.bits // 8
    start += strip_bytes * sum(-(-width // STRIP) for width in before)
    strips = packed[start : start + strip_bytes * -(-n // STRIP)].view(-1, strip_bytes)
    parts = [strips[:, : whole * group_bytes].unflatten(1, (whole, group_bytes))] * bool(whole)
    parts += [strips[:, None, whole * group_bytes :]] * bool(padded_k % group)

    def joined(pieces: list[Tensor], dim: int) -> Tensor:
        if isinstance(rows, range):
            return torch.cat(pieces, dim)
        # For bytes Inductor would call ATen, and a graph with such a call cannot be replayed.
        return torch.cat([piece.int() for piece in pieces], dim).to(torch.uint8)

    def field(first: int, end: int | None, width: int) -> Tensor:
        """The same bytes of every group, as [row, step, width]."""
        found = []
        for part in parts:
            by_output = part[..., first:end].unflatten(2, (-1, STRIP, width)).permute(0, 3, 1, 2, 4)
            if isinstance(rows, range):
                chosen = by_output[rows.start // STRIP : -(-rows.stop // STRIP)].flatten(0, 1)[: len(rows)]
            else:
                chosen = by_output[rows // STRIP, rows % STRIP]
            found.append(chosen.flatten(1, 2))
        return joined(found, 1)

    codes = field(header, None, depth)
    codes = joined([codes & 15, codes >> 4], 2) if format.bits == 4 else codes
    codes = codes.flatten(1)[:, :k].contiguous()
    scale = _floats(field(0, STRIP * scale_bytes, scale_bytes))
    tables = {"scale": scale, "zero_point": torch.full_like(scale, format.middle_code, dtype=torch.uint8)}
    rest = field(STRIP * scale_bytes, header, rest_bytes) if rest_bytes else scale
    if format.nested:
        entries, groups = rest.flatten(1), -(-k // NESTED_GROUP)
        multiple = (entries >> 4) + 1
        tables = {
            "scale": scale.repeat_interleave(NEST // NESTED_GROUP, 1) * multiple,
            "zero_point": entries & 15,
            "multiple": multiple,
        }
        tables = {name: table[:, :groups] for name, table in tables.items()}
    elif format.offsets:
        tables["offset"] = _floats(rest)
    elif format.has_zero_points:
        tables["zero_point"] = rest[..., 0]
    if format.dtype == "fp8":
        codes, tables["scale"] = codes.view(torch.float8_e4m3fn), scale / _FP8_AS_FLOAT16
    return QuantizedWeight(format, codes, **tables, **vectors)


def _floats(bytes: Tensor) -> Tensor:
    """From the two bytes of a bf16 or the four of an fp32. Inductor cannot fuse a view of another width."""
    shifted = [byte.int() << 8 * place for place, byte in enumerate(bytes.unbind(-1), 4 - bytes.shape[-1])]
    return reduce(torch.bitwise_or, shifted).view(torch.float32)
