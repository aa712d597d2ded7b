"""Which tile serves which M: from a table of measurements where there is one, and otherwise by rule."""

import json
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from qcompile.gemm import GemmSpec
from qcompile.kernels.triton.arithmetic import Arithmetic
from qcompile.kernels.triton.devices import Gpu
from qcompile.kernels.triton.layout import BLOCK_K, ceil_div

ROW_LIMITS = (2, 16, 32, 64, 128, 256, 512, 1024, None)
"""The largest M of each family. The last has no limit."""

TYPICAL_LARGE_M = 2048

MOST_ROWS_TO_SPLIT = 256
"""Bounds the scratch for partial sums."""

_REGISTERS_FOR_TILES = 176
"""Of a thread's 255. Addresses and temporaries take the rest: at 192, loops for fp32 inputs spill."""

_FEWEST_BLOCKS_PER_SPLIT = 4
_MOST_SPLITS = 8


class Tile(NamedTuple):
    block_m: int
    block_n: int
    """Weight rows, half from each weight of a gated pair."""
    warps: int
    stages: int
    splits: int = 1
    """The programs that share K."""
    unroll: int = 1
    folds: int = 1
    """The blocks of K that one dot takes from each weight row, so that a narrow tile fills it."""
    halves: int = 1
    """With 2, each half of the weight rows has its own dots, which need half the temporary sums."""
    weights_left: bool = True
    tma: int = 0
    """The operands that TMA loads: 1 is the inputs, and 2 the weights as well."""
    prefetch: int = 0
    """The slabs of weights to fetch while the kernel before this one ends."""

    @property
    def blocks_per_turn(self) -> int:
        return self.unroll * self.folds


class Family(NamedTuple):
    """Serves every M above the previous family's limit, up to its own."""

    most_rows: int | None
    tile: Tile


# Largest first. wgmma wants 64 rows on the left for every four warps.
_HOPPER_UNPACKING = [
    Tile(256, 128, 8, 3, tma=1),
    Tile(128, 128, 8, 4, tma=1),
    Tile(128, 64, 4, 4, tma=1),
    Tile(64, 128, 4, 4, tma=1, prefetch=2),
    Tile(64, 64, 4, 5, tma=1, prefetch=2),
    Tile(32, 128, 4, 4, prefetch=2),
    Tile(32, 64, 4, 5, prefetch=2),
    Tile(16, 128, 4, 4, prefetch=2),
    Tile(16, 64, 4, 6, prefetch=2),
]
_HOPPER_BYTES = [
    Tile(128, 256, 8, 4, weights_left=False, tma=2),
    Tile(128, 128, 8, 3, halves=2, weights_left=False, tma=2),
    Tile(64, 128, 4, 4, weights_left=False, tma=2),
    Tile(64, 64, 4, 5, weights_left=False, prefetch=2),
    Tile(32, 128, 4, 4, prefetch=2),
    Tile(32, 64, 4, 6, prefetch=2),
    Tile(16, 128, 4, 4, prefetch=2),
    Tile(16, 64, 4, 6, prefetch=2),
]
_HOPPER_FOLDED = Tile(4, 16, 4, 4, folds=4, prefetch=8)
_OTHER_GPUS = [
    Tile(block_m, block_n, warps, 4)
    for block_m in (128, 64, 32, 16)
    for block_n, warps in ((128, 4 if block_m == 16 else 8), (64, 4))
]


def families(arithmetic: Arithmetic) -> list[Family]:
    """In order of M. Neighbours with one tile are merged, to save a compilation."""
    tiles = [tile_for(arithmetic, limit) for limit in ROW_LIMITS]
    neighbours = zip(ROW_LIMITS, tiles, [*tiles[1:], None], strict=True)
    return [Family(limit, tile) for limit, tile, following in neighbours if tile != following]


def family_for(arithmetic: Arithmetic, m: int) -> Family:
    return next(family for family in families(arithmetic) if m <= (family.most_rows or m))


def tile_for(arithmetic: Arithmetic, most_rows: int | None) -> Tile:
    table, spec = read_table(table_path(arithmetic.gpu)), arithmetic.spec
    for key in table_key(spec), table_key(replace(spec, feeds=None)):
        if fields := table.get(key, {}).get(str(most_rows or "any")):
            return Tile(**fields)
    return by_rule(arithmetic, most_rows)


