import copy
import itertools

import pytest
import torch
import transformers

import qcompile
from qcompile.hf import KVCache
from qcompile.numerics import dequantize_heads, quantize_heads
from tests.support import EXACT, WIDTH, assert_close, graph_count, lossless, tiny_llama

GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}


class Rounding(transformers.DynamicCache):
    """transformers' own cache, given what an 8-bit one would give back."""

    def __init__(self, config, dtype):
        super().__init__(config=config)
        self.codes = dtype

    def update(self, keys, values, *args, **kwargs):
        if self.codes:
            keys, values = (dequantize_heads(*quantize_heads(x, self.codes), x.dtype) for x in (keys, values))
        return super().update(keys, values, *args, **kwargs)


def llama():
    return gentle(tiny_llama(layers=2, num_key_value_heads=2))


def mistral(window=20):
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    config = transformers.MistralConfig(num_hidden_layers=1, vocab_size=100, sliding_window=window, **sizes)
    return gentle(lossless(transformers.MistralForCausalLM(config)))


def gentle(model):
    """Small weights, so that a code that rounds the other way does not grow into another result."""
    for weight in model.parameters():
        weight /= 4 if weight.dim() == 2 else 1
    model.generation_config.eos_token_id = None
    return model


def padded_batch():
    tokens = torch.randint(3, 100, (3, 9))
    return {"input_ids": tokens, "attention_mask": (torch.arange(9) >= torch.tensor([[0], [4], [8]])).long()}


def assert_generates_alike(model, cache, expected_from, inputs, **settings):
    expected = expected_from.generate(
        **inputs, past_key_values=Rounding(model.config, cache.layers[0].codes), **settings
    )
    actual = model.generate(**inputs, past_key_values=cache, **settings)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits, atol=1e-2 if cache.layers[0].codes else 1e-4)


COVERING = [(llama, "int8", None), (llama, None, 200), (mistral, "fp8", None), (mistral, "int8", 200)]


@pytest.mark.parametrize(
    ("make", "dtype", "length"),
    [
        pytest.param(*case, marks=[] if case in COVERING else pytest.mark.slow)
        for case in itertools.product([llama, mistral], ["int8", "fp8", None], [None, 200])
    ],
)
def test_without_the_backend_through_growth_and_sliding(make, dtype, length):
    model = make()
    cache = KVCache(model.config, dtype, length)
    assert_generates_alike(model, cache, model, padded_batch(), max_new_tokens=140, **GREEDY)
    assert cache.get_seq_length() == 148 and bool(cache.layers[0].dropped) == (make is mistral)


@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_beam_search_and_speculation(settings):
    model = llama()
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8] * 3])}
    assert_generates_alike(
        model, KVCache(model.config), model, inputs, max_new_tokens=12, **settings, **GREEDY
    )


@pytest.mark.parametrize(("make", "dtype", "length"), [(llama, "int8", None), (mistral, "fp8", 200)])
def test_compiled_with_no_graph_break(make, dtype, length):
    model = make()
    eager = copy.deepcopy(model)
    model.compile(backend="qcompile", options=EXACT, fullgraph=True)
    assert_generates_alike(
        model,
        KVCache(model.config, dtype, length),
        eager,
        padded_batch(),
        max_new_tokens=300 if length is None else 140,
        **GREEDY,
    )
    assert graph_count() <= 3
    assert set(qcompile.report(model).attention.values()) == {
        f"{dtype} keys and values, 64 deep, in groups of 2"
    }


@pytest.mark.slow
def test_bare_compiled_steps_grow_it_too():
    model = mistral(window=None)
    run = torch.compile(model, backend="qcompile", options=EXACT, fullgraph=True)
    cache, expected = KVCache(model.config), Rounding(model.config, "int8")
    (
        model(prompt := torch.randint(100, (1, 85)), past_key_values=cache),
        model(prompt, past_key_values=expected),
    )
    for tokens in torch.randint(100, (4, 1, 20)):
        assert_close(
            run(tokens, past_key_values=cache).logits, model(tokens, past_key_values=expected).logits, 1e-2
        )
    assert cache.layers[0].buffers[0].shape[2] > 128


