"""The timing method of the CPU benchmarks, and the machine's limits to hold the times against."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import jinja2
import torch

from qcompile._torch import inductor
from qcompile.kernels.cpp import source
from qcompile.kernels.cpp.isa import native_isa
from qcompile.kernels.cpp.pack import layout_for
from qcompile.schemes import InputFormat, Scheme, WeightFormat

SETTLE_SECONDS = 0.03
"""Thread pools spin for a while after their work, and would slow whoever comes next."""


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


def limits() -> dict[str, float]:
    """Read bandwidth in GB/s, and the GOP/s of each scheme's vector dot instruction alone on registers."""
    isa = native_isa()
    loaders = [jinja2.FileSystemLoader(Path(__file__).parent), source.TEMPLATES.loader]
    template = source.TEMPLATES.overlay(loader=jinja2.ChoiceLoader(loaders)).get_template("limits.cpp.jinja")
    memory, work, steps = torch.ones(1 << 27, dtype=torch.int32), torch.zeros(1, dtype=torch.int64), 1 << 22
    int8, int4, inputs = WeightFormat("int8"), WeightFormat("int4"), InputFormat("int8")
    results = {}
    for name, scheme, is_dot in (
        ("read GB/s", Scheme(int8), False),
        ("int8 dot GOP/s", Scheme(int8, inputs), True),
        ("int4 dot GOP/s", Scheme(int4, inputs), True),
        ("weight-only dot GOP/s", Scheme(int8), True),
    ):
        layout = layout_for(scheme, isa, torch.bfloat16)
        code = template.render(isa=isa, layout=layout, constants=source.constants(scheme, isa, layout))
        kernel = inductor.build_cpp(code, ["int64_t", "void*"] * 2, isa.flags, isa.system_headers)()
        call = partial(kernel, int(is_dot), memory, steps if is_dot else memory.nbytes, work)
        results[name] = 1e-9 / interleaved_medians({name: call}, 9)[name] * int(work)
    return results
