"""Products that hide in other ops, or read a part of a parameter. Eager mode is the oracle."""

import pytest
import torch
import transformers.integrations.moe  # noqa: F401  It registers grouped_mm_fallback.
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import qcompile
from tests.support import EXACT, WIDTH, assert_close, compiled, graph_count, schemes, stages, ternary


class One(nn.Module):
    def __init__(self, shape, function):
        super().__init__()
        self.w, self.bias = nn.Parameter(torch.empty(shape)), nn.Parameter(torch.randn(shape[0]))
        self.function = function
        ternary(self)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def ends_of(x):
    """The second expert gets no rows."""
    return torch.tensor([2, 2, len(x) - 1, len(x)], dtype=torch.int32)


def ids(*shape):
    return (torch.arange(torch.Size(shape).numel()) * 5 % 7 - 3).view(shape)


STACK = (4, 300, WIDTH)
PRODUCTS = {
    "rows of a weight": ((768, 256), (5, 256), lambda m, x: F.linear(x, m.w[256:512], m.bias[:256])),
    "columns of a weight": ((300, 512), (5, 256), lambda m, x: x @ m.w[:, ::2].T),
    "chunks": ((768, 256), (2, 5, 256), lambda m, x: [F.linear(x, w) for w in m.w.chunk(3)]),
    "a split of a transpose": ((256, 600), (5, 256), lambda m, x: [x @ w for w in m.w.split([256, 344], 1)]),
    "a copy": ((2, 256, 128), (5, 256), lambda m, x: x @ m.w.transpose(0, 1).reshape(256, 256)),
    "on the left": ((300, 256), (2, 256, 5), lambda m, x: m.w @ x),
    "times a vector": ((300, 256), (256,), lambda m, x: m.w @ x),
    "einsum": ((256, 256), (2, 5, 256), lambda m, x: torch.einsum("bsk,kn->bsn", x, m.w).relu()),
    "einsum into heads": ((4, 256, 64), (2, 5, 256), lambda m, x: torch.einsum("bsk,hkd->bhsd", x, m.w)),
    "einsum from heads": ((4, 64, 256), (2, 64, 5, 4), lambda m, x: torch.einsum("hdn,bdsh->nbs", m.w, x)),
    "einsum, implicit": ((256, 300), (2, 5, 256), lambda m, x: torch.einsum("... k, k a", [x, m.w])),
    "one expert": (STACK, (5, 256), lambda m, x: F.linear(x, m.w[2])),
    "every expert on all rows": (STACK, (5, 256), lambda m, x: x @ m.w.mT),
    "bmm": (STACK, (4, 5, 300), lambda m, x: torch.bmm(x, m.w)),
    "baddbmm": (STACK, (4, 5, 300), lambda m, x: torch.baddbmm(x[..., :256], x, m.w)),
    "einsum by expert": (STACK, (5, 4, 256), lambda m, x: torch.einsum("tek,enk->ten", x, m.w)),
    "grouped_mm": (
        STACK,
        (9, 256),
        lambda m, x: F.silu(torch.ops.transformers.grouped_mm_fallback(x, m.w.mT, ends_of(x))),
    ),
    "indexed": (STACK, (6, 256), lambda m, x: torch.bmm(m.w[ids(len(x))], x[..., None])),
    "indexed and transposed": (STACK, (6, 2, 256), lambda m, x: x @ m.w[ids(len(x))].transpose(1, 2)),
    "indexed twice a row": (
        STACK,
        (5, 256),
        lambda m, x: torch.einsum("tk,tank->tan", x, m.w[ids(len(x), 2)]),
    ),
    "1x1": ((300, 256, 1, 1), (2, 256, 3, 5), lambda m, x: F.conv2d(x, m.w, m.bias).view(2, 300, -1)),
    "1x1, strided and padded": (
        (256, 256, 1, 1),
        (256, 7, 6),
        lambda m, x: F.conv2d(x, m.w, None, 2, (1, 0)),
    ),
    "1x1, channels last": (
        (256, 256, 1, 1),
        (2, 3, 5, 256),
        lambda m, x: F.conv2d(x.permute(0, 3, 1, 2), m.w),
    ),
    "1-D": ((256, 256, 1), (2, 256, 5), lambda m, x: F.conv1d(x, m.w, padding="same")),
    "patches": ((256, 3, 8, 12), (2, 3, 27, 49), lambda m, x: F.conv2d(x, m.w, m.bias, (8, 12))),
    "patches of a video": (
        (256, 3, 2, 8, 8),
        (2, 3, 4, 16, 24),
        lambda m, x: F.conv3d(x, m.w, stride=(2, 8, 8)),
    ),
}
NEAR_MISSES = {
    "gathered rows": ((256, 256), (5, 256), lambda m, x: F.linear(x, m.w[list(range(255, -1, -1))])),
    "one row": ((256, 256), (5, 256), lambda m, x: F.linear(x, m.w[0])),
    "a scaled weight": ((256, 256), (5, 256), lambda m, x: F.linear(x, m.w * 2)),
    "a diagonal": ((256, 256, 2), (5, 256), lambda m, x: torch.einsum("sk,kkn->sn", x, m.w)),
    "a sum of the weight": ((2, 256, 256), (5, 256), lambda m, x: torch.einsum("sk,hkn->sn", x, m.w)),
    "no sum": ((256, 256), (5, 256), lambda m, x: torch.einsum("sk,kn->skn", x, m.w)),
    "three operands": ((256, 256), (5, 256), lambda m, x: torch.einsum("sk,kn,sn->s", x, m.w, x)),
    "overlapping patches": ((256, 256, 3), (2, 256, 9), lambda m, x: F.conv1d(x, m.w, stride=2)),
    "dilated patches": ((256, 256, 2), (2, 256, 9), lambda m, x: F.conv1d(x, m.w, stride=2, dilation=2)),
    "groups": ((512, 256, 1), (2, 512, 9), lambda m, x: F.conv1d(x, m.w, groups=2)),
    "ids that change": (STACK, (6, 256), lambda m, x: (w := m.w[i := ids(6)], i.neg_(), w @ x[..., None])[2]),
}


