import threading

import pytest
import torch
import transformers
from torch import nn

import qcompile
from qcompile._torch import replay
from qcompile.hf import KVCache
from tests.support import EXACT, Layers, assert_close, compiled, tiny_llama

CALLS = replay.CALLS_BEFORE_RECORDING + 3


@pytest.fixture
def recorded(monkeypatch):
    """The replays that have been made."""
    made, record = [], replay._record
    monkeypatch.setattr(replay, "_record", lambda *arguments: made.append(record(*arguments)) or made[-1])
    return made


def test_the_steps_of_a_cut_model_with_a_counting_cache(recorded):
    model, tokens = tiny_llama(layers=4, num_key_value_heads=2), torch.randint(500, (2, 2 + CALLS))
    cache, own = KVCache(model.config, None, 40), transformers.DynamicCache()
    run = compiled(model, **EXACT)
    steps = [run(token.clone(), past_key_values=cache).logits for token in tokens.split(1, 1)]
    assert_close(torch.cat(steps, 1), model(tokens, past_key_values=own).logits, atol=2e-3)
    assert len(recorded) == 1 and recorded[0] and cache.get_seq_length() == 2 + CALLS


def test_the_steps_with_a_growing_cache_share_one_replay(recorded):
    model, tokens = tiny_llama(layers=4, num_key_value_heads=2), torch.randint(500, (2, 3 + 2 * CALLS))
    run, cache = compiled(model, **EXACT), transformers.DynamicCache()
    steps = [run(token.clone(), past_key_values=cache).logits for token in tokens.split(1, 1)]
    assert_close(torch.cat(steps, 1), model(tokens).logits, atol=2e-3)
    assert len(recorded) == 1 and recorded[0]


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_lookup_in_a_released_table(recorded, weights):
    model = nn.Sequential(nn.Embedding(500, 192), nn.Linear(192, 500))
    model[1].weight, tokens = model[0].weight, torch.randint(500, (1, 1))
    qcompile.release(model, {"rules": {"1": {"weights": weights}}}, tokens)
    run = compiled(model)
    results = [run(tokens) for _ in range(CALLS)]
    assert len(recorded) == 1 and recorded[0] and torch.equal(results[0], results[-1])


def test_sizes_that_vary_and_then_settle(recorded):
    model = Layers(lambda model, x: (model.b(model.a(x)[len(x) // 2 :].cos()), x[1:] @ x.T, -x[len(x) % 3 :]))
    run = torch.compile(model, backend="qcompile", options=EXACT, dynamic=True)
    for rows in [*range(6, 6 + CALLS), *[8] * 2 * CALLS, 9]:
        x = torch.randn(rows, 256)
        assert_close(run(x), model(x), atol=2e-3)
    assert len(recorded) == 2 and all(recorded)


def stateful(model, x, state):
    state += 1
    hidden = model.a(x[1:]).cos()
    return model.b(hidden)[:, 3:] * state, hidden.T @ hidden, x


def test_results_are_new_writes_are_counted_and_sizes_may_change(recorded):
    model, state = Layers(stateful), torch.zeros(())
    run = torch.compile(model, backend="qcompile", options=EXACT, dynamic=True)
    inputs = [torch.randn(rows, 256) for rows in [5] * CALLS + [7] + [9] * CALLS]
    results = [run(x, state) for x in inputs]
    assert len(recorded) == 2 and all(recorded) and state == state._version == len(inputs)
    for count, (x, result) in enumerate(zip(inputs, results, strict=True)):
        assert_close(result, model(x, torch.tensor(float(count))), atol=2e-3)


def test_new_weights_and_several_threads(recorded):
    model = Layers(lambda model, x: model.b(model.a(x).sin()))
    run, failures = compiled(model, **EXACT), []

    @torch.no_grad()
    def work():
        x = torch.randn(3, 256)
        failures.extend(not torch.allclose(run(x), model(x), atol=1e-3) for _ in range(200))

    work()
    model.a.weight.neg_()
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(recorded) == 1 and len(failures) == 1000 and not any(failures)


def test_a_wrapper_that_does_more_than_call_kernels_is_not_replayed(recorded):
    model = Layers(lambda model, x: model.a(x).sort().values + torch.rand(256))
    run, x = compiled(model, **EXACT), torch.randn(3, 256)
    results = [run(x) for _ in range(CALLS)]
    assert not recorded and not torch.equal(*results[-2:])
