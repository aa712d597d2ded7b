"""torchao's quantized tensors, known by their class's name and attributes, so it need not be installed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcompile import numerics
from qcompile.numerics import QuantizedWeight
from qcompile.schemes import InputFormat, Recipe
from qcompile.weights import foreign
from qcompile.weights.foreign import Unsupported

TILE_PACKED = "Int4TilePackedTo4dTensor"
TILE_PACKED_GROUPS = (32, 64, 128, 256)

# A tile-packed word is [n / 8][k / 128][n % 8][k % 8 / 2][k % 128 / 32], with nibbles [k % 2][k % 32 / 8].
_TILE_AXES = {"n/8": -1, "k/128": -1, "n%8": 8, "k%8/2": 4, "k%128/32": 4, "k%2": 2, "k%32/8": 4}
_MATRIX_AXES = ("n/8", "n%8", "k/128", "k%128/32", "k%32/8", "k%8/2", "k%2")

Read = tuple[QuantizedWeight, InputFormat | None]


def is_torchao(tensor: Tensor) -> bool:
    return type(tensor).__module__.startswith("torchao.")


def read(kind: str, tensor: Any) -> tuple[QuantizedWeight, Recipe]:
    """`tensor` is an instance of the class `kind`, or anything with the same attributes."""
    if kind not in _READERS:
        raise Unsupported(f"torchao's {kind}")
    if len(tensor.block_size) != 2:
        raise Unsupported(f"a {kind} that is no matrix")
    weight, inputs = _READERS[kind](tensor)
    return weight, foreign.recipe_for(weight, inputs)


def _optional(tensor: Any, name: str) -> Any:
    return getattr(tensor, name, None)


def _int8(tensor: Any) -> Read:
    zero_point, given = _optional(tensor, "zero_point"), _optional(tensor, "act_quant_scale")
    shift = _optional(tensor, "act_quant_zero_point")
    if given is not None and (given.numel() != 1 or (shift is not None and shift.any())):
        raise Unsupported("static input scales by row, or with a zero point")
    weight = foreign.logical(
        "int8",
        foreign.unsigned(tensor.qdata, 8),
        tensor.scale,
        tensor.block_size,
        None if zero_point is None else foreign.unsigned(zero_point, 8),
        column_scale=_optional(tensor, "act_pre_scale"),
        input_scale=given,
    )
    inputs = InputFormat("int8", None if given is None else "tensor")
    return weight, inputs if _optional(tensor, "act_quant_kwargs") else None


def _float8(tensor: Any) -> Read:
    if tensor.qdata.dtype != torch.float8_e4m3fn:
        raise Unsupported(f"weights in {tensor.qdata.dtype}")
    weight = foreign.logical("fp8", tensor.qdata, tensor.scale, tensor.block_size)
    inputs = InputFormat("fp8", 128 if weight.format.group_length == 128 else None)
    return weight, inputs if _optional(tensor, "act_quant_kwargs") else None


def _unpacked(tensor: Any) -> Read:
    """Codes of any width up to eight bits, each in a byte."""
    low, high = torch.cat([tensor.qdata.flatten(), tensor.zero_point.flatten().to(torch.int8)]).aminmax()
    bits = 4 if low >= -8 and high < 8 else 8
    codes, zero_point = (foreign.unsigned(values, bits) for values in (tensor.qdata, tensor.zero_point))
    weight = foreign.logical(f"int{bits}", codes, tensor.scale, tensor.block_size, zero_point)
    return weight, InputFormat("int8") if _optional(tensor, "activation_quantization") else None


def _with_offsets(tensor: Any, codes: Tensor, scale: Tensor, offset: Tensor) -> Read:
    """The tables are [groups, N], and all three may be padded."""
    (n, k), group = tensor.shape, tensor.block_size[1]
    scale, offset = (table.T[:n, : -(-k // group)] for table in (scale, offset))
    column_scale = _optional(tensor, "act_pre_scale")
    return foreign.logical(
        "int4", codes[:n, :k], scale, (1, group), offset=offset, column_scale=column_scale
    ), None


def _int4(tensor: Any) -> Read:
    return _with_offsets(tensor, foreign.fields(tensor.qdata, 4) ^ 8, tensor.scale, tensor.zero_point)


def _tile_packed(tensor: Any) -> Read:
    if torch.version.hip or tensor.qdata.shape[2:] != (32, 4):
        raise Unsupported(f"a {TILE_PACKED} in ROCm's order")
    nibbles = foreign.fields(tensor.qdata, 4).view(*tensor.qdata.shape[:2], *list(_TILE_AXES.values())[2:])
    codes = nibbles.permute(*map(list(_TILE_AXES).index, _MATRIX_AXES)).reshape(8 * len(nibbles), -1)
    return _with_offsets(tensor, codes, *tensor.scale_and_zero.unbind(-1))


def _opaque(tensor: Any) -> Read:
    """The layout depends on the CPU. Packing the digits of each code's index shows where that code goes."""
    if _optional(tensor, "act_mapping_type") is not None:
        raise Unsupported("an Int4OpaqueTensor for quantized inputs")
    indices = torch.arange(tensor.shape.numel(), dtype=torch.int32).view(tensor.shape)
    places = torch.zeros(tensor.shape.numel(), dtype=torch.int32)
    for shift in range(0, len(places).bit_length(), 4):
        digits = torch.ops.aten._convert_weight_to_int4pack_for_cpu(indices >> shift & 15, 1)
        places |= foreign.fields(digits, 4).flatten().int() << shift
    codes = torch.empty(len(places), dtype=torch.uint8).index_put_(
        (places,), foreign.fields(tensor.qdata, 4).flatten()
    )
    return _with_offsets(tensor, codes.view(tensor.shape), *tensor.scale_and_zero.unbind(-1))


_READERS: dict[str, Callable[[Any], Read]] = {
    "Int8Tensor": _int8,
    "Float8Tensor": _float8,
    "IntxUnpackedToInt8Tensor": _unpacked,
    "Int4Tensor": _int4,
    "Int4OpaqueTensor": _opaque,
    TILE_PACKED: _tile_packed,
}


def tile_packed(weight: QuantizedWeight) -> dict[str, Tensor]:
    """The tensors of an `Int4TilePackedTo4dTensor`. Its offsets and its scales for the input are bf16."""
    (n, k), group = weight.codes.shape, weight.format.group_length
    assert group in TILE_PACKED_GROUPS
    codes = pad(weight.codes, (0, -k % 1024, 0, -n % 8), value=8)
    sizes = {**_TILE_AXES, "n/8": len(codes) // 8}
    nibbles = codes.view(*map(sizes.__getitem__, _MATRIX_AXES)).permute(*map(_MATRIX_AXES.index, _TILE_AXES))
    offset = (8 - weight.zero_point.float()) * weight.scale if weight.offset is None else weight.offset
    tables = pad(
        torch.stack([weight.scale.T, offset.T], -1),
        (0, 0, 0, -n % 8, 0, codes.shape[1] // group - offset.shape[1]),
    )
    tensors = {
        "qdata": numerics.to_nibbles(nibbles.flatten(2)).view(torch.int32).unflatten(2, (32, 4)),
        "scale_and_zero": tables.bfloat16().contiguous(),
    }
    return (
        tensors
        if weight.column_scale is None
        else {**tensors, "act_pre_scale": weight.column_scale.bfloat16()}
    )
