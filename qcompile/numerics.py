"""Quantizing and dequantizing in plain torch. Kernels are tested against these definitions."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcompile.schemes import FP8_MAX, LARGEST_MULTIPLE, NEST, NESTED_GROUP, InputFormat, WeightFormat

SMALLEST_SCALE = 1e-30
"""Keeps the reciprocal of a scale finite in fp32."""

_CHUNK_VALUES = 1 << 18
"""Weights are rounded this many at a time, so that the fp32 temporaries stay in cache."""
_CHUNK_VALUES_ON_GPUS = 1 << 24
"""There, smaller chunks would take longer to launch than to run."""


class QuantizedWeight(NamedTuple):
    """The logical weight: `((codes - zero_point) * scale + offset) * column_scale + mean`.

    With G groups along K, of which the last may be short (G = 1 per channel and per tensor):

    - `codes` [N, K]: uint8 in [0, 2**bits), or finite float8_e4m3fn.
    - `scale` [N, G]: fp32, zero for a group of zeros. Formats with a `group_length` hold only values
      that are exact in bf16, so a layout may store them in 16 bits, or else have `wide_scales`.
    - `zero_point` [N, G]: uint8. It is `format.middle_code` throughout unless the format has zero points.
    - `offset` [N, G]: fp32 that is exact in bf16, for formats with offsets.
    - `multiple` [N, G]: uint8 in [1, 16], for nested formats: how many of its nest's units each scale is.
    - `column_scale` [K]: fp32, for centred and column-scaled formats. Siblings have the same.
    - `mean` [K]: fp32, for centred formats.
    - `input_scale` [1]: fp32, the scale of a static input format.
    - `permutation` [K]: int32, for permuted formats: the input column that each column of codes is for.
    """

    format: WeightFormat
    codes: Tensor
    scale: Tensor
    zero_point: Tensor
    offset: Tensor | None = None
    multiple: Tensor | None = None
    column_scale: Tensor | None = None
    mean: Tensor | None = None
    input_scale: Tensor | None = None
    permutation: Tensor | None = None

    def to(self, device: torch.device) -> "QuantizedWeight":
        return self._with(lambda tensor: tensor.to(device))

    def rows(self, rows: slice) -> "QuantizedWeight":
        return self._with(lambda tensor: tensor[rows] if tensor.dim() == 2 else tensor)

    def _with(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        fields: Any = (change(field) if isinstance(field, Tensor) else field for field in self)
        return QuantizedWeight(*fields)


def is_finite(values: Tensor) -> bool:
    """By the extremes, which takes no memory."""
    return all(extreme.isfinite() for extreme in values.detach().aminmax())


def invalidity(weight: QuantizedWeight, n: int, k: int, inputs: InputFormat | None) -> str | None:
    """The first way in which a weight from a file is not as the class describes it."""
    format = weight.format
    table = n, -(-k // (format.group_length or k))
    expected = {
        "codes": ((n, k), torch.float8_e4m3fn if format.dtype == "fp8" else torch.uint8),
        "scale": (table, torch.float32),
        "zero_point": (table, torch.uint8),
        "offset": format.offsets and (table, torch.float32),
        "multiple": format.nested and (table, torch.uint8),
        "column_scale": (format.column_scaled or format.centred) and ((k,), torch.float32),
        "mean": format.centred and ((k,), torch.float32),
        "input_scale": bool(inputs and inputs.is_static) and ((1,), torch.float32),
        "permutation": format.permuted and ((k,), torch.int32),
    }
    for name, form in expected.items():
        field = getattr(weight, name)
        if (found := field is not None and (tuple(field.shape), field.dtype)) != form:
            return f"its {name} is {found or 'missing'}, where {form or 'none'} belongs"
        if form and field.dtype == torch.float32 and not is_finite(field):
            return f"its {name} holds NaN or infinity"
    if format.dtype == "fp8" and (weight.codes.view(torch.uint8) & 0x7F).max() == 0x7F:
        return "its codes hold NaN"
    if format.bits == 4 and max(int(weight.codes.max()), int(weight.zero_point.max())) > 15:
        return "its codes or zero points have more than four bits"
    if weight.permutation is not None and weight.permutation.sort().values.tolist() != list(range(k)):
        return "its permutation does not name each column once"
    return None


class QuantizedInput(NamedTuple):
    """`codes` [..., K] in int8 (never -128) or float8_e4m3fn, and `scale` [..., G] in fp32."""

    format: InputFormat
    codes: Tensor
    scale: Tensor
    column_scale: Tensor | None = None
    """By which the input was multiplied first."""
    permutation: Tensor | None = None


class Grid(NamedTuple):
    """The values that each group's codes stand for: these fields of a `QuantizedWeight`, all in fp32."""

    scale: Tensor
    zero_point: Tensor
    offset: Tensor | None = None
    multiple: Tensor | None = None


