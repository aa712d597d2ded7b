"""Ways to choose each group's grid. All take rows as [rows, G, group length], and the columns' importance."""

from collections.abc import Iterator

import torch
from torch import Tensor

from qcompile import numerics
from qcompile.numerics import SMALLEST_SCALE, Grid
from qcompile.schemes import WeightFormat

_TOP = 15
"""The largest int4 code."""

_SHORT_GROUP = 128
_SHRINKAGES = (1.0, 0.96, 0.92, 0.88), (1.0, 0.93, 0.86, 0.79, 0.72, 0.65, 0.58)
"""Of the covering scale, for short groups and for long ones, whose extremes are rarer."""

_HQQ_ROUNDS, _HQQ_NORM, _HQQ_PENALTY, _HQQ_GROWTH, _HQQ_SMALLEST_SCALE = 20, 0.7, 10.0, 1.01, 1 / 2e4


def covering(groups: Tensor, format: WeightFormat, importance: Tensor | None) -> Grid:
    return numerics.covering_grid(groups, format)


def clipped(groups: Tensor, format: WeightFormat, importance: Tensor | None) -> Grid:
    """Tries finer grids that give up the extremes, and keeps the one with the least squared error."""
    cover = numerics.covering_grid(groups, format)
    # A long group's extremes are true outliers, and only the inputs can tell which of those may go.
    if format.bits != 4 or (importance is None and groups.shape[-1] > _SHORT_GROUP):
        return cover
    middle = (groups.amin(-1).clamp_max(0) + groups.amax(-1).clamp_min(0)) / 2
    weights = None if importance is None else numerics.grouped(importance, groups.shape[-1])

    def centred(scale: Tensor) -> Tensor:
        if format.symmetric:
            return cover.zero_point
        return (_TOP / 2 - middle / scale.clamp_min(SMALLEST_SCALE)).round_().clamp_(0, _TOP)

    def cost(grid: Grid) -> Tensor:
        # In steps of the grid, where the squares of tiny weights cannot underflow.
        steps = (groups / grid.scale.clamp_min(SMALLEST_SCALE)[..., None]).add_(grid.zero_point[..., None])
        errors = steps.round().clamp_(0, _TOP).sub_(steps).square_()
        errors = errors if weights is None else errors.mul_(weights)
        return errors.sum(-1) * (grid.scale / cover.scale).square()

    grids = [
        Grid(scale, centred(scale), None, multiple) for scale, multiple in _finer(cover, groups.shape[-1])
    ]
    best = torch.stack([cost(grid) for grid in grids], -1).argmin(-1, keepdim=True)
    fields = [
        None if f[0] is None else torch.stack(f, -1).gather(-1, best)[..., 0]
        for f in zip(*grids, strict=True)
    ]
    return Grid(*fields)  # type: ignore[arg-type]


def _finer(cover: Grid, length: int) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Scales that the format can hold, with their multiples if it is nested."""
    if cover.multiple is None:
        for shrinkage in _SHRINKAGES[length > _SHORT_GROUP]:
            yield numerics.rounded_up(cover.scale * shrinkage), None
    else:
        for fewer in range(3):
            multiple = (cover.multiple - fewer).clamp_min(1)
            yield cover.scale / cover.multiple * multiple, multiple


def half_quadratic(groups: Tensor, format: WeightFormat, importance: Tensor | None) -> Grid:
    """HQQ (Badri and Shaji, 2023): keeps the covering scale, and moves a real zero to make errors sparse."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scale = numerics.rounded_up(((high - low) / _TOP).clamp_min(_HQQ_SMALLEST_SCALE))
    steps = groups / scale
    zero = best = (-low / scale).round()
    least, penalty = torch.inf, _HQQ_PENALTY
    for _ in range(_HQQ_ROUNDS):
        misses = (steps + zero).round_().clamp_(0, _TOP).sub_(steps)
        errors = (zero - misses).mul_(scale)
        sizes = errors.abs()
        if not (mean := float(sizes.mean())) < least:
            break
        least, best = mean, zero
        # Shrinking leaves nothing of errors below this, as nearly all are. The power is what takes time.
        if sizes.max() > penalty ** (1 / (_HQQ_NORM - 2)):
            misses += (sizes - sizes ** (_HQQ_NORM - 1) / penalty).clamp_min_(0).copysign_(errors) / scale
        zero, penalty = misses.mean(-1, keepdim=True), penalty * _HQQ_GROWTH
    offset = ((format.middle_code - best) * scale).bfloat16().float()
    return Grid(scale[..., 0], torch.full_like(scale[..., 0], format.middle_code), offset[..., 0])
