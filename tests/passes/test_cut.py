import json

import pytest
import torch
import transformers
from torch import nn

from qcompile.recipes import resolve
from tests.support import (
    EXACT,
    WIDTH,
    assert_close,
    compiled,
    graph_count,
    lossless,
    schemes,
    specified,
    tiny_llama,
)


def pieces(dump):
    """For each graph, how many times Inductor ran."""
    return [len(list(folder.glob("inductor_*.py"))) for folder in sorted(dump.iterdir())]


@pytest.mark.parametrize("cache", ["dynamic", pytest.param("static", marks=pytest.mark.slow)])
def test_layers_compile_once_in_every_graph_of_generate(cache, tmp_path):
    model = tiny_llama(layers=5, num_key_value_heads=2)
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    prompt = torch.randint(3, 500, (1, 7))
    expected = model.generate(prompt, **settings).logits
    model.compile(backend="qcompile", options={**EXACT, "dump": str(tmp_path)})
    assert_close(model.generate(prompt, **settings).logits, expected, atol=2e-3)
    assert len(pieces(tmp_path)) >= 2 and set(pieces(tmp_path)) == {3}
    assert list(schemes(model).values()).count("int8") == 5 * 5 + 1  # k and v are too small


def test_layers_compile_once_when_everything_is_symbolic(tmp_path):
    config = transformers.GPT2Config(
        n_embd=WIDTH, n_layer=4, n_head=4, vocab_size=50, bos_token_id=0, eos_token_id=0
    )
    model = lossless(transformers.GPT2Model(config))
    run = torch.compile(model, backend="qcompile", options={**EXACT, "dump": str(tmp_path)}, dynamic=True)
    for shape in ((2, 5), (3, 9)):
        tokens = torch.randint(50, shape)
        assert_close(run(tokens).last_hidden_state, model(tokens).last_hidden_state, atol=1e-3)
    assert graph_count() == 1 and max(pieces(tmp_path)) <= 3 and list(tmp_path.glob("*/piece_1.py"))
    layers = json.loads(next(tmp_path.glob("*/report.json")).read_text())["layers"]
    assert all("tanh" in layer["fused"] for layer in layers if layer["name"].endswith("c_fc"))


class Block(nn.Module):
    """Large enough to be a piece. `gain` is a constant in the graph."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.linear, self.gain = nn.Linear(WIDTH, WIDTH), gain

    def forward(self, x):
        x = self.linear(x)
        for _ in range(12):
            x = x.flip(-1).sin()
        return x * self.gain


def test_a_rule_or_a_constant_sets_one_layer_apart(tmp_path):
    model = lossless(nn.Sequential(*(Block(2.0 if index == 2 else 1.0) for index in range(9))))
    x = expected = torch.randn(3, WIDTH)
    int4 = resolve({**EXACT, "weights": "int4"}, is_gpu=False, has_fp8=True)
    for index, block in enumerate(model):
        hook = block.linear.register_forward_hook(
            lambda m, args, y, i=index: specified(m, *args, int4) if i == 5 else y
        )
        expected = block(expected)
        hook.remove()
    run = compiled(model, **EXACT, rules={"5": {"weights": "int4"}}, dump=str(tmp_path))
    assert_close(run(x), expected, atol=1e-3)
    assert pieces(tmp_path)[0] <= 4


def test_a_write_that_another_input_must_see_keeps_the_graph_whole(tmp_path):
    model = lossless(nn.Sequential(*(Block() for _ in range(5))))

    def function(x, state):
        alias = state[0]
        for block in model:
            x = block(x)
            state.add_(1)
            x = x + alias
        return x

    x, state = torch.randn(3, WIDTH), torch.zeros(2, WIDTH)
    assert_close(
        compiled(function, **EXACT, dump=str(tmp_path))(x, state), function(x, torch.zeros(2, WIDTH)), 1e-3
    )
    assert pieces(tmp_path) == [1] and (state == 5).all()


def test_an_autocast_region_is_not_cut():
    model = lossless(nn.Sequential(*(Block() for _ in range(5))))

    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x) @ x.T

    assert compiled(function, **EXACT)(torch.randn(3, WIDTH)).dtype == torch.bfloat16
