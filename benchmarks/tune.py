"""Searches for fast tiles on the current GPU, and records in its table those that beat the rules.

    python -m benchmarks.tune [--models llama-8b] [--schemes W4A16 FP8] [--seconds 600]

Other processes compile while this one times. Each run goes on from the tiles that the table has.
"""

import argparse
import itertools
import json
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
import triton
from torch import Tensor

from benchmarks import gemm_cuda, sass
from qcompile.gemm import GemmSpec
from qcompile.kernels.triton import launch, offline, tiles
from qcompile.kernels.triton.arithmetic import Arithmetic
from qcompile.kernels.triton.devices import Gpu, gpu_at
from qcompile.kernels.triton.tiles import Family, Tile

LEAST_GAIN = 0.02
"""A smaller one may be noise, and is not worth an entry."""

_SHARE_OF_BORROWED_TILES = 0.35
_SECONDS_BETWEEN_RECORDS = 20


def neighbours(tile: Tile) -> Iterator[Tile]:
    """Tiles that differ in one field, or in a few that only pay together."""
    values = {
        "warps": (4, 8),
        "stages": (tile.stages - 1, tile.stages + 1, tile.stages + 2),
        "splits": (tile.splits // 2, tile.splits - 1, tile.splits + 1, 2 * tile.splits),
        "unroll": (1, 2, 4),
        "halves": (1, 2),
        "weights_left": (True, False),
        "tma": (0, 1, 2),
        "prefetch": (0, 2, 8),
    }
    for name, choices in values.items():
        yield from (tile._replace(**{name: value}) for value in choices)
    for factor in (2, 0.5):
        m, n, warps, splits = (int(factor * size) for size in (*tile[:3], tile.splits))
        yield tile._replace(block_m=m)
        yield tile._replace(block_n=n)
        yield tile._replace(block_m=m, warps=warps)
        yield tile._replace(block_n=n, warps=warps)
        yield tile._replace(block_m=m, splits=splits)
        yield tile._replace(block_n=n, splits=splits)
        yield tile._replace(block_n=n, warps=warps, splits=splits)
        yield tile._replace(block_n=n, warps=8, halves=2)
        yield tile._replace(block_m=m, block_n=int(tile.block_n / factor))
        yield tile._replace(block_n=n, folds=int(tile.folds / factor), splits=1, tma=0)
        yield tile._replace(block_m=m, folds=int(tile.folds / factor), splits=1, tma=0)


def is_worth_compiling(arithmetic: Arithmetic, most_rows: int | None, tile: Tile) -> bool:
    """Whether the templates take the tile, and it has a chance to fit."""
    if min(tile.splits, tile.folds) < 1 or tile.warps not in (4, 8) or tile.block_n < 64 * (tile.halves - 1):
        return False
    dot_n = tile.block_n * tile.folds // tile.halves
    dot_m = tile.block_m * tile.folds * arithmetic.terms
    return (
        min(most_rows or 16, 16) <= tile.block_m <= max(most_rows or 256, 16)
        and tile.block_m * tile.folds >= 16
        and 16 <= tile.block_n <= 256
        and dot_m <= 256
        and (dot_n if tile.weights_left else dot_m) >= (16 * tile.warps if arithmetic.layout.in_words else 64)
        and (tile.weights_left or not arithmetic.layout.in_words)
        and (tile.folds == 1 or (tile.weights_left and tile.halves == 1 and not tile.tma))
        and (arithmetic.gpu.overlaps_launches or not (tile.tma or tile.prefetch))
        and arithmetic.layout.blocks % tile.blocks_per_turn == 0
        and (tile.splits == 1 or (most_rows is not None and most_rows <= tiles.MOST_ROWS_TO_SPLIT))
        and tile == tiles.split(arithmetic, tile, tile.splits)
        and 2 <= tile.stages <= min(8, tiles.most_stages(arithmetic, tile))
        and tiles.registers(arithmetic, tile) <= 232
    )


@dataclass
class Search:
    """For one family of one spec. A tile's time is infinite until it has run and given the right result."""

    arithmetic: Arithmetic
    most_rows: int | None
    times: dict[Tile, float] = field(default_factory=dict)

    @property
    def rule(self) -> Tile:
        return tiles.by_rule(self.arithmetic, self.most_rows)

    @property
    def ranked(self) -> list[Tile]:
        return sorted(self.times, key=self.times.__getitem__)

    def plan(self, tile: Tile) -> launch.Plan:
        return launch.plan_for(self.arithmetic.spec, self.arithmetic.gpu, Family(self.most_rows, tile))

    def propose(self, others: Sequence["Search"], chance: random.Random) -> Tile | None:
        """The tiles in use first, then the winners of like searches, or neighbours of the best so far."""
        pools = [[self.rule], [tiles.tile_for(self.arithmetic, self.most_rows)]]
        if chance.random() < _SHARE_OF_BORROWED_TILES:
            pools.append([other.ranked[0] for other in others if other.times and self._resembles(other)])
        for pool in itertools.chain(pools, map(neighbours, self.ranked[:3])):
            fitted = (self._with_room(tile) for tile in pool if tile.folds)
            untried = [tile for tile in fitted if tile not in self.times and self._may_try(tile)]
            if untried:
                self.times[tile := chance.choice(untried)] = float("inf")
                return tile
        return None

    def _with_room(self, tile: Tile) -> Tile:
        return tile._replace(stages=min(tile.stages, tiles.most_stages(self.arithmetic, tile)))

    def _may_try(self, tile: Tile) -> bool:
        return tile == self.rule or is_worth_compiling(self.arithmetic, self.most_rows, tile)

    def _resembles(self, other: "Search") -> bool:
        steps = abs(tiles.ROW_LIMITS.index(self.most_rows) - tiles.ROW_LIMITS.index(other.most_rows))
        ours, theirs = self.arithmetic, other.arithmetic
        if ours.spec == theirs.spec:
            return steps == 1
        same_layer = (ours.spec.k, ours.spec.widths) == (theirs.spec.k, theirs.spec.widths)
        same_kind = ours.layout.in_words == theirs.layout.in_words
        return steps == 0 and (ours.spec.scheme == theirs.spec.scheme or (same_layer and same_kind))


def record(path: Path, searches: Sequence[Search]) -> None:
    table = json.loads(path.read_text()) if path.exists() else {}
    for search in searches:
        in_use = tiles.tile_for(search.arithmetic, search.most_rows)
        if max(search.times.get(tile, float("inf")) for tile in (search.rule, in_use)) == float("inf"):
            continue
        entries = table.setdefault(tiles.table_key(search.arithmetic.spec), {})
        best, limit = search.ranked[0], str(search.most_rows or "any")
        entries.pop(limit, None)
        # A spec that feeds would otherwise take the entry of one that does not.
        if search.times[best] < search.times[search.rule] * (1 - LEAST_GAIN) or search.arithmetic.fed:
            entries[limit] = {k: v for k, v in best._asdict().items() if v != Tile._field_defaults.get(k)}
    write_table(path, table)


def write_table(path: Path, table: dict[str, dict[str, dict[str, int]]]) -> None:
    """With one line for each tile."""

    def lines(entries: dict[str, dict[str, int]]) -> str:
        limits = (str(limit or "any") for limit in tiles.ROW_LIMITS)
        return ",\n".join(
            f'  "{limit}": {json.dumps(entries[limit])}' for limit in limits if limit in entries
        )

    blocks = [f" {json.dumps(key)}: {{\n{lines(table[key])}\n }}" for key in sorted(table) if table[key]]
    path.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def compiles(kernels: list, gpu: Gpu) -> bool:
    """Leaves the kernels in Triton's cache."""
    try:
        return all(offline.compile_for(kernel, gpu) for kernel in kernels)
    except triton.OutOfResources:
        return False


class Timer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._launcher = launch.launcher_for(gpu_at(device), device)
        self._copies: dict[GemmSpec, list[list[Tensor]]] = {}
        self._cases: dict[tuple[GemmSpec, int], tuple[Tensor, Tensor]] = {}

    def time(self, search: Search, tile: Tile) -> float:
        """Infinite for a tile that spills, or whose results are not those of the rule's."""
        plan, spec = search.plan(tile), search.arithmetic.spec
        if spec not in self._copies:
            weight = gemm_cuda.draw(sum(spec.widths), spec.k, self._device) / spec.k**0.5
            packed = gemm_cuda.pack(spec, gemm_cuda.quantized(spec, weight))
            count = gemm_cuda.copies_past_l2(weight, spec.scheme.weights.bits)
            self._copies[spec] = [[tensor.clone() for tensor in packed] for _ in range(count)]
        case = spec, search.most_rows or tiles.TYPICAL_LARGE_M
        if case not in self._cases:
            x = gemm_cuda.draw(case[1], spec.k, self._device)
            self._cases[case] = x, self._result(search.plan(search.rule), x)
        x, expected = self._cases[case]
        error = (self._result(plan, x).float() - expected.float()).abs()
        if any(
            offline.compile_for(kernel, plan.arithmetic.gpu, self._device).n_spills for kernel in plan.kernels
        ):
            return float("inf")
        # Another order of summation moves a result by a rounding, and a code by one.
        if not (error <= (2 if spec.feeds else 0.01) + 2**-6 * expected.abs()).all():
            print(f"{tiles.table_key(spec)}: {plan.family} gives other results, and is left out", flush=True)
            return float("inf")
        calls = [partial(launch.run, plan, x, packed, [], self._launcher) for packed in self._copies[spec]]
        return gemm_cuda.microseconds(calls, milliseconds=4)

    def _result(self, plan: launch.Plan, x: Tensor) -> Tensor:
        outputs = launch.run(plan, x, self._copies[plan.arithmetic.spec][0], [], self._launcher)
        if fed := plan.arithmetic.fed:
            return outputs[0].flatten()[: len(x) * fed.prepared.values]
        return torch.cat(outputs, 1)


def run(searches: Sequence[Search], timer: Timer, seconds: float, path: Path) -> None:
    deadline, next_record = time.monotonic() + seconds, 0.0
    chance, turns = random.Random(), itertools.cycle(searches)
    compiling: dict[Future[bool], tuple[Search, Tile]] = {}
    with gemm_cuda.workers() as pool:
        while time.monotonic() < deadline:
            for search in itertools.islice(turns, len(searches)):
                if tile := search.propose(searches, chance):
                    compiling[pool.submit(compiles, search.plan(tile).kernels, search.arithmetic.gpu)] = (
                        search,
                        tile,
                    )
                if len(compiling) >= 2 * gemm_cuda.WORKERS:
                    break
            if not compiling:
                break
            for future in wait(compiling, return_when=FIRST_COMPLETED).done:
                search, tile = compiling.pop(future)
                if error := future.exception():
                    print(
                        f"{tiles.table_key(search.arithmetic.spec)}: {tile} does not compile: {error!r:.200}"
                    )
                elif future.result():
                    search.times[tile] = timer.time(search, tile)
            if time.monotonic() > next_record:
                record(path, searches)
                next_record = time.monotonic() + _SECONDS_BETWEEN_RECORDS
        pool.shutdown(cancel_futures=True)
    record(path, searches)


def specs(layers: Sequence[gemm_cuda.Layer], schemes: Sequence) -> Iterator[GemmSpec]:
    for layer, scheme in itertools.product(layers, schemes):
        if (
            scheme.weights.column_scaled
        ):  # Its main loop and its entry in the table are those of the plain one.
            continue
        yield layer.spec(scheme)
        if layer.gated and scheme.inputs and scheme.inputs.dtype == "int8" and scheme.inputs.group_length:
            yield replace(layer.spec(scheme), feeds=scheme)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    gemm_cuda.add_selection(parser)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument(
        "--log", type=Path, help="a JSON file for every tile's time, from which to draw rules"
    )
    options = parser.parse_args()
    device = gemm_cuda.current_device()
    gpu = gpu_at(device)
    layers = [layer for model in options.models for layer in gemm_cuda.MODELS[model]]
    schemes = [sass.SCHEMES[name] for name in options.schemes if sass.runs_on(sass.SCHEMES[name], gpu)]
    searches = [
        Search(Arithmetic(spec, gpu), limit) for spec in specs(layers, schemes) for limit in tiles.ROW_LIMITS
    ]
    try:
        run(searches, Timer(device), options.seconds, tiles.table_path(gpu))
    finally:
        if options.log:
            log = [(tiles.table_key(s.arithmetic.spec), s.most_rows, list(s.times.items())) for s in searches]
            options.log.write_text(json.dumps(log))
    print(f"Tried {sum(len(search.times) for search in searches)} tiles, and wrote {tiles.table_path(gpu)}")


if __name__ == "__main__":
    main()