def launches(graph):
    return len(graph.find_nodes(op="call_function", target=qcompile.gemm.qlinear))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_stage_gives_eagers_values_and_strides(name, dynamic):
    shape, size, function = PRODUCTS[name]
    model, x = One(shape, function), torch.randn(size)
    results, graph = stages(model, x, dynamic=dynamic)
    assert launches(graph) == 1
    for result in results.values():
        assert_close(result, model(x))
        assert isinstance(result, list) or result.squeeze().stride() == model(x).squeeze().stride()


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    shape, size, function = NEAR_MISSES[name]
    model, x = One(shape, function), torch.randn(size)
    results, graph = stages(model, x)
    assert launches(graph) == 0
    assert_close(results["fuse"], model(x))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_einsum(data):
    sizes = dict(zip("abcde", data.draw(st.lists(st.integers(1, 4), min_size=5, max_size=5)), strict=True))
    own, other = (data.draw(st.permutations("abcde"))[: data.draw(st.integers(2, 4))] for _ in range(2))
    result = [label for label in data.draw(st.permutations("abcde")) if label in own + other]
    result = [label for label in result if not (label in own and label in other and data.draw(st.booleans()))]
    equation = f"{''.join(own)},{''.join(other)}->{''.join(result)}"
    model = One([sizes[label] for label in own], lambda m, x: torch.einsum(equation, m.w, x))
    x = torch.randn([sizes[label] for label in other])
    torch.compiler.reset()
    results, graph = stages(model, x, options={**EXACT, "rules": {"w": {}}}, dynamic=data.draw(st.booleans()))
    assert_close(results["fuse"], model(x))
    assert launches(graph) == any(sizes[label] > 1 for label in own if label not in result)


