import json
import os

import pytest
import torch
import transformers

import qcompile
from qcompile.hf import KVCache, QCompileConfig
from tests.checkpoints.support import INT4, assert_same_values, empty
from tests.support import WIDTH, assert_close, output_of, schemes, start_python, tiny_llama

Auto = transformers.AutoModelForCausalLM
GREEDY = {
    "max_new_tokens": 4,
    "min_new_tokens": 4,
    "do_sample": False,
    "return_dict_in_generate": True,
    "output_logits": True,
}


@pytest.fixture
def folder(tmp_path):
    tiny_llama(layers=1, tie_word_embeddings=True).save_pretrained(tmp_path / "float")
    return tmp_path / "float"


def cache_of(output):
    return output.get("cache", output.get("past_key_values"))


def test_it_quantizes_as_it_loads_and_generates_compiled(folder):
    options = {**INT4, "exclude": ["*.o_proj"]}
    model = Auto.from_pretrained(folder, quantization_config=QCompileConfig(**options, kv_cache="int8"))
    qcompile.release(expected := Auto.from_pretrained(folder), options)
    assert_same_values(model, expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight

    cache = cache_of(model.generate(torch.tensor([[5, 6, 7]]), **GREEDY))
    report = qcompile.report(model)
    assert isinstance(cache, KVCache) and set(report.attention.values()) == {"int8 keys and values, 64 deep"}
    assert [layer.name for layer in report.layers if layer.float_bytes or not layer.kernels] == [
        "model.layers.0.self_attn.o_proj"
    ]

    model.generation_config.compile_config = transformers.CompileConfig()
    model.generation_config.compile_config._compile_all_devices = True  # as on CUDA
    assert not model._valid_auto_compile_criteria(
        {"cache": cache, "past_key_values": cache}, model.generation_config
    )
    with torch.compiler.set_stance("force_eager"):
        assert (
            type(cache_of(model.generate(torch.tensor([[5]]), cache_implementation="static", **GREEDY)))
            is transformers.StaticCache
        )


def test_save_pretrained_round_trips_and_cannot_be_misread(folder, tmp_path):
    config = QCompileConfig(**INT4, exclude=["*.o_proj"], kv_cache="fp8", inductor={"size_asserts": False})
    model = Auto.from_pretrained(folder, quantization_config=config)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    code = f"import transformers; transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})"
    without_qcompile = start_python(code, os.environ)

    loaded, info = Auto.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values()) and schemes(loaded) == schemes(model)
    assert (
        loaded.config.quantization_config.kv_cache == "fp8"
        and loaded.lm_head.weight is loaded.model.embed_tokens.weight
    )
    assert_same_values(loaded, model)
    assert_same_values(transformers.AutoModel.from_pretrained(tmp_path), model.model)

    qcompile.load(meta := empty(transformers.LlamaForCausalLM, Auto.from_pretrained(folder).config), tmp_path)
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(meta(torch.tensor([[5, 6]])).logits, model(torch.tensor([[5, 6]])).logits)
    with pytest.raises(AssertionError, match=r"(?s)qcompile.*mismatch"):
        output_of(without_qcompile)


SIZES = {
    "d_model": WIDTH,
    "vocab_size": 60,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
STACKS = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": WIDTH}.items()
}
PAIRS = {
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(num_layers=1, num_heads=4, d_ff=WIDTH, **SIZES)
    ),
    "bart": lambda: transformers.BartForConditionalGeneration(transformers.BartConfig(**SIZES, **STACKS)),
    "whisper": lambda: transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(max_source_positions=16, begin_suppress_tokens=None, **SIZES, **STACKS)
    ),
}


@pytest.mark.parametrize(
    "name", ["t5", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bart", "whisper"))]
)
def test_the_encoder_is_compiled_too_under_its_own_paths(name, tmp_path):
    (original := PAIRS[name]()).save_pretrained(tmp_path)
    config = QCompileConfig(mode="weight_only", rules={"*encoder.*": {"group_size": 64}})
    model = type(original).from_pretrained(tmp_path, quantization_config=config)
    original.eval().load_state_dict(model.state_dict())
    inputs = torch.randn(1, 80, 32) if name == "whisper" else torch.tensor([[5, 6, 7]])
    assert_close(
        model.generate(inputs, **GREEDY)["logits"], original.generate(inputs, **GREEDY)["logits"], atol=2e-3
    )
    layers = [layer for layer in qcompile.report(model).layers if layer.scheme]
    assert len(layers) == 16 and all(layer.kernels and not layer.float_bytes for layer in layers)
    assert all(("/g64" in layer.scheme) == ("encoder." in layer.name) for layer in layers)


def test_calibration_texts_and_a_pipeline(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    config = transformers.GPT2Config(n_embd=WIDTH, n_layer=1, n_head=4, n_positions=64)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    settings = QCompileConfig(**INT4, calibration=["A private remark about the weather. " * 9])
    pipeline = transformers.pipeline(
        "text-generation", str(tmp_path), model_kwargs={"quantization_config": settings}
    )
    assert pipeline("The sky", max_new_tokens=1)[0]["generated_text"].startswith("The sky")
    layers = [layer for layer in qcompile.report(pipeline.model).layers if layer.name.endswith("c_fc")]
    assert layers[0].algorithm == "awq+gptq" and layers[0].kernels and not layers[0].float_bytes
    pipeline.model.save_pretrained(tmp_path / "saved")
    assert "private" not in (tmp_path / "saved/config.json").read_text()


def test_a_tied_head_with_a_bias_round_trips(tmp_path):
    config = transformers.BertConfig(
        hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=1, num_attention_heads=4, vocab_size=300
    )
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    model = transformers.BertForMaskedLM.from_pretrained(tmp_path, quantization_config=QCompileConfig())
    model.save_pretrained(tmp_path / "saved")
    assert_same_values(transformers.BertForMaskedLM.from_pretrained(tmp_path / "saved"), model)


def test_bad_settings(folder):
    for settings, message in (
        ({"wieghts": "int4"}, "use 'weights'"),
        ({"kv_cache": "int4"}, "kv_cache"),
        ({"calibration": "text"}, "list of texts"),
    ):
        with pytest.raises(ValueError, match=message):
            QCompileConfig(**settings)
    with pytest.raises(ValueError, match="is not calibrated"):
        Auto.from_pretrained(folder, quantization_config=QCompileConfig(mode="static"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({**config, "quantization_config": {"quant_method": "qcompile", "options": {"dump": "x"}}})
    )
    with pytest.raises(ValueError, match="may not set the option 'dump'"):
        Auto.from_pretrained(folder)


@pytest.mark.slow
def test_experts_are_quantized_as_they_load_and_round_trip(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=1, num_local_experts=4, vocab_size=500)
    floats, tokens = transformers.MixtralForCausalLM(config).eval(), torch.randint(500, (1, 9))
    floats.save_pretrained(tmp_path / "float")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, expected = load(tmp_path / "float", quantization_config=QCompileConfig()), floats(tokens).logits
    actual = model(tokens).logits
    assert 0 < (actual - expected).norm(dim=-1).median() < 0.05 * expected.norm(dim=-1).median()
    assert model.generate(tokens, max_new_tokens=2, min_new_tokens=2).shape == (1, 11)
    experts = [layer for layer in qcompile.report(model).layers if "experts" in layer.name]
    assert len(experts) == 2 and all(layer.kernels and not layer.float_bytes for layer in experts)
    model.save_pretrained(tmp_path / "saved")
    assert load(tmp_path / "saved")(tokens).logits.equal(actual)