def by_rule(arithmetic: Arithmetic, most_rows: int | None) -> Tile:
    """The largest tile that leaves work for every multiprocessor, or else the one that leaves most."""
    rows, multiprocessors = most_rows or TYPICAL_LARGE_M, arithmetic.gpu.multiprocessors
    if rows < 16:
        # Folding K fills the GPU as splitting it does, and leaves no partial sums for a second kernel to add.
        tile = by_rule(arithmetic, 16)
        can_fold = arithmetic.gpu.has_wgmma and arithmetic.layout.blocks % _HOPPER_FOLDED.folds == 0
        return _HOPPER_FOLDED if can_fold and tile.splits > 1 else tile

    def programs(tile: Tile) -> int:
        return sum(column_tiles(arithmetic, tile)) * ceil_div(rows, tile.block_m) * tile.splits

    def is_busy(tile: Tile) -> bool:
        return programs(tile) >= 0.9 * multiprocessors

    def shared_out(tile: Tile) -> Tile:
        # Streaming weights takes two blocks on a multiprocessor, so that one loads while the other unpacks.
        # Partial sums are written and read again, so they are kept to half the size of the weights.
        affordable = arithmetic.spec.k * arithmetic.spec.scheme.weights.bits // (64 * rows)
        enough = 4 if is_busy(tile._replace(splits=4)) else _MOST_SPLITS
        return split(arithmetic, tile, min(2 * multiprocessors // programs(tile), affordable, enough))

    tiles = candidates(arithmetic, rows)
    # Narrower tiles only share the work out. With fewer rows, each weight would be unpacked more often.
    tiles = [tile for tile in tiles if tile.block_m >= min(tiles[0].block_m, 64)]
    if rows <= 64:
        tiles = list(map(shared_out, tiles))
        # A wide tile takes fewer instructions a weight, which counts where unpacking is most of a long loop.
        is_bound_by_unpacking = rows <= 16 and arithmetic.layout.in_words and arithmetic.layout.blocks >= 64
        if tiles[0].splits > 1 and programs(tiles[0]) < 1.5 * multiprocessors and not is_bound_by_unpacking:
            return max(tiles, key=programs)
    return next(filter(is_busy, tiles), None) or max(tiles, key=programs)


def candidates(arithmetic: Arithmetic, rows: int) -> list[Tile]:
    """The tiles that fit, largest first, each with as many of its stages as there is room for."""
    tiles = _OTHER_GPUS
    if arithmetic.gpu.has_wgmma:
        tiles = _HOPPER_UNPACKING if arithmetic.layout.in_words else _HOPPER_BYTES
    found = []
    for tile in tiles:
        tile = tile._replace(stages=min(tile.stages, most_stages(arithmetic, tile)))
        if tile.block_m <= rows and tile.stages >= 3 and registers(arithmetic, tile) <= _REGISTERS_FOR_TILES:
            found.append(tile)
    return found or [Tile(16, 64, 8, 2)]


def plain(arithmetic: Arithmetic, most_rows: int | None) -> Tile:
    """For kernels without inline PTX. With the weights on the right, wgmma reads no register of theirs."""
    return Tile(min(64 // arithmetic.terms, most_rows or 64), 64, 4, 2, weights_left=False)


def split(arithmetic: Arithmetic, tile: Tile, most_splits: int) -> Tile:
    """Shares K among at most `most_splits` programs, none of them idle."""
    splits = max(1, min(most_splits, _MOST_SPLITS, arithmetic.layout.blocks // _FEWEST_BLOCKS_PER_SPLIT))
    turns = ceil_div(arithmetic.layout.blocks, tile.blocks_per_turn)
    return tile._replace(splits=ceil_div(turns, ceil_div(turns, splits)))


def registers(arithmetic: Arithmetic, tile: Tile) -> int:
    """An estimate for one thread. `benchmarks/sass.py` shows what the compiler really takes."""
    input_rows = arithmetic.terms * tile.block_m * tile.folds
    weight_rows, threads = tile.block_n * tile.folds, 32 * tile.warps
    sums = weight_rows * input_rows // threads
    # The next dot of a turn starts before the last one's sums have all been added.
    temporary = sums // tile.halves * (2 if arithmetic.depth == BLOCK_K else 3) // 2
    count = sums + (temporary if arithmetic.sums_each_dot else 0)
    if arithmetic.layout.in_words:
        # For `mma`, Triton also spreads warps along M, and those unpack the same weights.
        copies = 1 if arithmetic.gpu.has_wgmma or input_rows == 16 else 2
        count += copies * weight_rows * BLOCK_K * arithmetic.operand_dtype.itemsize // 4 // threads
    by_input = (arithmetic.scales_sums_by_input + arithmetic.reads_input_sums) * BLOCK_K // arithmetic.depth
    return count + by_input * (input_rows // 4 if tile.weights_left else 2)


def most_stages(arithmetic: Arithmetic, tile: Tile) -> int:
    weight_bytes = tile.block_n * BLOCK_K * arithmetic.spec.scheme.weights.bits // 8
    input_bytes = arithmetic.terms * tile.block_m * BLOCK_K * arithmetic.operand_dtype.itemsize
    scales = tile.block_n + (2 * tile.block_m if arithmetic.spec.scheme.inputs else 0)
    scale_bytes = 4 * scales * BLOCK_K // arithmetic.layout.uniform_depth
    return arithmetic.gpu.shared_memory // (tile.blocks_per_turn * (weight_bytes + input_bytes + scale_bytes))


def column_tiles(arithmetic: Arithmetic, tile: Tile) -> list[int]:
    """How many programs lie side by side across each output."""
    spec = arithmetic.spec
    return [ceil_div(spec.width(output) * len(output.weights), tile.block_n) for output in spec.outputs]


def table_path(gpu: Gpu) -> Path:
    return Path(__file__).with_name(f"tiles-{re.sub(r'[^a-z0-9]+', '-', gpu.model.lower())}.json")


def table_key(spec: GemmSpec) -> str:
    """What a main loop's speed depends on. Layers that differ only in their epilogues share entries."""
    widths = " + ".join(f"{len(output.weights)}x{spec.width(output)}" for output in spec.outputs)
    width = "" if spec.scheme.inputs else f" x {8 * spec.input_dtype.itemsize} bits"
    return f"{spec.scheme}{width}; K={spec.k}; N={widths}{f'; for {spec.feeds}' if spec.feeds else ''}"


@cache
def read_table(path: Path) -> dict[str, dict[str, dict[str, Any]]]:
    """A tile's fields, by `table_key` and then by the family's limit."""
    return json.loads(path.read_text()) if path.exists() else {}
