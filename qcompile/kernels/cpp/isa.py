"""Instruction sets, and the one that this CPU runs. Each has a header of primitives under its name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

import torch

from qcompile import _torch


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int
    registers: int
    tile: tuple[int, int]
    """Rows and vectors of the large-M tile. Its sums fill three quarters of the registers."""
    integer_dots: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The header's dot for int8 inputs, by weight dtype."""
    flags: tuple[str, ...] = ()
    system_headers: tuple[str, ...] = ()


AVX512_VNNI = Isa(
    "avx512_vnni",
    lanes=16,
    registers=32,
    tile=(6, 4),
    integer_dots={"int8": "QuadDot", "int4": "QuadDot"},
    flags=("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mavx512vnni", "-mfma"),
    system_headers=("immintrin.h",),
)
AVX2 = Isa(
    "avx2",
    lanes=8,
    registers=16,
    tile=(6, 2),
    integer_dots={"int8": "PairDot", "int4": "QuadDot"},
    flags=("-mavx2", "-mfma", "-mf16c"),
    system_headers=("immintrin.h",),
)
PORTABLE = Isa("portable", lanes=4, registers=16, tile=(6, 2))

ISAS = {isa.name: isa for isa in (AVX512_VNNI, AVX2, PORTABLE)}


@cache
def native_isa() -> Isa:
    """The best one within torch's own choice, which `ATEN_CPU_CAPABILITY` can lower."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512" and _torch.cpu_has_avx512_vnni():
        return AVX512_VNNI
    return AVX2 if capability in ("AVX2", "AVX512") else PORTABLE
