"""Work on a GEMM's input moves into the norm or the GEMM before it."""

import pytest
import torch
from torch.nn import functional as F

import qcompile
from qcompile.gemm import qlinear, spec_for
from tests.support import WIDTH, Layers, SwiGLU, compiled, graph_count, stages, tiny_llama

pytest.importorskip("triton")

OPTIONS = {"emulate": "sm_90"}


def spelled_rms(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def spelled_layer_norm(x, weight):
    centred = x - x.mean(dim=-1, keepdim=True)
    return centred / (centred.square().mean([2], True) + 1e-5).sqrt() * (1 + weight)


def read_twice(m, x):
    normalized = F.rms_norm(x, (WIDTH,))
    return m.a(normalized), normalized


def written_between(m, x):
    normalized = F.rms_norm(x, (WIDTH,))
    x.relu_()
    return m.a(normalized)


def hidden_read_twice(m, x):
    hidden = m.a(x).relu()
    return m.b(hidden), hidden


def hidden_is_the_residual(m, x):
    hidden = m.a(x[0])
    return hidden + m.b(hidden)


CASES = {
    "spelled rms": (lambda m, x: m.a(spelled_rms(x, m.vector)), ["norm"]),
    "spelled layer norm": (lambda m, x: m.a(spelled_layer_norm(x, m.vector)), ["norm"]),
    "rms_norm": (lambda m, x: m.a(F.rms_norm(x, (WIDTH,), m.vector)), ["norm"]),
    "layer_norm": (lambda m, x: m.a(F.layer_norm(x, [WIDTH], m.vector, m.c.bias, eps=0.1)), ["norm"]),
    "through a view": (lambda m, x: m.a(F.layer_norm(x, [WIDTH]).view(-1, WIDTH)), ["norm"]),
    "after a sum": (lambda m, x: m.a(F.rms_norm(x + x.flip(0), (WIDTH,))), ["norm"]),
    "over two dimensions": (lambda m, x: m.a(F.layer_norm(x, x.shape[1:])), [""]),
    "mean of columns": (lambda m, x: m.a(x - x.mean(1, keepdim=True)), [""]),
    "scale for each sequence": (lambda m, x: m.a(F.rms_norm(x, (WIDTH,)) * x[:, :1]), [""]),
    "no mean": (lambda m, x: m.a(x.relu() * m.vector), [""]),
    "norm read twice": (read_twice, [""]),
    "input written between": (written_between, [""]),
    "mlp": (lambda m, x: m.b(m.a(x).relu()), ["feeds", "fed"]),
    "three in a row": (
        lambda m, x: m.c(m.b(m.a(F.rms_norm(x, (WIDTH,))))),
        ["norm feeds", "fed feeds", "fed"],
    ),
    "hidden read twice": (hidden_read_twice, ["", ""]),
    "hidden is the residual too": (hidden_is_the_residual, ["", ""]),
    "write before the norm": (lambda m, x: (m.a(F.rms_norm(F.relu(x, inplace=True), (WIDTH,))), x), ["norm"]),
    "one of two siblings": (lambda m, x: (m.c(m.a(x)), m.b(x)), ["", ""]),
}


def assert_nearly(actual, expected):
    """Another order of summation can move an input across the border between two codes."""
    for a, e in zip(*(r if isinstance(r, tuple) else [r] for r in (actual, expected)), strict=True):
        assert a.shape == e.shape
        assert (a - e).float().norm() <= max(1e-3, torch.finfo(e.dtype).eps) * e.float().norm()


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(("function", "expected"), CASES.values(), ids=CASES)
def test_what_fuses(function, expected, dynamic):
    results, graph = stages(Layers(function), torch.randn(2, 3, WIDTH), options=OPTIONS, dynamic=dynamic)
    assert_nearly(results["fuse"], results["quantize"])
    specs = [spec_for(node.args[3]) for node in graph.nodes if node.target is qlinear]
    flags = [{"norm": spec.norm is not None, "fed": spec.is_fed, "feeds": spec.feeds} for spec in specs]
    assert [" ".join(name for name in flag if flag[name]) for flag in flags] == expected


def test_a_cpu_takes_norms_but_is_not_fed():
    model, x = Layers(CASES["three in a row"][0]), torch.randn(2, 3, WIDTH)
    results, graph = stages(model, x, options={"weights": "int4"})
    specs = [spec_for(node.args[3]) for node in graph.nodes if node.target is qlinear]
    assert [(spec.norm is not None, spec.is_fed) for spec in specs] == [(True, False), *[(False, False)] * 2]
    assert_nearly(compiled(model, weights="int4")(x), results["quantize"])


SCALED = {
    "weight-only": ({"weights": "int4"}, [False, False], [True, True]),
    "grouped inputs": ({"weights": "int4", "activations": "int8"}, [False, True], [False, True]),
    "static": (
        {"weights": "fp8", "mode": "static", "algorithm": "smoothquant"},
        [False, True],
        [False, True],
    ),
    "static int8": ({"mode": "static"}, [False, False], [False, False]),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("options", "fed", "prescaled"), SCALED.values(), ids=SCALED)
def test_scales_that_come_with_the_weights_go_to_the_producer(options, fed, prescaled, device):
    model = torch.nn.Sequential(torch.nn.RMSNorm(WIDTH), SwiGLU(hidden=300)).to(device, torch.bfloat16)
    for weight in (model[1].gate.weight, model[1].down.weight):
        weight *= torch.randn_like(weight[0]).exp()
    x = torch.randn(2, 3, WIDTH).to(device, torch.bfloat16)
    options = {**options, **(OPTIONS if device == "cpu" else {})}
    if "mode" in options:
        qcompile.calibrate(model, [x], options)
    results, graph = stages(model, x, options=options)
    specs = [spec_for(node.args[3]) for node in graph.nodes if node.target is qlinear]
    assert [spec.is_fed for spec in specs] == fed and [spec.is_prescaled for spec in specs] == prescaled
    assert (results["fuse"] - results["quantize"]).norm() < 0.03 * results["quantize"].norm()
    assert_nearly(compiled(model, **options)(x), results["fuse"])


@pytest.mark.parametrize(
    ("function", "is_prescaled"),
    [
        pytest.param(read_twice, True, id="a norm that is read twice"),
        pytest.param(
            lambda m, x: m.a(F.rms_norm(x.float().cumsum(0), (WIDTH,)).bfloat16()), True, id="a norm of fp32"
        ),
        pytest.param(lambda m, x: m.a(x.cumsum(0)), False, id="no pointwise op"),
    ],
)
def test_column_scales_join_a_kernel_of_inductor_only_if_it_has_one(function, is_prescaled):
    model, x = Layers(function).bfloat16(), torch.randn(2, 3, WIDTH).bfloat16()
    _, graph = stages(model, x, options={**OPTIONS, "weights": "int4"})
    (spec,) = (spec_for(node.args[3]) for node in graph.nodes if node.target is qlinear)
    assert (spec.norm, spec.input_dtype, spec.is_prescaled) == (None, torch.bfloat16, is_prescaled)


def test_a_scale_for_each_row_is_not_fed():
    options = {**OPTIONS, "weights": "fp8"}
    _, graph = stages(Layers(CASES["mlp"][0]), torch.randn(2, WIDTH), options=options)
    assert [spec_for(node.args[3]).feeds for node in graph.nodes if node.target is qlinear] == [None, None]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("options", "width", "dtype", "step"),
    [
        ({}, 260, torch.bfloat16, "quantize"),
        ({"weights": "fp8"}, 260, torch.float32, "quantize"),
        ({"mode": "weight_only"}, 260, torch.float16, "expand"),
        pytest.param({}, 2400, torch.float32, "expand", id="head"),
    ],
    ids=str,
)
def test_kernels_with_norms_of_ragged_rows(options, width, dtype, step, device):
    model = torch.nn.Sequential(torch.nn.LayerNorm(300), torch.nn.Linear(300, width)).to(device, dtype)
    torch.nn.init.normal_(model[0].bias)
    options = {**options, **(OPTIONS if device == "cpu" else {})}
    x = torch.randn(5, 300, dtype=dtype, device=device) + 3
    expected = stages(model, x, options=options)[0]["quantize"]
    assert_nearly(compiled(model, **options)(x), expected)
    (layer,) = qcompile.report(model).layers
    assert "norm" in layer.fused
    assert layer.kernels[0] == f"normalize_and_{step}_input"


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_decoder_of_any_length(device):
    model = tiny_llama(layers=3, initializer_range=0.02).model.to(device)
    run = torch.compile(model, backend="qcompile", options=OPTIONS if device == "cpu" else {}, dynamic=True)
    for length in (3, 7):
        tokens = torch.randint(500, (1, length), device=device)
        actual, expected = (f(tokens, use_cache=False).last_hidden_state for f in (run, model))
        assert 0 < (actual - expected).norm() < 0.1 * expected.norm()
    assert graph_count() == 1
    fused = {layer.name: layer.fused for layer in qcompile.report(model).layers}
    assert "norm" in fused["layers.1.self_attn.q_proj"]
    assert {"norm", "next quantizer"} <= set(fused["layers.1.mlp.gate_proj"])