def all_in_one(*names):
    models = nn.ModuleList(One(PRODUCTS[name][0], PRODUCTS[name][2]) for name in names)
    models.forward = lambda *inputs: [model(x) for model, x in zip(models, inputs, strict=True)]
    return models, [torch.randn(PRODUCTS[name][1]) for name in names]


WHOLE = ("a copy", "einsum into heads", "bmm", "grouped_mm", "indexed", "1x1", "patches")


def test_on_the_kernels_and_after_a_change():
    model, inputs = all_in_one("rows of a weight", "one expert", *WHOLE)
    run = torch.compile(model, backend="qcompile", options=EXACT, fullgraph=True)
    for _ in range(2):
        assert_close(run(*inputs), model(*inputs))
        ternary(model)
    assert all(layer.kernels for layer in qcompile.report(model).layers) and graph_count() == 1


@pytest.mark.parametrize("options", [{"weights": "int4"}, {"mode": "static", "algorithm": "gptq"}])
def test_calibrating_releasing_and_loading_keep_the_codes(options, tmp_path):
    model, inputs = all_in_one(*WHOLE, "chunks")
    exact, floats = model(*inputs)[:-1], [part.w.clone() for part in model]
    if "mode" in options:
        qcompile.calibrate(model, [tuple(inputs)], options)
    expected = compiled(model, **options)(*inputs)[:-1]
    assert all(0 < (a - b).norm() < 0.15 * b.norm() for a, b in zip(expected, exact, strict=True))

    qcompile.release(model)
    assert [layer.name for layer in qcompile.report(model).layers if layer.float_bytes] == ["7.w"]
    assert all(
        (part.w.dequantize() - w).norm() < 0.3 * w.norm()
        for part, w in zip(model, floats, strict=True)
        if part is not model[-1]
    )
    qcompile.save(model, tmp_path)
    with torch.device("meta"):
        loaded, _ = all_in_one(*WHOLE, "chunks")
    run = compiled(loaded, **qcompile.load(loaded, tmp_path))
    assert_close(run(*inputs)[:-1], expected, atol=0)


def test_experts_take_any_rows_in_one_graph_and_refuse_a_bad_index():
    model = One(STACK, lambda m, x, ids, ends: (m.w[ids] @ x[..., None], F.grouped_mm(x, m.w.mT, offs=ends)))
    run = torch.compile(model.bfloat16(), backend="qcompile", options=EXACT, dynamic=True)
    for rows in (5, 200, 64):
        x, chosen = torch.randn(rows, WIDTH).bfloat16(), torch.randint(4, (rows,)).sort().values
        ends = chosen.bincount(minlength=4).cumsum(0).int()
        expected = torch.einsum("mnk,mk->mn", model.w[chosen].float(), x.float()).bfloat16()
        assert_close([y.view(rows, -1) for y in run(x, chosen, ends)], [expected] * 2, atol=1e-2)
    assert graph_count() == 1
    assert run(x, chosen, torch.tensor([500, -3, 7, 2**31 - 1]).int())[1].isfinite().all()
    with pytest.raises((RuntimeError, IndexError), match="out of"):
        run(x, chosen + 1, ends)


@pytest.mark.parametrize("index", [int, torch.tensor])
def test_an_expert_that_the_caller_names(index):
    model, x = One(STACK, lambda m, x, expert: F.linear(x, m.w[expert])), torch.randn(5, WIDTH)
    run = compiled(model, **EXACT)
    for expert in map(index, (0, 2, 3, 2, -1)):
        assert_close(run(x, expert), model(x, expert))
    assert any("experts" in key for key in qcompile.uses.use_of(model.w).kernels)


def test_rows_that_depend_on_data():
    model = One(STACK, lambda m, x: [torch.einsum("sk,enk->sen", y := x[x[:, 0] > 0], m.w), y @ m.w[1].T])
    run, x = torch.compile(model, backend="qcompile", options=EXACT, fullgraph=True), torch.randn(9, WIDTH)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(run(x), model(x))