def test_under_emulation_decoding_runs_the_triton_kernel():
    model = mistral(window=None)
    cache, expected = KVCache(model.config, "int8", 40), Rounding(model.config, "int8")
    (
        model(prompt := torch.randint(100, (1, 9)), past_key_values=cache),
        model(prompt, past_key_values=expected),
    )
    run = torch.compile(
        model, backend="qcompile", options={"emulate": "sm_90", "exclude": "*"}, fullgraph=True
    )
    assert_close(
        run(prompt[:, :1], past_key_values=cache).logits,
        model(prompt[:, :1], past_key_values=expected).logits,
        1e-2,
    )
    assert [name[:18] for name in qcompile.report(model).attention] == ["qcompile_attention"]


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_running_past_a_fixed_length_is_an_error_that_loses_nothing(is_compiled):
    model = mistral(window=None)
    cache, token = KVCache(model.config, max_cache_len=3), torch.tensor([[7]])
    run = torch.compile(model, backend="qcompile", options=EXACT) if is_compiled else model
    for _ in range(3):
        run(token, past_key_values=cache)
    keys = cache.layers[0].keys
    with pytest.raises(ValueError, match="is for 3 tokens and would need 4"):
        run(token, past_key_values=cache)
    assert cache.get_seq_length() == 3 and torch.equal(cache.layers[0].keys, keys)


def test_crop_and_reset():
    model, tokens = llama(), torch.randint(100, (2, 12))
    cache = KVCache(model.config)
    expected = model(tokens, past_key_values=cache).logits
    for crop, length in ((-3, 9), (5, 5), (0, 12)):
        cache.crop(crop)
        assert cache.get_seq_length() == length
        if length < 12:
            assert_close(model(tokens[:, length:], past_key_values=cache).logits, expected[:, length:], 1e-2)
    cache.reset()
    assert torch.equal(model(tokens, past_key_values=cache).logits, expected)


def test_a_crop_behind_the_sliding_window_is_refused():
    model = mistral()
    cache = KVCache(model.config)
    for _ in range(3):
        model(torch.randint(100, (1, 50)), past_key_values=cache)
    cache.crop(-50)
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-1)


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_it_holds_a_byte_a_value_and_moves_them_seldom(dtype):
    cache, heads, moves = KVCache(llama().config, dtype), torch.randn(1, 2, 16, 64), 0
    for _ in range(256):
        before = cache.layers[0].buffers
        cache.update(heads, heads, 0)
        moves += cache.layers[0].buffers is not before
    assert moves < 10 and cache.nbytes == 2 * 2 * (64 + 2) * cache.get_mask_sizes(0, 0)[0] < 1.55 * 4096 * 264


@pytest.mark.parametrize(("dtype", "error"), [("int8", 1 / 250), ("fp8", 1 / 16)])
def test_heads_of_any_size_are_rounded_within_half_a_step(dtype, error):
    heads = torch.randn(7, 64) * torch.tensor([0, 1e-20, 1e-3, 1, 50, 6e4, 1e30])[:, None]
    difference = dequantize_heads(*quantize_heads(heads, dtype), torch.float32) - heads
    assert (difference.abs() <= error * heads.abs().amax(-1, keepdim=True)).all()


def test_bad_arguments():
    model = llama()
    with pytest.raises(ValueError, match="use 'int8', 'fp8' or None"):
        KVCache(model.config, "int4")
    with pytest.raises(ValueError, match="positive number"):
        KVCache(model.config, max_cache_len=0)
    cache = KVCache(model.config)
    model(torch.ones(2, 3, dtype=torch.long), past_key_values=cache)
    with pytest.raises(ValueError, match="holds 2 sequences and was given 1"):
        model(torch.ones(1, 3, dtype=torch.long), past_key_values=cache)
    model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ValueError, match="attn_implementation='sdpa'"):
        KVCache(model.config)
