"""Times tiles on the current GPU, and records in its table those that beat the rules.

python -m benchmarks.tune [--models llama-8b] [--schemes W4A16 FP8]
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import triton
from torch import Tensor

from benchmarks import gemm_cuda, sass
from qcompile.gemm import GemmSpec
from qcompile.kernels.triton import launch, tiles
from qcompile.kernels.triton.arithmetic import Arithmetic
from qcompile.kernels.triton.devices import Gpu, gpu_at
from qcompile.kernels.triton.tiles import Family, Tile

LARGE_ROWS = 2048
"""The M at which the family with no limit is timed."""

LEAST_GAIN = 0.03
"""A smaller one may be noise, and is not worth an entry."""


def choices(arithmetic: Arithmetic, most_rows: int | None) -> list[Tile]:
    """The rule's tile first."""
    rule = tiles.by_rule(arithmetic, most_rows)
    may_split = most_rows is not None and most_rows <= tiles.MOST_ROWS_TO_SPLIT
    others = [
        tiles.split(arithmetic, tile, splits)
        for tile in tiles.candidates(arithmetic, most_rows)
        if tile.block_m >= rule.block_m // 2
        for splits in ((1, 2, 4, 8) if may_split else (1,))
    ]
    return list(dict.fromkeys([rule, *others]))


def tune(spec: GemmSpec, gpu: Gpu, time: Callable[[Family], float]) -> dict[str, dict[str, int]]:
    """The spec's entry in the table."""
    entry = {}
    for limit in tiles.ROW_LIMITS:
        times = {tile: time(Family(limit, tile)) for tile in choices(Arithmetic(spec, gpu), limit)}
        rule, best = next(iter(times)), min(times, key=times.__getitem__)
        print(
            f"  M <= {limit or 'any'}: {times[rule]:.1f} us by rule, {times[best]:.1f} us with {best}",
            flush=True,
        )
        if times[best] < times[rule] * (1 - LEAST_GAIN):
            entry[str(limit)] = best._asdict()
    return entry


def record(path: Path, spec: GemmSpec, entry: dict[str, dict[str, int]]) -> None:
    table = json.loads(path.read_text()) if path.exists() else {}
    table[tiles.table_key(spec)] = entry
    path.write_text(
        json.dumps({key: value for key, value in sorted(table.items()) if value}, indent=1) + "\n"
    )


def time_on_gpu(spec: GemmSpec, gpu: Gpu, copies: list[list[Tensor]], family: Family) -> float:
    """Infinite for a tile that does not fit, spills, or disagrees with the tile in use."""
    plan = launch.plan_with(spec, gpu, [family])
    try:
        if any(sass.disassemble(kernel, gpu).spilled_bytes for kernel in plan.kernels()):
            return float("inf")
    except triton.OutOfResources:
        return float("inf")
    x = gemm_cuda.draw(family.most_rows or LARGE_ROWS, spec.k, copies[0][0].device)
    calls = [partial(launch.run, plan, x, packed, [], launch.launch_now) for packed in copies]
    expected = launch.run(launch.plan_for(spec, gpu), x, copies[0], [], launch.launch_now)
    if not gemm_cuda.relative_error(calls[0](), torch.cat(expected, 1)) < torch.finfo(x.dtype).eps:
        print(f"  {family} gives other results, and is left out")
        return float("inf")
    return gemm_cuda.microseconds(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    gemm_cuda.add_selection(parser)
    options = parser.parse_args()
    device = gemm_cuda.current_device()
    gpu = gpu_at(device)
    layers = [layer for model in options.models for layer in gemm_cuda.MODELS[model]]
    schemes = [sass.SCHEMES[name] for name in options.schemes if sass.runs_on(sass.SCHEMES[name], gpu)]
    for spec in (layer.spec(scheme) for layer in layers for scheme in schemes):
        print(tiles.table_key(spec))
        weight = gemm_cuda.draw(sum(spec.widths), spec.k, device) / spec.k**0.5
        count = gemm_cuda.copies_past_l2(weight, spec.scheme.weights.bits)
        copies = [gemm_cuda.pack(spec, weight) for _ in range(count)]
        record(tiles.table_path(gpu), spec, tune(spec, gpu, partial(time_on_gpu, spec, gpu, copies)))
    print(f"Wrote {tiles.table_path(gpu)}")


if __name__ == "__main__":
    main()
