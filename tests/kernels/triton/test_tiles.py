import pytest
import torch

from benchmarks import tune
from qcompile.kernels.triton import tiles
from qcompile.kernels.triton.arithmetic import Arithmetic
from qcompile.kernels.triton.tiles import Family, Tile
from tests.kernels import cases
from tests.kernels.triton.support import H100, W4A16, W8A8


def arithmetic(n, k, scheme=W4A16):
    return Arithmetic(cases.plain(scheme, n, k, torch.bfloat16), H100)


@pytest.mark.parametrize("scheme", [W4A16, W8A8], ids=str)
@pytest.mark.parametrize(
    ("n", "k"), [(4096, 4096), (6144, 4096), (4096, 14336), (2048, 5632), (128256, 4096)]
)
def test_small_m_fills_the_gpu(scheme, n, k):
    tile = tiles.families(arithmetic(n, k, scheme))[0].tile
    assert n // tile.block_n * tile.splits >= 0.9 * H100.multiprocessors


def test_only_small_m_splits_and_no_split_is_idle():
    for blocks in range(1, 130):
        families = tiles.families(arithmetic(256, 128 * blocks))
        assert families[-1].most_rows is None
        for most_rows, tile in families:
            assert tile.splits == 1 or most_rows <= tiles.MOST_ROWS_TO_SPLIT
            assert -(-blocks // tile.splits) * (tile.splits - 1) < blocks


def test_a_tuned_table_overrides_the_rules_where_it_has_an_entry(tmp_path, monkeypatch):
    layer, other = arithmetic(4096, 4096), arithmetic(4096, 2048)
    by_rule = tiles.families(layer), tiles.families(other)
    winner = Family(16, Tile(16, 64, 4, 3, splits=2))
    path = tmp_path / "table.json"
    tune.record(path, layer.spec, tune.tune(layer.spec, H100, lambda family: 1 if family == winner else 2))
    monkeypatch.setattr(tiles, "table_path", lambda gpu: path)
    assert tiles.families(layer) == [winner, *by_rule[0][1:]]
    assert tiles.families(other) == by_rule[1]
