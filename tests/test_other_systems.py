"""The options that docs/migrating.md gives to users of each system that qcompile replaces."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import qcompile
from tests.support import WIDTH, compiled, stages

PAGE = (Path(__file__).parent.parent / "docs" / "migrating.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| (.+) \| `(\{.*\})` \| `(.+)` by `(.+)` \|$", PAGE, re.MULTILINE)


def test_the_page_has_every_system():
    assert len(ROWS) == 8


@pytest.mark.parametrize("emulate", [None, "sm_90"])
@pytest.mark.parametrize(("_", "text", "scheme", "algorithm"), ROWS, ids=[row[0] for row in ROWS])
def test_each_row_runs_as_its_scheme(_, text, scheme, algorithm, emulate):
    if emulate:
        pytest.importorskip("triton")
    model, x = nn.Linear(WIDTH, WIDTH).bfloat16(), torch.randn(200, WIDTH).bfloat16()
    options = {**ast.literal_eval(text), "emulate": emulate}
    if algorithm == "awq" or options.get("mode") == "static":
        options = qcompile.calibrate(model, [x], options)
    actual = compiled(model, **options)(x[:5]).float()
    (layer,) = qcompile.report(model).layers
    assert (layer.scheme, layer.algorithm, bool(layer.kernels)) == (scheme, algorithm, True)

    specified, exact = stages(model, x[:5], options=options)[0]["quantize"].float(), model(x[:5]).float()
    assert (actual - specified).norm() < 2**-8 * exact.norm()
    assert (actual - exact).norm() < (0.1 if "int4" in scheme else 0.05) * exact.norm()
