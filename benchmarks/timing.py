"""The timing method of the CPU benchmarks, and the machine's limits to hold the times against."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import jinja2
import torch

from qcompile._torch import inductor
from qcompile.kernels.cpp.isa import native_isa

_SETTLE_SECONDS = 0.03
"""Thread pools spin for a while after their work, and would slow whoever comes next."""


def interleaved_medians(
    calls: Mapping[str, Callable[[], object]], rounds: int, settle: float = _SETTLE_SECONDS
) -> dict[str, float]:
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
    return {name: statistics.median(seen) for name, seen in times.items()}


def machine() -> dict[str, object]:
    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name", platform.processor()),
        "isa": native_isa().name,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def limits() -> dict[str, float]:
    """Read bandwidth in GB/s, and the GOP/s of each integer dot instruction alone on registers."""
    isa = native_isa()
    loaders = [jinja2.FileSystemLoader(Path(__file__).parent), jinja2.PackageLoader("qcompile.kernels.cpp")]
    source = (
        jinja2.Environment(loader=jinja2.ChoiceLoader(loaders))
        .get_template("limits.cpp.jinja")
        .render(isa=isa)
    )
    kernel = inductor.build_cpp(
        source, ["int64_t", "void*", "int64_t", "void*"], isa.flags, isa.system_headers
    )()
    memory, work, steps = torch.ones(1 << 27, dtype=torch.int32), torch.zeros(1, dtype=torch.int64), 1 << 22
    results = {}
    for index, name in enumerate(["read GB/s", *(f"{dtype} dot GOP/s" for dtype in isa.integer_dots)]):
        size = steps if index else memory.nbytes
        seconds = interleaved_medians({name: lambda i=index, size=size: kernel(i, memory, size, work)}, 9)[
            name
        ]
        results[name] = int(work) / seconds / 1e9
    return results
