"""Models through `torch.compile`, as users call it."""

import copy
import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import qcompile
from qcompile import numerics
from qcompile.recipes import resolve
from tests.support import (
    EXACT,
    WIDTH,
    Layers,
    SwiGLU,
    assert_close,
    compiled,
    graph_count,
    lossless,
    output_of,
    schemes,
    specified,
    stages,
    start_python,
)

DEFAULT = resolve({}, is_gpu=False, has_fp8=True)
MODES = [{"weights": w, "mode": mode} for w in ("int8", "int4", "fp8") for mode in ("weight_only", "dynamic")]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        pytest.param(
            options, dtype, marks=[] if (i - j) % 3 == 0 else pytest.mark.slow, id=f"{options}-{dtype}"
        )
        for i, options in enumerate(MODES)
        for j, dtype in enumerate(DTYPES)
    ],
)
def test_every_scheme_and_dtype_on_any_number_of_rows(options, dtype):
    model = nn.Linear(333, 257).to(dtype)
    run, recipe = compiled(model, **options), resolve(options, is_gpu=False, has_fp8=True)
    for shape in ((5, 333), (70, 333), (1, 333), (0, 333), (333,), (2, 0, 333)):
        x = torch.randn(shape).to(dtype)
        assert_close(run(x), specified(model, x, recipe), atol=2e-5)
    (layer,) = qcompile.report(model).layers
    assert layer.scheme == str(recipe.scheme) and layer.kernels[0].startswith("qcompile_")


def test_widths_that_no_group_divides():
    model = nn.ModuleList([nn.Linear(288, 288), nn.Linear(4304, 64), nn.Linear(33, 7)])
    model.forward = lambda *inputs: [layer(x) for layer, x in zip(model, inputs, strict=True)]
    options, inputs = {"weights": "int4", "group_size": 128}, [torch.randn(17, m.in_features) for m in model]
    results = compiled(model, **options, rules={"1": {}, "2": {}})(*inputs)
    recipe = resolve(options, is_gpu=False, has_fp8=True)
    assert_close(results, [specified(layer, x, recipe) for layer, x in zip(model, inputs, strict=True)])


@pytest.mark.parametrize("options", MODES[1::2], ids=str)
def test_zeros_give_the_bias_and_what_is_not_finite_stays_in_its_row(options):
    model = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
    model[1].weight[0], model[1].weight[1] = 0, 0.25
    x = torch.randn(6, WIDTH)
    x[0], x[1, 3], x[2, 5], x[3, 7] = 0, torch.nan, torch.inf, 1000
    y = compiled(model[1], **options)(x)
    assert y[0].equal(model[1].bias) and (y[3:, 0] == model[1].bias[0]).all()
    run = compiled(model, **options)
    for result in (y, run(x)):
        assert result.isfinite().sum(1).tolist() == [WIDTH, 0, 0, WIDTH, WIDTH, WIDTH]
    assert run(x)[4:].equal(run(x[[4, 5] * 3])[:2])


def test_a_function_that_closes_over_its_weights():
    layer, matrices = lossless(nn.Linear(WIDTH, WIDTH)), [torch.randn(WIDTH, WIDTH) / 16]

    def function(x, given):
        return layer(x) @ matrices[0], x @ given

    options, inputs = {"weights": "int8"}, (torch.randn(3, WIDTH), torch.randn(WIDTH, WIDTH))
    run = torch.compile(function, backend="qcompile", options=options)
    for weights, least, most in (("int8", 0.001, 0.02), ("int8", 0.001, 0.02), ("int4", 0.05, 0.2)):
        options["weights"] = weights
        matrices[0].neg_()
        (first, second), expected = run(*inputs), function(*inputs)
        assert least < (first - expected[0]).norm() / expected[0].norm() < most
        assert_close(second, expected[1])
    assert qcompile.uses.use_of(matrices[0]).decision.path == "matrices.0"


