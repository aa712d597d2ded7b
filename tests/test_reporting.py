import json

import pytest
import torch
from torch import nn

import qcompile
from tests.support import WIDTH, Layers, SwiGLU, compiled, tiny_llama


def test_every_matrix_has_an_entry_with_its_bytes_or_its_reason():
    model = Layers(lambda m, x: (m.b(x).relu() * m.a(x), m.c(x), m.matrix.sum()))
    run = compiled(model, weights="int4", exclude=["c"])
    run(torch.randn(3, WIDTH))
    report = qcompile.report(run)
    layers = {layer.name: layer for layer in report.layers}
    assert {name: layer.reason for name, layer in layers.items()} == {
        "matrix": "used, but in no product that qcompile matches",
        "a": None,
        "b": None,
        "c": "excluded by 'c'",
        "wide": "no compiled graph has used it",
    }
    assert layers["a"].scheme == "int4/g32 x int8/g128" and layers["c"].scheme is None
    assert layers["a"].fused == ["relu", "bias", "gate"] and layers["a"].kernels == layers["b"].kernels != []
    assert layers["a"].float_bytes == 4 * WIDTH**2
    assert layers["a"].packed_bytes == 4.375 / 8 * WIDTH**2 + 4 * WIDTH / 2, (
        "with half the pair's column scales"
    )
    assert report.resident_bytes == sum(p.nbytes for p in model.parameters()) + 2 * layers["a"].packed_bytes
    assert json.loads(json.dumps(report.to_dict()))["layers"][1]["name"] == "a"
    assert report == qcompile.report(model) and not report.notes
    assert "2 of 5 matrices quantized" in str(report)


def test_generate_on_the_wrapper_is_reported_as_nothing_compiled():
    run = compiled(tiny_llama(layers=1))
    run.generate(torch.tensor([[5, 6]]), max_new_tokens=1)
    assert "model.compile(backend='qcompile')" in str(qcompile.report(run))


def test_globs_that_match_nothing_are_reported():
    model = SwiGLU()
    compiled(model, exclude=["up", "dwon"], rules={"layers.*": {}})(torch.randn(3, WIDTH))
    assert [note.split()[2] for note in qcompile.report(model).notes] == ["'dwon'", "'layers.*'"]


def test_the_recompile_limit_is_reported():
    model = SwiGLU()
    run = compiled(model)
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=False):
        run(torch.randn(3, WIDTH))
        assert not qcompile.report(model).notes
        x = torch.randn(2, 3, WIDTH)
        assert run(x).equal(model(x))
        (note,) = qcompile.report(model).notes
    assert "recompile limit in SwiGLU.forward" in note and "TORCH_LOGS=recompiles" in note


def test_names_are_not_markup():
    assert "[bold]x[/red]" in str(qcompile.report(nn.ModuleDict({"[bold]x[/red]": nn.Linear(2, 2)})))


def test_something_other_than_a_model():
    with pytest.raises(TypeError, match=r"Expected a torch\.nn\.Module"):
        qcompile.report(lambda x: x)


def test_a_model_with_nothing_to_quantize_says_so():
    model = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 3), nn.Linear(3, 3))
    compiled(model)(torch.randn(WIDTH, 5))
    report = qcompile.report(model)
    assert "0 of 2 matrices quantized" in str(report) and all(layer.reason for layer in report.layers)