def test_a_gpu_leaves_experts_in_float_and_says_so():
    model, inputs = all_in_one("bmm", "patches")
    assert_close(compiled(model, **EXACT, emulate="sm_90")(*inputs), model(*inputs), atol=1e-3)
    experts, patches = qcompile.report(model).layers
    assert patches.kernels and not experts.scheme and "no GPU kernels" in experts.reason


def test_what_stays_in_float_keeps_torchs_op():
    model, x = (
        nn.Sequential(nn.Conv2d(8, 256, 1), nn.Conv2d(256, 256, 1), nn.Conv2d(256, 8, 1)),
        torch.randn(2, 8, 3, 3),
    )
    results, graph = stages(ternary(model), x)
    assert len(graph.find_nodes(op="call_function", target=torch.conv2d)) == 2 and launches(graph) == 1
    assert_close(results["fuse"], model(x))


def padding(length):
    return torch.arange(length) >= torch.tensor([[length], [3]])


ATTENTIONS = {
    "self": ({}, lambda m, x, y: m(x, x, x), 2),
    "cross": ({}, lambda m, x, y: m(x, y, y, padding(7), need_weights=False)[0], 3),
    "three inputs": ({"add_bias_kv": True}, lambda m, x, y: m(x, y, -y, average_attn_weights=False), 4),
    "own widths": (
        {"vdim": 512},
        lambda m, x, y: m(x[0], y[0], y[0].repeat(1, 2), attn_mask=x[0] @ y[0].T),
        4,
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_multihead_attention(name, dynamic):
    arguments, call, count = ATTENTIONS[name]
    model = nn.ModuleList([nn.MultiheadAttention(WIDTH, 4, batch_first=True, **arguments)])
    model.forward = lambda x, y: call(model[0], x, y)
    inputs = torch.randn(2, 5, WIDTH), torch.randn(2, 7, WIDTH)
    results, graph = stages(ternary(model), *inputs, dynamic=dynamic)
    assert launches(graph) == count
    assert_close(results["fuse"], model(*inputs))


@pytest.mark.parametrize("mask", ["none", "padding", "causal", "both"])
def test_the_fast_path_of_an_encoder_layer(mask):
    arguments = {"norm_first": mask in ("none", "both"), "activation": "gelu" if mask == "both" else "relu"}
    model = ternary(nn.TransformerEncoderLayer(WIDTH, 4, 384, batch_first=True, **arguments))
    causal = nn.Transformer.generate_square_subsequent_mask(5).isinf()
    masks = {"none": (), "padding": (None, padding(5)), "causal": (causal,), "both": (causal, padding(5))}[
        mask
    ]
    layer, x = nn.ModuleList([model]), torch.randn(2, 5, WIDTH)
    layer.forward = lambda x: model(x, *masks)
    results, graph = stages(layer, x)
    assert launches(graph) == 4
    assert_close(results["fuse"], layer(x))


@pytest.mark.slow
def test_a_whole_transformer_runs_on_the_kernels():
    model = ternary(nn.Transformer(WIDTH, 4, 2, 2, 256, batch_first=True))
    x, y = torch.randn(2, 5, WIDTH), torch.randn(2, 7, WIDTH)
    assert_close(compiled(model, **EXACT)(x, y), model(x, y))
    assert set(schemes(model).values()) == {"int8"} and qcompile.report(model).attention


def test_autocast_around_and_within_the_graph():
    model, inputs = all_in_one("1x1", "bmm", "einsum into heads")
    within = torch.autocast("cpu")(model.forward)
    expected = within(*inputs)
    assert_close(compiled(within, **EXACT)(*inputs), expected, atol=0.05)
    assert all(schemes(model).values())
    with torch.autocast("cpu"):
        assert_close(compiled(model, **EXACT)(*inputs), expected, atol=0.05)