@pytest.mark.parametrize("in_place", [False, True])
def test_more_blocks_than_the_recompile_limit_compiled_one_by_one(in_place):
    blocks, x = nn.Sequential(*(lossless(SwiGLU()) for _ in range(14))), torch.randn(3, WIDTH)
    expected = [block(x) for block in blocks]
    for index, block in enumerate(blocks):
        if in_place:
            block.compile(backend="qcompile", options=dict(EXACT))
        else:
            blocks[index] = compiled(block, **EXACT)
    assert_close([block(x) for block in blocks], expected, atol=1e-3)
    assert graph_count() == 1 and list(schemes(blocks).values()) == ["int8"] * 42


def test_threads_that_meet_new_shapes_at_once():
    model, inputs = lossless(SwiGLU()), [torch.randn(rows, WIDTH) for rows in (1, 5, 5, 40) * 3]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(compiled(model, **EXACT).__call__), inputs))
    assert_close(results, list(map(model, inputs)), atol=1e-3)
    assert all(schemes(model).values())


def test_a_compiled_model_is_saved_and_copied_as_before(tmp_path):
    model, x = SwiGLU(), torch.randn(3, WIDTH)
    exact = model(x)
    model.compile(backend="qcompile")
    rounded = model(x)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    loaded = SwiGLU()
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors"))
    for twin in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(x).equal(exact) and compiled(twin)(x).equal(rounded)
    assert model(x).equal(rounded) and not rounded.equal(exact)


def test_no_global_setting_is_left_changed():
    code = """
import os, torch, torch._dynamo.config, torch._functorch.config, torch._inductor.config

def settings():
    configs = torch._dynamo.config, torch._functorch.config, torch._inductor.config, torch.compiler.config
    return {
        **{(c.__name__, key): value for c in configs for key, value in c.get_config_copy().items()},
        "precision": (torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
        "fast path": torch.backends.mha.get_fastpath_enabled(),
        "others": (torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist()),
        **{name: value for name, value in os.environ.items() if "TORCHINDUCTOR" not in name},
    }

model, x = torch.nn.TransformerEncoderLayer(256, 4, 256, batch_first=True).eval(), torch.randn(1, 3, 256)
plain, before = torch.nn.Linear(256, 256), settings()
import qcompile
options = qcompile.calibrate(model, [x], {"weights": "int4"})
torch.compile(model, backend="qcompile", options=options)(x)
qcompile.release(model)
after = settings()
assert before == after, {key for key in after if before.get(key) != after[key]}
torch.testing.assert_close(torch.compile(plain)(x), plain(x))
"""
    output_of(start_python(code, os.environ))


def test_the_kernel_is_called_directly_and_no_float_product_runs():
    run, x = compiled(SwiGLU()), torch.randn(4, WIDTH)
    _, (code,) = torch._inductor.utils.run_and_get_code(run, x)
    body = code.partition("def call(")[2].partition("def get_args")[0].partition("def benchmark")[0]
    assert body.count(" qcompile_") == 2
    assert not any(word in body for word in ("torch.ops", "extern_kernels", "cpp_fused"))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., 1 : WIDTH + 1].transpose(0, 1),
        lambda x: x[:, -1, ::2],
        lambda x: x[..., WIDTH:],
        lambda x: x[0, :1, :WIDTH].expand(5, -1),
    ],
    ids=["transposed", "stepped", "offset", "expanded"],
)
@pytest.mark.parametrize("inside", [False, True])
def test_strided_inputs_and_residuals(view, inside):
    model = Layers(lambda m, x: (lambda x: m.a(x) + x)(view(x) if inside else x))
    x = torch.randn(3, 4, 2 * WIDTH)
    x = x if inside else view(x)
    assert_close(compiled(model, **EXACT)(x), model(x))
    assert schemes(model)["a"] == "int8"


def test_batch_sizes_cost_as_many_graphs_as_stock_and_one_packing(monkeypatch):
    packings, quantize = [], numerics.quantize_weight
    monkeypatch.setattr(numerics, "quantize_weight", lambda *args: packings.append(1) or quantize(*args))
    model, counts = SwiGLU(), []
    for backend in ("qcompile", "inductor"):
        before, run = graph_count(), torch.compile(model, backend=backend)
        for rows in range(1, 41):
            run(torch.randn(rows, WIDTH))
        counts.append(graph_count() - before)
        torch.compiler.reset()
    assert counts[0] == counts[1] and len(packings) == 3


