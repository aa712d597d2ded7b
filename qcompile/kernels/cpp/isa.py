"""Instruction sets, and the one that this CPU runs."""

import os
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch

from qcompile import _torch


class Dot(NamedTuple):
    """A branch of `dot.h`."""

    name: str
    packed_depth: int
    """How many values of K lie side by side in the packed weights."""


VNNI, SDOT, MADDUBS, OPPOSED = Dot("vnni", 4), Dot("sdot", 4), Dot("maddubs", 4), Dot("opposed", 4)
# These two read the same bytes, so one packed copy serves inputs of any dtype.
FLOAT, BF16 = Dot("float", 1), Dot("bf16", 1)


@dataclass(frozen=True)
class Isa:
    name: str
    header: str
    """Of its primitives."""
    lanes: int
    registers: int
    int8_dot: Dot = FLOAT
    int4_dot: Dot = FLOAT
    """Both are for int8 inputs."""
    has_bf16: bool = False
    has_matrix_unit: bool = False
    features: tuple[str, ...] = ()
    """As `torch.cpu.get_capabilities` names them."""
    flags: tuple[str, ...] = ()
    system_headers: tuple[str, ...] = ()

    def extended(self, name: str, *features: str, flags: tuple[str, ...], **changes: object) -> "Isa":
        features, flags = self.features + features, self.flags + flags
        return replace(self, name=name, features=features, flags=flags, **changes)  # type: ignore[arg-type]


PORTABLE = Isa("portable", "portable.h", lanes=4, registers=16)
NEON_DOT = Isa(
    "neon_dot",
    "neon.h",
    lanes=4,
    registers=32,
    int8_dot=SDOT,
    int4_dot=SDOT,
    features=("neon", "dot"),
    flags=("-march=armv8.2-a+dotprod",),
    system_headers=("arm_neon.h",),
)
AVX2 = Isa(
    "avx2",
    "avx2.h",
    lanes=8,
    registers=16,
    int8_dot=OPPOSED,
    int4_dot=MADDUBS,
    features=("avx2", "fma3", "f16c"),
    flags=("-mavx2", "-mfma", "-mf16c"),
    system_headers=("immintrin.h",),
)
AVX_VNNI = AVX2.extended("avx_vnni", "avx_vnni", flags=("-mavxvnni",), int8_dot=VNNI, int4_dot=VNNI)
AVX512 = AVX2.extended(
    "avx512",
    *("avx512_f", "avx512_bw", "avx512_vl", "avx512_dq"),
    flags=("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"),
    header="avx512.h",
    lanes=16,
    registers=32,
)
AVX512_VNNI = AVX512.extended(
    "avx512_vnni", "avx512_vnni", flags=("-mavx512vnni",), int8_dot=VNNI, int4_dot=VNNI
)
AVX512_BF16 = AVX512_VNNI.extended("avx512_bf16", "avx512_bf16", flags=("-mavx512bf16",), has_bf16=True)
AMX = AVX512_BF16.extended(
    "amx", "amx_int8", "amx_bf16", flags=("-mamx-tile", "-mamx-int8", "-mamx-bf16"), has_matrix_unit=True
)

ISAS = {isa.name: isa for isa in (AMX, AVX512_BF16, AVX512_VNNI, AVX512, AVX_VNNI, AVX2, NEON_DOT, PORTABLE)}
"""The best first."""

_CEILINGS = {"default": PORTABLE, "avx2": AVX2}


def runs_here(isa: Isa) -> bool:
    has_features = all(map(torch.cpu.get_capabilities().get, isa.features))
    return has_features and (not isa.has_matrix_unit or _torch.may_use_amx())


@cache
def native_isa() -> Isa:
    """The best that the CPU runs, unless `ATEN_CPU_CAPABILITY` asks for less."""
    levels = list(ISAS.values())
    ceiling = _CEILINGS.get(os.environ.get("ATEN_CPU_CAPABILITY", ""), levels[0])
    return next(filter(runs_here, levels[levels.index(ceiling) :]))
