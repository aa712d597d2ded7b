import threading

import pytest
import torch
import transformers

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