def test_a_number_of_rows_that_depends_on_data():
    model = Layers(lambda m, x: m.a(x[x[:, 0] > 0]).relu())
    run = torch.compile(model, backend="qcompile", options=EXACT, fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x in (torch.randn(9, WIDTH), -torch.ones(9, WIDTH)):
            assert_close(run(x), model(x))
    assert schemes(model)["a"] == "int8"


def test_later_calls_keep_aliases_and_count_writes_as_the_first_does():
    def forward(m, x, cache):
        cache[:3] = m.a(x)
        return cache[1], x.t()

    model, cache = Layers(forward), torch.zeros(5, WIDTH)
    for function in (forward, lambda m, x, cache: (forward(m, x, cache)[0] + 1, x.t() + 1)):
        model.function = function
        run = compiled(model, **EXACT)
        for _ in range(3):
            x, version = torch.randn(3, WIDTH), cache._version
            row, flipped = run(x, cache)
            assert_close((row, flipped), model(x, torch.zeros(5, WIDTH)))
            assert cache._version > version
            assert row.is_set_to(cache[1]) == flipped.is_set_to(x.t()) == (function is forward)


@pytest.mark.parametrize(
    ("within", "is_quantized"),
    [
        (lambda m, x: torch.vmap(lambda row: m.b(row).relu().add_(1))(x), False),
        (lambda m, x: torch.vmap(lambda row: (m.b(x[0]) + row).relu())(x), True),
        (lambda m, x: torch.func.jvp(m.b, (x,), (x,))[1], False),
    ],
    ids=["vmap", "only a mapped residual", "jvp"],
)
def test_function_transforms_within_the_model(within, is_quantized):
    model, x = Layers(lambda m, x: m.c(within(m, m.a(x)))), torch.randn(3, WIDTH)
    assert_close(compiled(model, **EXACT)(x), model(x))
    layers = {layer.name: layer for layer in qcompile.report(model).layers}
    assert layers["a"].kernels and layers["c"].kernels
    assert layers["b"].kernels if is_quantized else "torch.vmap" in layers["b"].reason


def test_autocast_sets_the_result_dtype():
    model, x = nn.Linear(WIDTH, WIDTH), torch.randn(3, WIDTH)
    run = compiled(model)
    with torch.autocast("cpu", torch.bfloat16):
        inside = run(x)
    assert_close(inside, specified(model, x, DEFAULT).bfloat16())
    assert_close(run(x), specified(model, x, DEFAULT))


def test_a_changed_options_dict_takes_effect():
    model, x, options = nn.Linear(WIDTH, WIDTH), torch.randn(3, WIDTH), {"weights": "int8"}
    for weights in ("int8", "int4", "int8"):
        options["weights"] = weights
        run = torch.compile(model, backend="qcompile", options=options)
        assert_close(run(x), specified(model, x, resolve(options, is_gpu=False, has_fp8=True)))
        assert schemes(model)["weight"].startswith(weights)
    options["weights"] = "int5"
    with pytest.raises(ValueError, match="int5"):
        run(x)


def test_bad_options_reach_the_user():
    with pytest.raises(Exception, match="Unknown option 'weigths'; use 'weights'"):
        compiled(SwiGLU(), weigths="int4")(torch.randn(1, WIDTH))


@pytest.mark.parametrize(
    "arguments", [{"mode": "reduce-overhead"}, {"options": {"inductor": {"cpp_wrapper": True}}}]
)
def test_inductor_settings_hold_for_this_compile_alone(arguments):
    def settings():
        return (
            torch._inductor.config.get_config_copy(),
            torch.compiler.config.cache_key_tag,
            torch.get_num_threads(),
        )

    model, x, before = nn.Linear(WIDTH, WIDTH), torch.randn(3, WIDTH), settings()
    is_refused = "options" in arguments and torch.__version__ < "2.14"
    with pytest.raises(Exception, match="drop that setting") if is_refused else nullcontext():
        assert_close(torch.compile(model, backend="qcompile", **arguments)(x), specified(model, x, DEFAULT))
    assert settings() == before


def test_threads_at_run_time():
    model, x = lossless(SwiGLU()), torch.randn(100, WIDTH)
    run, threads = compiled(model, **EXACT), torch.get_num_threads()
    first = run(x)
    assert_close(first, model(x), atol=1e-3)
    with ThreadPoolExecutor(4) as pool:
        assert all(result.equal(first) for result in pool.map(torch.no_grad()(lambda _: run(x)), range(16)))
    try:
        for count in (1, 7):
            torch.set_num_threads(count)
            assert run(x).equal(first)
    finally:
        torch.set_num_threads(threads)


EMULATED = {
    "W8A16": {"weights": "int8", "mode": "weight_only"},
    "W4A16": {"weights": "int4", "mode": "weight_only"},
    "W8A8": {"weights": "int8", "mode": "dynamic"},
    "W4A8": {"weights": "int4", "mode": "dynamic"},
    "FP8": {"weights": "fp8", "mode": "dynamic"},
}


@pytest.mark.parametrize("options", EMULATED.values(), ids=EMULATED.keys())
def test_swiglu_on_an_emulated_hopper_matches_its_quantize_dequantize_graph(options):
    pytest.importorskip("triton")
    options = {**options, "emulate": "sm_90"}
    model, x = SwiGLU(), torch.randn(5, WIDTH)
    expected = stages(model, x, options=options)[0]["quantize"]
    actual = compiled(model, **options)(x)
    assert_close(actual, expected, atol=2e-5)
    assert (actual - model(x)).abs().max() > 2e-4
    assert all(layer.scheme and layer.kernels for layer in qcompile.report(model).layers)


@pytest.mark.gpu
def test_packed_weights_follow_the_model_to_a_gpu_and_leave_with_it():
    model, x = lossless(nn.Linear(2048, 2048)), torch.randn(3, 2048)
    run, expected = compiled(model, **EXACT), model(x)
    idle = torch.cuda.memory_allocated()
    for device in ("cpu", "cuda", "cpu"):
        assert_close(run.to(device)(x.to(device)).cpu(), expected, atol=1e-2)
    gc.collect()
    assert torch.cuda.memory_allocated() - idle < model.weight.numel()


@pytest.mark.gpu
def test_cuda_graphs_follow_new_inputs_and_new_weights():
    model = nn.Linear(WIDTH, WIDTH).cuda()
    run = compiled(model, cuda_graphs=True)
    for step in range(8):
        if step == 4:
            model.weight.data.neg_()
        x = torch.randn(3, WIDTH, device="cuda")
        assert_close(run(x), specified(model, x, DEFAULT))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


FRESH_PROCESS = """
import sys, torch
model = torch.nn.Linear(256, 256).requires_grad_(False)
assert "qcompile" not in sys.modules
x = torch.randn(200, 256)
error = (torch.compile(model, backend="qcompile")(x) - model(x)).abs().max()
assert 0 < error < 0.05, error
assert "qcompile.kernels.triton" not in sys.modules
print(sys.modules["qcompile"].report(model).layers[0].kernels)
"""


@pytest.mark.slow
def test_processes_share_one_cache_safely(tmp_path):
    def libraries():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.so")}

    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    racers = [start_python(FRESH_PROCESS, environment) for _ in range(2)]
    assert all("qcompile_" in output_of(racer) for racer in racers)

    built = libraries()
    output_of(start_python(FRESH_PROCESS, {**environment, "OMP_NUM_THREADS": "4", "OMP_THREAD_LIMIT": "1"}))
    assert built and libraries() == built

    assert "qcompile_portable" in output_of(
        start_python(FRESH_PROCESS, {**environment, "ATEN_CPU_CAPABILITY": "default"})
    )

    edit = """
import jinja2
original = jinja2.PackageLoader.get_source
def edited(*arguments):
    text, *rest = original(*arguments)
    return text.replace("{{ output.result }}", "{{ output.result }} + 1.0f"), *rest
jinja2.PackageLoader.get_source = edited
"""
    output_of(
        start_python(edit + FRESH_PROCESS.replace("0 < error < 0.05", "0.95 < error < 1.05"), environment)
    )


def test_a_missing_compiler_gets_one_sentence(tmp_path):
    environment = {**os.environ, "CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    output, _ = start_python(FRESH_PROCESS, environment).communicate()
    assert "install g++ or clang++, or name one in the CXX environment variable" in output
