"""Quantizing and dequantizing in plain torch. Kernels are tested against these definitions."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcompile.schemes import FP8_MAX, InputFormat, WeightFormat

SMALLEST_SCALE = 1e-30
"""Keeps the reciprocal of a scale finite in fp32."""

_CHUNK_VALUES = 1 << 20
"""Weights are rounded this many at a time, so that the fp32 temporaries stay in cache."""
_CHUNK_VALUES_ON_GPUS = 1 << 24
"""There, smaller chunks would take longer to launch than to run."""


class QuantizedWeight(NamedTuple):
    """The logical weight: `(codes - zero_point) * scale * column_scale + mean`.

    With G groups along K, of which the last may be short (G = 1 per channel and per tensor):

    - `codes` [N, K]: uint8 in [0, 2**bits), or finite float8_e4m3fn.
    - `scale` [N, G]: fp32, zero for a group of zeros. Formats with a `group_length` hold only values
      that are exact in bf16, so a layout may store them in 16 bits.
    - `zero_point` [N, G]: uint8. It is `format.middle_code` throughout if the format is symmetric.
    - `column_scale` and `mean` [K]: fp32, for centred formats only.
    - `input_scale` [1]: fp32, the scale of a static input format.
    """

    format: WeightFormat
    codes: Tensor
    scale: Tensor
    zero_point: Tensor
    column_scale: Tensor | None = None
    mean: Tensor | None = None
    input_scale: Tensor | None = None


class QuantizedInput(NamedTuple):
    """`codes` [..., K] in int8 (never -128) or float8_e4m3fn, and `scale` [..., G] in fp32."""

    format: InputFormat
    codes: Tensor
    scale: Tensor


def quantize_weight(weight: Tensor, format: WeightFormat) -> QuantizedWeight:
    """Rounds `weight` [N, K], of any float dtype and strides, to the nearest codes."""
    weight = weight.detach()
    rows = max(1, (_CHUNK_VALUES_ON_GPUS if weight.is_cuda else _CHUNK_VALUES) // weight.shape[1])
    chunks = weight.split(rows)
    column_scale = mean = extremes = None
    if format.centred:
        mean = reduce(torch.add, (chunk.float().sum(0) for chunk in chunks)) / len(weight)
        squares = reduce(torch.add, ((chunk - mean).square().sum(0) for chunk in chunks))
        column_scale = (squares / len(weight)).sqrt().clamp_min(SMALLEST_SCALE)
    if format.group_size == "tensor":
        extremes = weight.amin().float(), weight.amax().float()

    code_dtype = torch.float8_e4m3fn if format.dtype == "fp8" else torch.uint8
    codes = torch.empty(weight.shape, dtype=code_dtype, device=weight.device)
    # Allocated up front: small results kept between the chunks' temporaries would fragment the heap.
    grid = len(weight), -(-weight.shape[1] // (format.group_length or weight.shape[1]))
    scales, zero_points = (weight.new_empty(grid, dtype=dtype) for dtype in (torch.float32, torch.uint8))
    for start, chunk in zip(range(0, len(weight), rows), chunks, strict=True):
        values = chunk.to(torch.float32, memory_format=torch.contiguous_format)
        if mean is not None and column_scale is not None:
            values = (values - mean).div_(column_scale)
        groups = _grouped(values, format.group_length)
        low, high = extremes or (groups.amin(-1), groups.amax(-1))
        scale, zero_point = _weight_grid(low.expand(groups.shape[:2]), high.expand(groups.shape[:2]), format)
        steps = groups / scale.clamp_min(SMALLEST_SCALE)[..., None]
        if format.dtype == "fp8":
            steps.clamp_(-FP8_MAX, FP8_MAX)
        else:
            steps.round_().add_(zero_point[..., None]).clamp_(0, 2**format.bits - 1)
        here = slice(start, start + rows)
        codes[here], scales[here], zero_points[here] = (
            steps.flatten(1)[:, : weight.shape[1]],
            scale,
            zero_point,
        )
    return QuantizedWeight(format, codes, scales, zero_points, column_scale, mean)


def dequantize_weight(weight: QuantizedWeight) -> Tensor:
    """The fp32 [N, K] matrix that the codes stand for."""
    groups = _grouped(weight.codes.float(), weight.format.group_length)
    values = (groups - weight.zero_point[..., None]) * weight.scale[..., None]
    values = values.flatten(1)[:, : weight.codes.shape[1]]
    if weight.column_scale is not None and weight.mean is not None:
        values = values * weight.column_scale + weight.mean
    return values


def given_input_scale(siblings: Sequence[QuantizedWeight]) -> Tensor | None:
    """Siblings share one input, and the largest of their scales clips it no more than any of them would."""
    scales = [weight.input_scale for weight in siblings if weight.input_scale is not None]
    return reduce(torch.maximum, scales).clamp_min(SMALLEST_SCALE) if scales else None


def quantize_input(x: Tensor, format: InputFormat, given_scale: Tensor | None = None) -> QuantizedInput:
    """Quantizes each row of `x` [..., K] by itself, with ties to even.

    Every step is one correctly rounded fp32 operation, so a kernel can give the very same codes.
    A NaN or an infinity makes its group's scale non-finite, and so the whole row of the product.
    Under a given scale a NaN stays one, and whatever is too large takes the largest code.
    """
    assert format.is_static == (given_scale is not None)
    groups = _grouped(x.float(), format.group_length)
    if given_scale is None:
        scale = (groups.abs().amax(-1) * (1 / format.largest)).clamp_min(SMALLEST_SCALE)
    else:
        scale = given_scale.expand(groups.shape[:-1])
    steps = (groups * scale.reciprocal()[..., None]).flatten(-2)[..., : x.shape[-1]]
    if format.dtype == "fp8":
        return QuantizedInput(format, steps.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scale)
    return QuantizedInput(format, steps.round().to(torch.int8), scale)


def dequantize_input(x: QuantizedInput) -> Tensor:
    values = _grouped(x.codes.float(), x.format.group_length) * x.scale[..., None]
    return values.flatten(-2)[..., : x.codes.shape[-1]]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x @ weight.T + bias` in fp32 whatever autocast says, rounded once to `dtype`."""
    with torch.autocast(x.device.type, enabled=False):
        y = x.float() @ weight.T
    return (y if bias is None else y + bias).to(dtype)


def _grouped(values: Tensor, group_size: int | None) -> Tensor:
    """[..., K] as [..., G, group_size]. Padding with zeros changes no scale, as every range holds zero."""
    if group_size is None:
        return values.unsqueeze(-2)
    if missing := -values.shape[-1] % group_size:
        values = pad(values, (0, missing))
    return values.unflatten(-1, (values.shape[-1] // group_size, group_size))


def _weight_grid(low: Tensor, high: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
    """The scale and zero point that cover [low, high] and represent zero exactly."""
    low, high = low.clamp_max(0), high.clamp_min(0)
    if format.symmetric:
        scale = torch.maximum(-low, high) / (FP8_MAX if format.dtype == "fp8" else format.middle_code - 1)
    else:
        scale = (high - low) / (2**format.bits - 1)
    if format.group_length:
        # Rounding up to bf16 keeps the extremes in range. The ceiling keeps a NaN from wrapping around.
        bits = scale.abs().view(torch.int32).clamp_max(0x7FC00000)
        scale = ((bits + 0xFFFF) & ~0xFFFF).view(torch.float32)
    if format.symmetric:
        return scale, torch.full_like(scale, format.middle_code)
    return scale, (-low / scale.clamp_min(SMALLEST_SCALE)).round().clamp(0, 2**format.bits - 1)
