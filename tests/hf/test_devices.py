"""The ways to run a whole language model, on a GPU. The slow tests take the same steps on a CPU."""

import pytest
import torch
import transformers

import qcompile
from qcompile.hf import QCompileConfig
from tests.checkpoints.support import empty
from tests.support import compiled, tiny_llama

Auto = transformers.AutoModelForCausalLM

pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def llama():
    """With ordinary weights, whose logits a small error does not scatter."""
    return transformers.LlamaForCausalLM(tiny_llama(layers=2, num_key_value_heads=2).config).eval()


def error(actual, expected):
    return float((actual - expected).float().norm() / expected.float().norm())


@pytest.mark.parametrize(
    ("kv_cache", "cuda_graphs", "dtype"),
    [(None, True, torch.bfloat16), ("int8", True, torch.float16), ("fp8", False, torch.bfloat16)],
    ids=str,
)
def test_generating_past_a_growth_of_the_cache(kv_cache, cuda_graphs, dtype, device, tmp_path):
    (exact := llama()).save_pretrained(tmp_path)
    config = QCompileConfig(kv_cache=kv_cache, cuda_graphs=cuda_graphs and device == "cuda")
    model = Auto.from_pretrained(tmp_path, dtype=dtype, device_map=device, quantization_config=config)
    prompts = torch.randint(3, 500, (2, 80))
    how = {"max_new_tokens": 60, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    for _ in range(2):
        output = model.generate(prompts.to(device), do_sample=False, **how)
        expected = exact(output.sequences.cpu()).logits[:, 79:-1]
        assert max(map(error, (step.cpu() for step in output.logits), expected.unbind(1))) < 0.06
    assert qcompile.report(model).attention
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize(
    ("options", "most_error"),
    [({"weights": "int4"}, 0.25), ({"weights": "fp8", "mode": "static"}, 0.15)],
    ids=str,
)
def test_calibrating_releasing_saving_and_loading(options, most_error, device, tmp_path):
    model, tokens = llama().to(device, torch.bfloat16), torch.randint(500, (4, 64), device=device)
    expected = model(tokens, use_cache=False).logits
    qcompile.release(model, qcompile.calibrate(model, [tokens], options), tokens)
    actual = compiled(model)(tokens, use_cache=False).logits
    assert 0.01 < error(actual, expected) < most_error

    qcompile.save(model, tmp_path)
    qcompile.load(loaded := empty(transformers.LlamaForCausalLM, model.config), tmp_path)
    assert error(compiled(loaded.to(device))(tokens, use_cache=False).logits, actual) < 0.02
