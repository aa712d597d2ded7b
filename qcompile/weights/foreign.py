"""Other tools' codes and scales as a logical weight. No code changes."""

import math
from typing import Any

import torch
from torch import Tensor

from qcompile import numerics
from qcompile.numerics import QuantizedWeight
from qcompile.schemes import GROUP_SIZES, InputFormat, Recipe, Scheme, WeightFormat

IMPORTED = "imported"
"""The algorithm of such weights."""


class Unsupported(ValueError):
    """Its text names something that a logical weight cannot stand for."""


def fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned fields of each integer in the last dimension, lowest first, as uint8."""
    if bits not in (4, 8):
        raise Unsupported(f"{bits}-bit weights")
    as_bytes = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return numerics.from_nibbles(as_bytes) if bits == 4 else as_bytes


def logical(
    dtype: Any,
    codes: Tensor,
    scale: Tensor,
    block: tuple[int, int],
    zero_point: Tensor | None = None,
    offset: Tensor | None = None,
    group_of_column: Tensor | None = None,
    column_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
) -> QuantizedWeight:
    """`codes` [N, K] are unsigned or fp8. The tables have an entry for each `block` of rows and columns."""
    (n, k), rows, group = codes.shape, block[0], min(block[1], codes.shape[1])
    is_grouped = group < k or offset is not None
    length = math.gcd(group if group < k else 0, max(GROUP_SIZES)) if is_grouped else k
    if is_grouped and length not in GROUP_SIZES:
        raise Unsupported(f"groups of {group}, which is no multiple of {min(GROUP_SIZES)}")
    if offset is not None and not (_is_bf16(scale) and _is_bf16(offset)):
        raise Unsupported(f"real offsets in {offset.dtype}, where only bfloat16 will do")

    def table(values: Tensor) -> Tensor:
        shape = -(-n // rows), -(-k // group)
        if values.numel() != math.prod(shape) or (min(shape) > 1 and values.shape != shape):
            raise ValueError(
                f"a table of {list(values.shape)} does not fit {[n, k]} in blocks of {list(block)}"
            )
        by_row = values.reshape(shape)[torch.arange(n, device=values.device) // rows]
        return by_row[:, torch.arange(0, k, length, device=values.device) // group]

    permutation = None
    if group_of_column is not None:
        groups, order = group_of_column.long().sort(stable=True)
        in_order = torch.arange(k, device=order.device)
        if not groups.equal(in_order // group):
            raise Unsupported("an order of columns whose groups differ in size")
        if not order.equal(in_order):
            permutation, codes = order.int(), codes[:, order]

    is_wide = is_grouped and scale.dtype != torch.bfloat16 and offset is None
    scale = table(scale.float())
    format = WeightFormat(
        dtype,
        length if is_grouped else "tensor" if rows >= n > 1 else None,
        column_scaled=column_scale is not None,
        offsets=offset is not None,
        wide_scales=is_wide,
        permuted=permutation is not None,
    )
    middle = torch.full_like(scale, format.middle_code, dtype=torch.uint8)
    zero_point = middle if zero_point is None else table(zero_point).to(torch.uint8)
    return QuantizedWeight(
        format._replace(symmetric=offset is None and zero_point.equal(middle)),
        codes.contiguous(),
        scale,
        zero_point,
        offset=None if offset is None else table(offset.float()),
        column_scale=None if column_scale is None else column_scale.float().flatten(),
        input_scale=None if input_scale is None else input_scale.float().flatten(),
        permutation=permutation,
    )


def recipe_for(weight: QuantizedWeight, inputs: InputFormat | None) -> Recipe:
    if inputs and weight.format.dtype not in ("int4", inputs.dtype):
        raise Unsupported(f"{weight.format.dtype} weights with {inputs.dtype} inputs")
    return Recipe(Scheme(weight.format, inputs), IMPORTED)


def unsigned(codes: Tensor, bits: int) -> Tensor:
    """Signed codes, moved up by half their range."""
    return codes.to(torch.int8).view(torch.uint8) + (1 << bits - 1)


def _is_bf16(values: Tensor) -> bool:
    return values.bfloat16().to(values.dtype).equal(values)
