"""Executes the text of inline PTX on arrays, so that emulation checks the very instructions a GPU gets."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

Register = np.ndarray
"""uint32, with one element for each thread."""


def execute(text: str, inputs: Sequence[Register], output_count: int) -> list[Register]:
    registers = {f"${output_count + index}": value for index, value in enumerate(inputs)}

    def read(operand: str) -> Register:
        if operand.startswith("{"):
            low, high = map(read, re.findall(r"\w+", operand))
            return low | high << 16
        if operand[0].isdigit():
            return np.full(inputs[0].shape, int(operand, 0), np.uint32)
        return registers[operand]

    for statement in text.strip()[1:-1].split(";"):
        opcode, _, operands = statement.strip().partition(" ")
        if opcode not in ("", ".reg"):
            result, *sources = re.findall(r"\{.*?\}|[$\w]+", operands)
            registers[result] = _INSTRUCTIONS[opcode](*map(read, sources))
    return [registers[f"${index}"] for index in range(output_count)]


def _floats(register: Register, dtype: torch.dtype) -> torch.Tensor:
    """The register's lanes, along a new last axis."""
    return torch.from_numpy(register[..., None].copy()).view(dtype)


def _register(lanes: torch.Tensor) -> Register:
    return lanes.contiguous().view(torch.uint32).squeeze(-1).numpy()


def _lop3(a: Register, b: Register, c: Register, table: Register) -> Register:
    result = np.zeros_like(a)
    for row in range(8):
        if table.flat[0] >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _prmt(a: Register, b: Register, selectors: Register) -> Register:
    choices = [register >> 8 * byte & 0xFF for register in (a, b) for byte in range(4)]
    return np.bitwise_or.reduce([choices[selectors.flat[0] >> 4 * i & 0xF] << 8 * i for i in range(4)])


def _fma(dtype: torch.dtype, *operands: Register) -> Register:
    a, b, c = (_floats(operand, dtype).double() for operand in operands)
    return _register((a * b + c).to(dtype))


def _to_fp16_pair(high: Register, low: Register) -> Register:
    return _register(torch.cat([_floats(low, torch.float32), _floats(high, torch.float32)], -1).half())


def _to_fp8_pair(pair: Register) -> Register:
    lanes = _floats(pair, torch.float16).clamp(-448, 448).to(torch.float8_e4m3fn)
    return lanes.view(torch.uint16).squeeze(-1).numpy().astype(np.uint32)


_INSTRUCTIONS: dict[str, Callable[..., Register]] = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "xor.b32": np.bitwise_xor,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "sub.s32": np.subtract,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
    "fma.rn.bf16x2": partial(_fma, torch.bfloat16),
    "fma.rn.f16x2": partial(_fma, torch.float16),
    "cvt.rn.f32.s32": lambda a: a.view(np.int32).astype(np.float32).view(np.uint32),
    "cvt.rn.f16x2.f32": _to_fp16_pair,
    "cvt.rn.satfinite.e4m3x2.f16x2": _to_fp8_pair,
}
