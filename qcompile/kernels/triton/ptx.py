"""Inline PTX that turns one packed word into tensor-core operand registers, several weights at a time.

Integer codes need no conversion instruction. Put in the low mantissa bits of 128 in bf16, or of 1024 in fp16,
a code reads as that number plus itself, and one subtraction removes both the number and the zero point.
"""

from typing import NamedTuple

import torch

from qcompile.kernels.triton.arithmetic import Arithmetic
from qcompile.kernels.triton.layout import scale_mask
from qcompile.schemes import WeightFormat

# Truth tables for lop3, whose inputs a, b and c are written 0xF0, 0xCC and 0xAA.
_A_AND_B_OR_C = "0xea"
_NOT_A_AND_B_OR_C = "0xae"


class _Pair(NamedTuple):
    """A 16-bit float type, two to a register."""

    name: str
    mantissa_bits: int
    exponent_bias: int

    def power_of_two(self, exponent: int, negative: bool = False) -> str:
        return hex((negative << 15 | (exponent + self.exponent_bias) << self.mantissa_bits) * 0x10001)

    def magic(self, negative: bool = False) -> str:
        """The power of two whose last mantissa bit is worth one."""
        return self.power_of_two(self.mantissa_bits, negative)

    # sm_80 has fma for bf16, but neither add nor mul.
    def add(self, result: str, a: str, b: str) -> str:
        return f"fma.rn.{self.name} {result}, {a}, one, {b}"

    def multiply(self, result: str, a: str, b: str) -> str:
        return f"fma.rn.{self.name} {result}, {a}, {b}, minus_zero"


_BF16 = _Pair("bf16x2", 7, 127)
_FP16 = _Pair("f16x2", 10, 15)


def unpacking(arithmetic: Arithmetic) -> list[str]:
    """Statements that fill `$0`, `$1`, ... from the next two operands: a word, and its entry in `groups`."""
    count = arithmetic.layout.registers
    results = [f"${index}" for index in range(count)]
    pair = _BF16 if arithmetic.operand_dtype == torch.bfloat16 else _FP16
    weights = arithmetic.spec.scheme.weights
    if arithmetic.operand_dtype == torch.int8:
        body = _int4_to_int8(results)
    elif arithmetic.operand_dtype == torch.float8_e4m3fn:
        body = _int4_to_fp8(results)
    elif weights.dtype == "fp8":
        body = _fp8_to_float(results, pair)
    elif weights.bits > pair.mantissa_bits:
        body = _int8_to_bf16(results, weights.symmetric)
    else:
        body = _integer_to_float(results, pair, weights.bits)
    if arithmetic.scales_weights:
        body += _times_scale(results, pair, weights)
    if weights.offsets:
        middle = f"lop3.b32 group, entry, 0xffff0000, {weights.middle_code}, {_A_AND_B_OR_C}"
        body = [".reg .b32 entry, offset", "mov.b32 entry, group", middle, *body]
    return [
        ".reg .b32 word, group, one, minus_zero, zero, scale, a, b, c, d",
        f"mov.b32 word, ${count}",
        f"mov.b32 group, ${count + 1}",
        f"mov.b32 one, {pair.power_of_two(0)}",
        "mov.b32 minus_zero, 0x80008000",
        *body,
    ]


def _integer_to_float(results: list[str], pair: _Pair, bits: int) -> list[str]:
    mask = hex((2**bits - 1) * 0x10001)
    lines = [f"prmt.b32 zero, group, {pair.magic(negative=True)}, 0x5050"]
    for index, result in enumerate(results):
        lines += [
            f"shr.u32 {result}, word, {bits * index}",
            f"lop3.b32 {result}, {result}, {mask}, {pair.magic()}, {_A_AND_B_OR_C}",
            pair.add(result, result, "zero"),
        ]
    return lines


def _int8_to_bf16(results: list[str], symmetric: bool) -> list[str]:
    """Only seven bits fit the mantissa. The eighth chooses between subtracting 128 and 256 from them."""
    lines = []
    if not symmetric:
        lines += [
            "and.b32 a, group, 0xff",
            "sub.s32 a, 128, a",
            "cvt.rn.f32.s32 a, a",
            "prmt.b32 zero, a, a, 0x3232",
        ]
    for index, result in enumerate(results):
        lines += [
            f"shr.u32 a, word, {8 * index}",
            f"lop3.b32 b, a, 0x007f007f, {_BF16.magic()}, {_A_AND_B_OR_C}",
            f"lop3.b32 c, a, 0x00800080, {_BF16.magic(negative=True)}, {_NOT_A_AND_B_OR_C}",
            _BF16.add(result, "b", "c"),
        ]
        if not symmetric:
            lines.append(_BF16.add(result, result, "zero"))
    return lines


def _fp8_to_float(results: list[str], pair: _Pair) -> list[str]:
    """Moves the exponent and mantissa into place, and multiplies to make up for the wider exponent's bias."""
    shift = 11 - pair.mantissa_bits
    lines = [f"mov.b32 scale, {pair.power_of_two(pair.exponent_bias - 7)}"]
    for index, result in enumerate(results):
        lines += [
            f"shl.b32 a, word, {8 - 8 * index}",
            "and.b32 b, a, 0x7f007f00",
            f"shr.u32 b, b, {shift}",
            f"lop3.b32 a, a, 0x80008000, b, {_A_AND_B_OR_C}",
            pair.multiply(result, "a", "scale"),
        ]
    return lines


def _int4_to_int8(results: list[str]) -> list[str]:
    """Subtracts in four bytes at once. Adding 128 to each first keeps it from borrowing from the next."""
    lines = ["prmt.b32 zero, group, group, 0x0000"]
    for index, result in enumerate(results):
        lines += [
            f"shr.u32 a, word, {4 * index}",
            f"lop3.b32 a, a, 0x0f0f0f0f, 0x80808080, {_A_AND_B_OR_C}",
            "sub.s32 a, a, zero",
            f"xor.b32 {result}, a, 0x80808080",
        ]
    return lines


def _int4_to_fp8(results: list[str]) -> list[str]:
    """By way of fp16. Every integer from -15 to 15 is exact in e4m3."""
    lines = [".reg .b16 even, odd", *_integer_to_float(["a", "b", "c", "d"], _FP16, bits=4)]
    for result, even, odd in zip(results, "ab", "cd", strict=True):
        lines += [
            f"cvt.rn.satfinite.e4m3x2.f16x2 even, {even}",
            f"cvt.rn.satfinite.e4m3x2.f16x2 odd, {odd}",
            f"mov.b32 {result}, {{even, odd}}",
            f"prmt.b32 {result}, {result}, {result}, 0x3120",
        ]
    return lines


def _times_scale(results: list[str], pair: _Pair, weights: WeightFormat) -> list[str]:
    if pair is _BF16:
        lines = ["prmt.b32 scale, group, group, 0x3232"]
    else:
        lines = [
            f"and.b32 scale, group, {scale_mask(weights) % 2**32:#x}",
            "cvt.rn.f16x2.f32 scale, scale, scale",
        ]
    if not weights.offsets:
        return lines + [pair.multiply(result, result, "scale") for result in results]
    if pair is _BF16:
        lines += ["prmt.b32 offset, entry, entry, 0x1010"]
    else:
        lines += ["shl.b32 offset, entry, 16", "cvt.rn.f16x2.f32 offset, offset, offset"]
    return lines + [f"fma.rn.{pair.name} {result}, {result}, scale, offset" for result in results]
