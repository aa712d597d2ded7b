import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers.integrations.sdpa_attention import repeat_kv

import qcompile
from qcompile.attention import attend, attention_for
from qcompile.numerics import dequantize_heads, quantize_heads
from tests.support import EXACT, Layers, assert_close, compiled, graph_count, stages


def inputs(queries=1):
    q, (k, v) = torch.randn(2, 6, queries, 16), torch.randn(2, 2, 2, 20, 16)
    return q, k, v, torch.rand(2, 1, queries, 20) < 0.7


def fused(function, *tensors, **how):
    """The specs of the graph's attentions, and its other calls, once every stage is seen to be right."""
    model = Layers(lambda _, *arguments: function(*arguments))
    results, graph = stages(model, *tensors, **how)
    for result in results.values():
        assert_close(result, function(*(tensor.clone() for tensor in tensors)))
    specs = [attention_for(node.args[1]) for node in graph.nodes if node.target is attend]
    return specs, {
        getattr(node.target, "__name__", node.target) for node in graph.nodes if node.op.startswith("call")
    }


GROUPED = {
    "enable_gqa": lambda q, k, v, m: sdpa(q, k, v, m, enable_gqa=True),
    "expand": lambda q, k, v, m: sdpa(q, repeat_kv(k, 3), repeat_kv(v, 3), attn_mask=m, scale=0.3),
    "unsqueeze": lambda q, k, v, m: sdpa(
        q, *(t.unsqueeze(2).expand(-1, -1, 3, -1, -1).flatten(1, 2) for t in (k, v))
    ),
    "repeat_interleave": lambda q, k, v, m: sdpa(
        q, *(t.repeat_interleave(3, dim=1) for t in (k, v)), m[0, 0]
    ),
    "sliced": lambda q, k, v, m: sdpa(q, *(repeat_kv(t, 3)[:, :, :5, :] for t in (k, v)), is_causal=True),
}


@pytest.mark.parametrize("spelling", GROUPED)
def test_grouped_heads_are_read_in_place(spelling):
    (spec,), calls = fused(GROUPED[spelling], *inputs(5))
    assert spec.group == 3 and calls <= {"attend", "getitem", "transpose"}


@pytest.mark.parametrize(("dtype", "stored"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)])
def test_codes_are_read_in_place(dtype, stored):
    def function(q, k, k_scale, v, v_scale, mask):
        k, v = dequantize_heads(k, k_scale, q.dtype), dequantize_heads(v, v_scale, q.dtype)
        return sdpa(q, repeat_kv(k, 3), repeat_kv(v, 3), mask)

    q, k, v, mask = inputs()
    (spec,), calls = fused(function, q, *quantize_heads(k, dtype), *quantize_heads(v, dtype), mask)
    assert dict(spec.dtypes)["values"] == stored and calls <= {"attend", "getitem", "transpose"}


def written_between(q, k, v, mask):
    keys, values = repeat_kv(k, 3), repeat_kv(v, 3)
    k.mul_(2)
    return sdpa(q, keys, values, mask)


NOT_GROUPED = {
    "heads tiled": lambda q, k, v, m: sdpa(
        q, *(t[:, None].expand(2, 3, 2, 20, 16).reshape(2, 6, 20, 16) for t in (k, v))
    ),
    "keys alone": lambda q, k, v, m: sdpa(q, repeat_kv(k, 3), v.repeat(1, 3, 1, 1)),
    "written between": written_between,
}


@pytest.mark.parametrize("spelling", NOT_GROUPED)
def test_near_misses_of_grouping_keep_their_ops(spelling):
    (spec,), _ = fused(NOT_GROUPED[spelling], *inputs())
    assert spec.group == 1


def test_scales_by_channel_are_not_taken_for_scales_by_token():
    def function(q, k, v, scale):
        return sdpa(q, k.float() * scale, v.float() * scale, enable_gqa=True)

    q, k, v, _ = inputs()
    (spec,), _ = fused(
        function, q, (9 * k).to(torch.int8), (9 * v).to(torch.int8), torch.rand(2, 2, 1, 16) / 9
    )
    assert not spec.is_quantized


LEFT_TO_TORCH = {
    "three dimensions": lambda q, k, v, m: sdpa(q[:, 0], k[:, 0], v[:, 0]),
    "float64": lambda q, k, v, m: sdpa(q.double(), k.double(), v.double(), enable_gqa=True),
    "keys broadcast over the batch": lambda q, k, v, m: sdpa(q[:, :2], k[:1], v[:1]),
    "a mask broadcast over keys": lambda q, k, v, m: sdpa(q[:, :2], k, v, m[..., :1]),
    "dropout": lambda q, k, v, m: sdpa(q[:, :2], k, 0 * v, dropout_p=0.5),
}


@pytest.mark.parametrize("spelling", LEFT_TO_TORCH)
def test_what_the_kernels_cannot_do_is_left_to_torch(spelling):
    assert fused(LEFT_TO_TORCH[spelling], *inputs())[0] == []


def test_a_gpu_leaves_prompts_to_torch():
    options = {**EXACT, "emulate": "sm_90"}
    assert fused(GROUPED["expand"], *inputs(1), options=options)[0]
    assert not fused(GROUPED["expand"], *inputs(40), options=options)[0]


def self_attention(model, x, mask):
    q, k, v = (
        layer(x).view(*x.shape[:2], 4, 64).transpose(1, 2) / 4 for layer in (model.a, model.b, model.c)
    )
    return sdpa(q, k, v.mT.contiguous().mT, mask).transpose(1, 2).reshape(x.shape)


def test_one_graph_serves_every_length_and_the_report_names_the_kernel():
    model = Layers(self_attention)
    run = torch.compile(model, backend="qcompile", options=EXACT, dynamic=True)
    for batch, length in ((2, 5), (3, 70)):
        x, mask = torch.randn(batch, length, 256), torch.randn(length, length)
        assert_close(run(x, mask), model(x, mask))
    report = qcompile.report(model)
    assert graph_count() == 1 and list(report.attention.values()) == ["float32 keys and values, 64 deep"]
    assert "Attention is fused" in str(report)


def test_under_autocast_the_result_has_its_dtype():
    q, k, v, mask = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(GROUPED["expand"])(q, k, v, mask), GROUPED["expand"](q, k, v, mask), atol=0.03)
