"""The options that docs/migrating.md gives to users of each system that qcompile replaces."""

import ast
import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import qcompile
from tests.support import WIDTH, compiled, stages, tiny_llama

DOCS = Path(__file__).parent.parent / "docs"
PAGE = (DOCS / "migrating.md").read_text(encoding="utf-8")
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


EXAMPLES = {
    "gemlite": ("int4/g128", "float32"),
    "openvino": ("int8/asym x int8/g32", "int8"),
    "tinygemm": ("int4/g128", "float32"),
    "trtllm_awq": ("int4/g128/sym", "float32"),
    "trtllm_fp8": ("fp8/tensor x fp8/tensor", "fp8"),
}


@pytest.mark.parametrize(
    "name", [n if n == "trtllm_fp8" else pytest.param(n, marks=pytest.mark.slow) for n in EXAMPLES]
)
def test_each_example_generates_on_its_scheme_and_cache(name, tmp_path, monkeypatch, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.save_pretrained(tmp_path)
    tiny_llama(layers=1, vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["", str(tmp_path), str(tmp_path / "saved")])
    report = qcompile.report(runpy.run_path(f"{DOCS}/examples/from_{name}.py")["model"])
    scheme, cache = EXAMPLES[name]
    assert {layer.scheme for layer in report.layers if "proj" in layer.name and layer.kernels} == {scheme}
    assert {kind.split()[0] for kind in report.attention.values()} == {cache}
    assert capsys.readouterr().out.startswith("The sky is blue because")
