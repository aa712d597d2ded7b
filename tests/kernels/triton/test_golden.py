"""Generated source, word for word. `EXPECTTEST_ACCEPT=1` rewrites the files."""

import os
from pathlib import Path

import pytest
import torch

from qcompile.kernels.triton import launch
from qcompile.kernels.triton.tiles import Family, Tile
from qcompile.schemes import HEAD
from tests.kernels import cases
from tests.kernels.triton.support import FP8, H100, W4A16, W8A8

GOLDEN = Path(__file__).parents[2] / "golden" / "triton"
SMALL, LARGE = (
    Family(16, Tile(16, 128, 4, 4, splits=8, prefetch=2)),
    Family(None, Tile(128, 128, 8, 4, tma=1)),
)

PLANS = {
    "w4a16_split": (cases.plain(W4A16, 4096, 4096, torch.bfloat16), H100, SMALL, True),
    "w4a16_plain": (cases.plain(W4A16, 4096, 4096, torch.float16), H100, LARGE, False),
    "w8a8_fused": (cases.everything_fused(W8A8, 1000, 1000, torch.bfloat16), H100, LARGE, True),
    "fp8": (cases.plain(FP8, 4096, 4096, torch.bfloat16), H100, LARGE, True),
    "head": (cases.plain(HEAD, 50257, 768), H100, Family(16, Tile(16, 64, 4, 4)), True),
}


@pytest.mark.parametrize("name", PLANS)
def test_generated_source(name):
    source = "\n\n".join(
        f"# {kernel.name}\n{kernel.source}" for kernel in launch.plan_for(*PLANS[name]).kernels
    )
    path = GOLDEN / f"{name}.txt"
    if os.environ.get("EXPECTTEST_ACCEPT"):
        path.write_text(source)
    assert source == path.read_text()
