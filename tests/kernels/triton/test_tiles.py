import random

import pytest
import torch

from benchmarks import sass, tune
from qcompile.kernels.triton import tiles
from qcompile.kernels.triton.arithmetic import Arithmetic
from qcompile.kernels.triton.tiles import Family
from tests.kernels import cases
from tests.kernels.triton.support import H100, SCHEMES, W4A16, W8A8, check


def arithmetic(n, k, scheme=W4A16):
    return Arithmetic(cases.plain(scheme, n, k, torch.bfloat16), H100)


@pytest.mark.parametrize("scheme", [W4A16, W8A8], ids=str)
@pytest.mark.parametrize(
    ("n", "k"), [(4096, 4096), (6144, 4096), (4096, 14336), (2048, 5632), (128256, 4096)]
)
def test_small_m_fills_the_gpu(scheme, n, k):
    tile = tiles.by_rule(arithmetic(n, k, scheme), 16)
    assert n // tile.block_n * tile.splits >= 0.9 * H100.multiprocessors


@pytest.mark.parametrize("scheme", [W4A16, W8A8], ids=str)
def test_two_rows_of_a_narrow_layer_need_no_reduction(scheme):
    spec = cases.plain(scheme, 80, 1024, torch.bfloat16)
    folded, split = (tiles.by_rule(Arithmetic(spec, H100), rows) for rows in (2, 16))
    assert folded.splits == 1 < split.splits
    check(spec, 2)


def test_only_small_m_splits_and_no_split_is_idle():
    for blocks in range(1, 130):
        families = tiles.families(arithmetic(256, 128 * blocks))
        assert families[-1].most_rows is None
        for most_rows, tile in families:
            assert tile.splits == 1 or most_rows <= tiles.MOST_ROWS_TO_SPLIT
            assert -(-blocks // tile.splits) * (tile.splits - 1) < blocks


def test_a_tuned_table_overrides_the_rules_where_it_has_an_entry(tmp_path, monkeypatch):
    path = tmp_path / "table.json"
    monkeypatch.setattr(tiles, "table_path", lambda gpu: tmp_path / "none.json")
    layer, other = arithmetic(4096, 4096), arithmetic(4096, 2048)
    by_rule = tiles.families(layer), tiles.families(other)
    search, chance = tune.Search(layer, 16), random.Random(0)
    winner = search.rule._replace(stages=search.rule.stages + 1, prefetch=8)
    while tile := search.propose([], chance):
        search.times[tile] = 1 + sum(a != b for a, b in zip(tile, winner, strict=True))
    tune.record(path, [search])
    monkeypatch.setattr(tiles, "table_path", lambda gpu: path)
    assert tiles.families(layer) == [by_rule[0][0], Family(16, winner), *by_rule[0][2:]]
    assert tiles.families(other) == by_rule[1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_whatever_the_tuner_proposes_is_right(seed):
    chance = random.Random(seed)
    spec = sass.layer(chance.choice(SCHEMES[:10]), 1024, (144, 144), torch.bfloat16, chance.random() < 0.5)
    search = tune.Search(Arithmetic(spec, H100), chance.choice([16, 64, 256]))
    for step in range(12):
        search.times[search.propose([], chance) or search.rule] = -step
    check(spec, search.most_rows - 3, plan=search.plan(search.ranked[0]))
