"""The timing method of the CPU benchmarks, and the machine's limits to hold the times against."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import jinja2
import torch

from qcompile._torch import inductor
from qcompile.kernels.cpp import source
from qcompile.kernels.cpp.isa import native_isa
from qcompile.kernels.cpp.memory import empty_bytes
from qcompile.kernels.cpp.pack import layout_for
from qcompile.schemes import InputFormat, Scheme, WeightFormat

SETTLE_SECONDS = 0.03
"""Thread pools spin for a while after their work, and would slow whoever comes next."""
DOT_STEPS = 1 << 23


def interleaved_medians(
    calls: Mapping[str, Callable[[], object]], rounds: int, settle: float = SETTLE_SECONDS
) -> dict[str, float]:
    return {name: statistics.median(seen) for name, seen in interleaved_times(calls, rounds, settle).items()}


def interleaved_times(
    calls: Mapping[str, Callable[[], object]], rounds: int, settle: float = SETTLE_SECONDS
) -> dict[str, list[float]]:
    """Seconds per call. Taking turns spreads a noisy neighbour evenly; a hopeless contender stops at two."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for round_ in range(rounds):
        fastest = min((min(seen) for seen in times.values() if seen), default=0)
        for name, call in calls.items():
            if round_ < 2 or min(times[name]) < max(8 * fastest, 0.2):
                time.sleep(settle)
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return times


def machine() -> dict[str, object]:
    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name", platform.processor()),
        "isa": native_isa().name,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


class Limit(NamedTuple):
    call: Callable[[], object]
    billions: float
    """Of the bytes or operations in a call."""


@cache
def limits() -> dict[str, Limit]:
    """Reading memory, and each scheme's vector dot instruction alone on registers.

    Both change with a virtual machine's neighbours, so they take their turns among the contenders.
    """
    isa = native_isa()
    loaders = [jinja2.FileSystemLoader(Path(__file__).parent), source.TEMPLATES.loader]
    template = source.TEMPLATES.overlay(loader=jinja2.ChoiceLoader(loaders)).get_template("limits.cpp.jinja")
    memory, work = empty_bytes(1 << 29).view(torch.int32).fill_(1), torch.zeros(1, dtype=torch.int64)
    int8, int4, inputs = WeightFormat("int8"), WeightFormat("int4"), InputFormat("int8")

    def limit(scheme: Scheme, dtype: torch.dtype = torch.float32, reads: bool = False) -> Limit:
        layout = layout_for(scheme, isa, dtype)
        code = template.render(isa=isa, layout=layout, constants=source.constants(scheme, isa, layout))
        kernel = inductor.build_cpp(code, ["int64_t", "void*"] * 2, isa.flags, isa.system_headers)()
        call = partial(kernel, int(not reads), memory, memory.nbytes if reads else DOT_STEPS, work)
        call()
        return Limit(call, int(work) / 1e9)

    return {
        "read GB/s": limit(Scheme(int8), reads=True),
        "int8 dot GOP/s": limit(Scheme(int8, inputs)),
        "int4 dot GOP/s": limit(Scheme(int4, inputs)),
        **({"bf16 dot GOP/s": limit(Scheme(int8), torch.bfloat16)} if isa.has_bf16 else {}),
        "fp32 dot GOP/s": limit(Scheme(int8)),
    }


def rates_of_limits(times: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: limit.billions / statistics.median(times[name]) for name, limit in limits().items()}
