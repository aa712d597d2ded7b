"""The CPU layout of quantized weights: one byte string for all siblings, read front to back.

A weight is cut into strips of `STRIP` outputs. For each group along K a strip holds the scales (bf16, or
fp32 if there is only one group), the zero points unless the format is symmetric, and then the codes as
[step][output][depth] bytes. `depth` is how many K values one lane of the dot instruction takes; 4-bit
codes put the next `depth` values in the high nibbles. So a vector is a run of outputs, and no kernel ever
sums across lanes. A centred weight starts with its column scales and its mean row.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcompile.kernels.cpp.isa import Isa
from qcompile.numerics import QuantizedWeight
from qcompile.schemes import Scheme

STRIP = 64
CHUNK = 32
"""K is padded to a multiple of this, which divides every group size."""

_DEPTHS = {"QuadDot": 4, "PairDot": 2, "FloatDot": 1}
_FP8_AS_FLOAT16 = 256.0
_STRIPS_AT_A_TIME = 16


class Layout(NamedTuple):
    dot: str
    block: int
    """How far along K a tile sums before it rescales: within one weight group and one input group."""


def layout_for(scheme: Scheme, isa: Isa) -> Layout:
    integer = scheme.inputs is not None and scheme.inputs.dtype == "int8"
    dot = isa.integer_dots.get(scheme.weights.dtype, "FloatDot") if integer else "FloatDot"
    # The first limit keeps a block's decoded weights and inputs in L1, and its integer sums exact in fp32.
    limits = (
        256 if dot == "QuadDot" else 128,
        scheme.weights.group_length,
        getattr(scheme.inputs, "group_size", None),
    )
    return Layout(dot, min(limit for limit in limits if isinstance(limit, int)))


def pack(weights: Sequence[QuantizedWeight], scheme: Scheme, isa: Isa) -> Tensor:
    depth = _DEPTHS[layout_for(scheme, isa).dot]
    vectors = [vector for vector in (weights[0].column_scale, weights[0].mean) if vector is not None]
    prefix = [pad(vector, (0, -len(vector) % CHUNK)).view(torch.uint8) for vector in vectors]
    strip_bytes = _strips(weights[0], slice(1), depth).numel()
    strip_count = sum(-(-len(weight.codes) // STRIP) for weight in weights)
    packed = torch.empty(sum(map(len, prefix)) + strip_count * strip_bytes, dtype=torch.uint8, device="cpu")

    rows, end = STRIP * _STRIPS_AT_A_TIME, 0
    strips = (
        _strips(w, slice(row, row + rows), depth) for w in weights for row in range(0, len(w.codes), rows)
    )
    for part in chain(prefix, strips):
        end += part.numel()
        packed[end - part.numel() : end].view_as(part).copy_(part)
    return packed


def _strips(weight: QuantizedWeight, rows: slice, depth: int) -> Tensor:
    """Those rows of the weight as [strip, byte]."""
    format, k = weight.format, weight.codes.shape[1]
    padded_k = k + -k % CHUNK
    group = format.group_length or padded_k

    def by_strip(table: Tensor) -> Tensor:
        """[N, G] as [strip, G, output]."""
        table = pad(table[rows], (0, 0, 0, -len(table[rows]) % STRIP))
        return table.unflatten(0, (-1, STRIP)).transpose(1, 2)

    def as_bytes(table: Tensor) -> Tensor:
        return table.clone(memory_format=torch.contiguous_format).view(torch.uint8)

    scale = by_strip(weight.scale) * (_FP8_AS_FLOAT16 if format.dtype == "fp8" else 1.0)
    fields = [as_bytes(scale.bfloat16() if format.group_length else scale)]
    if not format.symmetric:
        fields.append(by_strip(weight.zero_point))

    # Moving `depth` codes as one wider integer makes the transpose that many times cheaper.
    lane = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[depth]
    codes = weight.codes[rows].view(torch.uint8)
    lanes = pad(codes, (0, -k % group, 0, -len(codes) % STRIP)).view(lane)
    if format.bits == 4:
        lanes = lanes[:, 0::2] | lanes[:, 1::2] << 4
    steps = as_bytes(lanes.unflatten(0, (-1, STRIP)).transpose(1, 2))
    fields.append(steps.view(*scale.shape[:2], -1))

    strips = torch.cat(fields, dim=2).flatten(1)
    past_the_end = (-padded_k % group) * STRIP * format.bits // 8
    return strips[:, : strips.shape[1] - past_the_end]