Fit = Callable[[Tensor, WeightFormat], Grid]
"""Chooses the grid for some rows of a weight, given as [rows, G, group length]."""


def covering_grid(groups: Tensor, format: WeightFormat) -> Grid:
    """Reaches from each group's least value to its greatest, and has zero on it."""
    low, high = groups.amin(-1).clamp_max(0), groups.amax(-1).clamp_min(0)
    if format.symmetric:
        scale = torch.maximum(-low, high) / (FP8_MAX if format.dtype == "fp8" else format.middle_code - 1)
    else:
        scale = (high - low) / (2**format.bits - 1)
    multiple = None
    if format.nested:
        # Four significant bits in the unit and four in the multiple make a scale that is exact in bf16.
        largest = grouped(scale, NEST // NESTED_GROUP).amax(-1).repeat_interleave(NEST // NESTED_GROUP, -1)
        unit = rounded_up(largest[:, : scale.shape[1]] / LARGEST_MULTIPLE, significant_bits=4)
        multiple = (scale / unit).nan_to_num().ceil().clamp(1, LARGEST_MULTIPLE)
        scale = unit * multiple
    elif format.group_length:
        scale = rounded_up(scale)
    if format.symmetric:
        return Grid(scale, torch.full_like(scale, format.middle_code), multiple=multiple)
    zero_point = (-low / scale.clamp_min(SMALLEST_SCALE)).round().clamp(0, 2**format.bits - 1)
    return Grid(scale, zero_point, multiple=multiple)


def rounded_up(scale: Tensor, significant_bits: int = 8) -> Tensor:
    """By default to bf16. Upwards, which keeps the extremes in range."""
    # The ceiling keeps a NaN from wrapping around.
    bits, rest = scale.abs().view(torch.int32).clamp_max(0x7FC00000), (1 << 24 - significant_bits) - 1
    return ((bits + rest) & ~rest).view(torch.float32)


def to_nibbles(codes: Tensor) -> Tensor:
    """Two to a byte along the last dimension, the first in the low half."""
    pairs = pad(codes, (0, codes.shape[-1] % 2)).contiguous().view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def from_nibbles(packed: Tensor) -> Tensor:
    pairs = packed.to(torch.int16, memory_format=torch.contiguous_format)
    return (pairs << 4).bitwise_or_(pairs).bitwise_and_(0x0F0F).view(torch.uint8)


def nearest_codes(values: Tensor, scale: Tensor, zero_point: Tensor, format: WeightFormat) -> Tensor:
    """In fp32."""
    steps = values / scale.clamp_min(SMALLEST_SCALE)
    if format.dtype == "fp8":
        return steps.clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()
    return steps.round_().add_(zero_point).clamp_(0, 2**format.bits - 1)


def row_chunks(weight: Tensor) -> Sequence[Tensor]:
    values = _CHUNK_VALUES_ON_GPUS if weight.is_cuda else _CHUNK_VALUES
    return weight.detach().split(max(1, values // weight.shape[1]))


def quantize_weight(
    weight: Tensor, format: WeightFormat, column_scale: Tensor | None = None, fit: Fit = covering_grid
) -> QuantizedWeight:
    """Rounds `weight` [N, K], of any float dtype and strides, to the nearest codes on the grid of `fit`."""
    assert format.column_scaled == (column_scale is not None)
    (n, k), chunks = weight.shape, row_chunks(weight)
    mean = whole = None
    if format.centred:
        mean = reduce(torch.add, (chunk.float().sum(0) for chunk in chunks)) / n
        squares = reduce(torch.add, ((chunk - mean).square().sum(0) for chunk in chunks))
        column_scale = (squares / n).sqrt().clamp_min(SMALLEST_SCALE)

    def prepared(chunk: Tensor) -> Tensor:
        values = chunk.to(torch.float32, memory_format=torch.contiguous_format)
        values = values if mean is None else values - mean
        return values if column_scale is None else values / column_scale

    if format.group_size == "tensor":
        extremes = [extreme for chunk in chunks for extreme in prepared(chunk).aminmax()]
        whole = covering_grid(torch.stack(extremes)[None, None], format)

    # Allocated up front: small results kept between the chunks' temporaries would fragment the heap.
    codes = weight.new_empty((n, k), dtype=torch.float8_e4m3fn if format.dtype == "fp8" else torch.uint8)
    tables = {
        name: weight.new_empty((n, -(-k // (format.group_length or k))), dtype=dtype)
        for name, dtype, is_needed in (
            ("scale", torch.float32, True),
            ("zero_point", torch.uint8, True),
            ("offset", torch.float32, format.offsets),
            ("multiple", torch.uint8, format.nested),
        )
        if is_needed
    }
    for start, chunk in zip(range(0, n, len(chunks[0])), chunks, strict=True):
        groups = grouped(prepared(chunk), format.group_size and format.group_length)
        grid, here = whole or fit(groups, format), slice(start, start + len(chunk))
        groups = groups if grid.offset is None else groups - grid.offset[..., None]
        nearest = nearest_codes(groups, grid.scale[..., None], grid.zero_point[..., None], format)
        codes[here] = nearest.flatten(1)[:, :k]
        for name, table in tables.items():
            table[here] = getattr(grid, name)
    return QuantizedWeight(format, codes, column_scale=column_scale, mean=mean, **tables)


def dequantize_weight(weight: QuantizedWeight) -> Tensor:
    """The fp32 [N, K] matrix that the codes stand for."""
    groups = grouped(weight.codes.float(), weight.format.group_length)
    values = (groups - weight.zero_point[..., None]) * weight.scale[..., None]
    values = values if weight.offset is None else values + weight.offset[..., None]
    values = values.flatten(1)[:, : weight.codes.shape[1]]
    values = values if weight.column_scale is None else values * weight.column_scale
    return _unpermuted(values if weight.mean is None else values + weight.mean, weight.permutation)


def look_up(weight: QuantizedWeight, ids: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.nn.functional.embedding(ids, dequantize_weight(weight).to(dtype))


def _unpermuted(values: Tensor, permutation: Tensor | None) -> Tensor:
    return values if permutation is None else values[..., permutation.argsort()]


def given_input_scale(siblings: Sequence[QuantizedWeight]) -> Tensor | None:
    """Siblings share one input, and the largest of their scales clips it no more than any of them would."""
    scales = [weight.input_scale for weight in siblings if weight.input_scale is not None]
    return reduce(torch.maximum, scales).clamp_min(SMALLEST_SCALE) if scales else None


def column_scale_of(siblings: Sequence[QuantizedWeight]) -> Tensor | None:
    return siblings[0].column_scale


def quantize_input_for(x: Tensor, format: InputFormat, siblings: Sequence[QuantizedWeight]) -> QuantizedInput:
    """With the scales that the weights bring for their input."""
    column_scale, permutation = column_scale_of(siblings), siblings[0].permutation
    x = x if permutation is None else x[..., permutation]
    scaled = x if column_scale is None else x.float() * column_scale
    return quantize_input(scaled, format, given_input_scale(siblings))._replace(
        column_scale=column_scale, permutation=permutation
    )


def quantize_input(x: Tensor, format: InputFormat, given_scale: Tensor | None = None) -> QuantizedInput:
    """Quantizes each row of `x` [..., K] by itself, with ties to even.

    Every step is one correctly rounded fp32 operation, so a kernel can give the very same codes.
    A NaN or an infinity makes its group's scale non-finite, and so the whole row of the product.
    Under a given scale they still do, and any other value that is too large takes the largest code.
    """
    assert format.is_static == (given_scale is not None)
    groups = grouped(x.float(), format.group_length)
    if given_scale is None:
        scale = (groups.abs().amax(-1) * (1 / format.largest)).clamp_min(SMALLEST_SCALE)
    else:
        scale = given_scale.where(groups.isfinite().all(-1), torch.nan)
    steps = (groups * scale.reciprocal()[..., None]).flatten(-2)[..., : x.shape[-1]]
    steps = steps.clamp(-format.largest, format.largest)
    codes = steps.to(torch.float8_e4m3fn) if format.dtype == "fp8" else steps.round().to(torch.int8)
    return QuantizedInput(format, codes, scale)


def dequantize_input(x: QuantizedInput) -> Tensor:
    values = grouped(x.codes.float(), x.format.group_length) * x.scale[..., None]
    values = values.flatten(-2)[..., : x.codes.shape[-1]]
    return _unpermuted(values if x.column_scale is None else values / x.column_scale, x.permutation)


def quantize_heads(x: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """Codes for keys or values [..., depth], and a bf16 scale [..., 1]. fp8 codes come as bytes."""
    largest = FP8_MAX if dtype == "fp8" else 127.0
    # Rounded by its bits, as Inductor would drop a cast there and back.
    scale = rounded_up((x.float().abs().amax(-1, keepdim=True) / largest).clamp_min(SMALLEST_SCALE))
    steps = (x.float() / scale).clamp(-largest, largest)
    codes = (
        steps.to(torch.float8_e4m3fn).view(torch.uint8) if dtype == "fp8" else steps.round().to(torch.int8)
    )
    return codes, scale.bfloat16()


def dequantize_heads(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    codes = codes.view(torch.float8_e4m3fn) if codes.dtype == torch.uint8 else codes
    return (codes.float() * scale).to(dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x @ weight.T + bias` in fp32 whatever autocast says, rounded once to `dtype`."""
    with torch.autocast(x.device.type, enabled=False):
        y = x.float() @ weight.T
    return (y if bias is None else y + bias).to(dtype)


def linear_by_expert(x: Tensor, weight: Tensor, ends: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    """Like `linear`. `weight` has the same number of rows for each expert, of which the first `n` count."""
    return grouped_mm(x.float(), weight.unflatten(0, (len(ends), -1))[:, :n].mT, ends).to(dtype)


@torch.library.custom_op("qcompile::grouped_mm", mutates_args=())
def grouped_mm(x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """torch's op of this name for any dtype. The rows that it leaves undefined go to the last expert."""
    with torch.autocast(x.device.type, enabled=False):
        parts = x.tensor_split(ends[:-1].tolist())
        return torch.cat([rows @ matrix for rows, matrix in zip(parts, stack, strict=True)])


@grouped_mm.register_fake
def _(x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], stack.shape[2]))


def grouped(values: Tensor, group_size: int | None) -> Tensor:
    """[..., K] as [..., G, group_size]. Padding with zeros changes no scale, as every range holds zero."""
    if group_size is None:
        return values.unsqueeze(-2)
    if missing := -values.shape[-1] % group_size:
        values = pad(values, (0, missing))
    return values.unflatten(-1, (values.shape[-1] // group_size, group_size))
