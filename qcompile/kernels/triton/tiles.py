"""Which tile serves which M: from a table of measurements where there is one, and otherwise by rule."""

import json
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from qcompile.gemm import FLOAT_DTYPES, GemmSpec
from qcompile.kernels.triton.arithmetic import Arithmetic
from qcompile.kernels.triton.devices import Gpu
from qcompile.kernels.triton.layout import BLOCK_K, LARGEST_BLOCK_M, LARGEST_BLOCK_N, ceil_div

ROW_LIMITS = (16, 64, 256, None)
"""The largest M of each family. The last has no limit."""

MOST_ROWS_TO_SPLIT = 64
"""Bounds the scratch for partial sums."""

_TYPICAL_LARGE_M = 512
_REGISTERS_FOR_TILES = 176
"""Of a thread's 255. Addresses and temporaries take the rest: at 192, loops for fp32 inputs spill."""

_FEWEST_BLOCKS_PER_SPLIT = 4
_MOST_SPLITS = 8


class Tile(NamedTuple):
    """`block_n` counts weight rows, half from each weight of a gated pair. `splits` programs share K."""

    block_m: int
    block_n: int
    warps: int
    stages: int
    splits: int = 1


class Family(NamedTuple):
    """Serves every M above the previous family's limit, up to its own."""

    most_rows: int | None
    tile: Tile


def families(arithmetic: Arithmetic) -> list[Family]:
    """In order of M. Neighbours with one tile are merged, to save a compilation and an empty launch."""
    measured = _table(table_path(arithmetic.gpu)).get(table_key(arithmetic.spec), {})
    tiles = [
        Tile(**measured[str(limit)]) if str(limit) in measured else by_rule(arithmetic, limit)
        for limit in ROW_LIMITS
    ]
    neighbours = zip(ROW_LIMITS, tiles, [*tiles[1:], None], strict=True)
    return [Family(limit, tile) for limit, tile, following in neighbours if tile != following]


def by_rule(arithmetic: Arithmetic, most_rows: int | None) -> Tile:
    """The largest tile that leaves work for every multiprocessor, or else the one that leaves most."""
    rows = most_rows or _TYPICAL_LARGE_M

    def programs(tile: Tile) -> int:
        return sum(column_tiles(arithmetic, tile)) * ceil_div(rows, tile.block_m) * tile.splits

    # Tiles of more rows are on the edge of spilling registers, so only a measurement chooses them.
    tiles = candidates(arithmetic, min(rows, 128))
    # Narrower tiles only share the work out. With fewer rows, each weight would be unpacked more often.
    tiles = [tile for tile in tiles if tile.block_m >= min(tiles[0].block_m, 64)]
    if rows <= MOST_ROWS_TO_SPLIT:
        # Streaming weights takes two blocks on a multiprocessor, so that one loads while the other unpacks.
        # Partial sums are written and read again, so they are kept to half the size of the weights.
        affordable = arithmetic.spec.k * arithmetic.spec.scheme.weights.bits // (64 * rows)
        tiles = [
            split(arithmetic, t, min(2 * arithmetic.gpu.multiprocessors // programs(t), affordable))
            for t in tiles
        ]
    busy = (tile for tile in tiles if programs(tile) >= 0.9 * arithmetic.gpu.multiprocessors)
    return next(busy, None) or max(tiles, key=programs)


def candidates(arithmetic: Arithmetic, most_rows: int | None) -> list[Tile]:
    """The tiles that fit, largest first. wgmma wants 64 weight rows for every four warps."""
    tiles = [
        Tile(block_m, block_n, warps, stages)
        for block_m in (LARGEST_BLOCK_M, 128, 64, 32, 16)
        if block_m <= (most_rows or block_m)
        for block_n, warps in ((LARGEST_BLOCK_N, 4 if block_m == 16 else 8), (64, 4))
        for stages in (4, 3)
    ]
    return [tile for tile in tiles if _fits(arithmetic, tile)] or [Tile(16, 64, 8, 2)]


def split(arithmetic: Arithmetic, tile: Tile, most_splits: int) -> Tile:
    """Shares K among at most `most_splits` programs, none of them idle."""
    blocks = arithmetic.layout.blocks
    splits = max(1, min(most_splits, _MOST_SPLITS, blocks // _FEWEST_BLOCKS_PER_SPLIT))
    return tile._replace(splits=ceil_div(blocks, ceil_div(blocks, splits)))


def _fits(arithmetic: Arithmetic, tile: Tile) -> bool:
    """Estimates registers and shared memory. `benchmarks/sass.py` shows what the compiler really takes."""
    input_rows = arithmetic.terms * tile.block_m
    operand_bytes = arithmetic.operand_dtype.itemsize
    dots = BLOCK_K // arithmetic.depth
    threads = 32 * tile.warps

    promotes = arithmetic.sums_each_dot or arithmetic.operand_dtype == torch.float8_e4m3fn
    registers = tile.block_n * input_rows * (2 if promotes else 1) // threads
    if arithmetic.layout.in_words:
        # For `mma`, Triton also spreads warps along M, and those unpack the same weights.
        copies = 1 if arithmetic.gpu.has_wgmma or input_rows == 16 else 2
        registers += copies * tile.block_n * BLOCK_K * operand_bytes // 4 // threads
    registers += (arithmetic.scales_sums_by_input + arithmetic.corrects_zero_point) * dots * input_rows // 4

    weight_bytes = tile.block_n * BLOCK_K * arithmetic.spec.scheme.weights.bits // 8
    scale_bytes = 4 * (tile.block_n + 2 * tile.block_m) * BLOCK_K // arithmetic.layout.uniform_depth
    stage_bytes = weight_bytes + input_rows * BLOCK_K * operand_bytes + scale_bytes
    return registers <= _REGISTERS_FOR_TILES and tile.stages * stage_bytes <= arithmetic.gpu.shared_memory


def column_tiles(arithmetic: Arithmetic, tile: Tile) -> list[int]:
    """How many programs lie side by side across each output."""
    spec = arithmetic.spec
    return [ceil_div(spec.width(output) * len(output.weights), tile.block_n) for output in spec.outputs]


def table_path(gpu: Gpu) -> Path:
    return Path(__file__).with_name(f"tiles-{re.sub(r'[^a-z0-9]+', '-', gpu.model.lower())}.json")


def table_key(spec: GemmSpec) -> str:
    """What a main loop's speed depends on. Epilogues are left out, so that they share entries."""
    widths = " + ".join(f"{len(output.weights)}x{spec.width(output)}" for output in spec.outputs)
    return f"{spec.scheme}; {FLOAT_DTYPES[spec.input_dtype]}; K={spec.k}; N={widths}"


@cache
def _table(path: Path) -> dict[str, dict[str, dict[str, int]]]:
    return json.loads(path.read_text()) if path.exists() else {}
