"""Whatever happens to a weight, the next call uses it as it is then."""

import copy
import gc
import io
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import qcompile
from qcompile.recipes import resolve
from qcompile.weights import logical, store, watch
from tests.support import WIDTH, SwiGLU, assert_close, compiled, graph_count, schemes, specified, tiny_llama
from tests.test_plan import Tied

RECIPE = resolve({}, is_gpu=False, has_fp8=True)


def other_state(model):
    return {name: torch.randn_like(tensor) for name, tensor in model.state_dict().items()}


CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict(other_state(m)),
    "assign": lambda m: m.load_state_dict(other_state(m), assign=True),
    "mul_": lambda m: m.weight.mul_(-2),
    "data =": lambda m: setattr(m.weight, "data", torch.randn_like(m.weight)),
    "data +=": lambda m: setattr(m.weight, "data", m.weight.data.__iadd__(0.5)),
    "data.copy_": lambda m: m.weight.data.copy_(torch.randn_like(m.weight)),
    "one row": lambda m: m.weight.data.__setitem__(3, 0),
    "out=": lambda m: torch.neg(m.weight, out=m.weight.data),
    "transposed": lambda m: setattr(m.weight, "data", m.weight.data.t()),
    "round trip": lambda m: m.bfloat16().float(),
    "to": lambda m: m.to(torch.bfloat16),
}


def check(run, layer):
    x = torch.randn(3, WIDTH).to(layer.weight.dtype)
    assert_close(
        run(x), specified(layer, x, RECIPE), atol=2e-5 * max(1, 16 * float(layer.weight.abs().max()))
    )


@pytest.fixture
def work(monkeypatch):
    """Counts the expensive steps."""
    counts = {"quantize": 0, "_checksum": 0}
    for module, name in ((logical, "quantize"), (watch, "_checksum")):

        def counted(*arguments, name=name, original=getattr(module, name)):  # noqa: B008
            counts[name] += 1
            return original(*arguments)

        monkeypatch.setattr(module, name, counted)
    return counts


def pretrained_layer(folder):
    tiny_llama(layers=1).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder).model.layers[0].self_attn.q_proj


def numpy_layer(_):
    layer = nn.Linear(WIDTH, WIDTH)
    layer.weight.data = torch.from_numpy(np.array(layer.weight.data.numpy()))
    return layer


ORIGINS = {
    "constructed": lambda _: nn.Linear(WIDTH, WIDTH),
    "from_pretrained": pretrained_layer,
    "numpy": numpy_layer,
    "shared memory": lambda _: nn.Linear(WIDTH, WIDTH).share_memory(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES.keys())
@pytest.mark.parametrize("origin", ORIGINS.values(), ids=ORIGINS.keys())
def test_changes_are_noticed(origin, change, tmp_path):
    layer = origin(tmp_path)
    run = compiled(layer)
    for _ in range(2):
        check(run, layer)
        change(layer)
    check(run, layer)


@pytest.mark.parametrize("origin", ["constructed", "from_pretrained"])
def test_a_single_value_is_noticed(origin, tmp_path):
    layer = ORIGINS[origin](tmp_path)
    run = compiled(layer)
    check(run, layer)
    layer.weight.data[5, 100] = 3
    check(run, layer)


def test_a_model_built_in_inference_mode():
    with torch.inference_mode():
        layer = nn.Linear(WIDTH, WIDTH)
        run = compiled(layer)
        check(run, layer)
        layer.weight[3] = 0
        check(run, layer)


def test_instances_share_a_graph_and_keep_their_own_weights(work):
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(12)]
    for _ in range(2):
        for layer in layers:
            check(compiled(layer), layer)
    assert graph_count() == 1 and work == {"quantize": 12, "_checksum": 12}


def test_a_change_that_one_graph_noticed_reaches_the_others():
    layer = nn.Linear(WIDTH, WIDTH)
    run, one_row = compiled(layer), torch.randn(WIDTH)
    run(one_row), check(run, layer)
    layer.weight.data.neg_()
    run(one_row), check(run, layer)


def test_weights_in_one_flat_buffer(work):
    layer, flat = nn.Linear(WIDTH, WIDTH), torch.randn(2 * WIDTH + 1, WIDTH) / 16
    layer.weight.data, layer.bias.data = flat[:WIDTH], flat[-1]
    run = compiled(layer)
    for _ in range(3):
        check(run, layer)
    assert work["_checksum"] == 1
    layer.weight.data = flat[WIDTH:-1]
    check(run, layer)
    flat.mul_(2)
    check(run, layer)


def test_a_cast_is_noticed_when_the_inputs_are_tokens():
    model, tokens = Tied(), torch.arange(5)
    run = compiled(model)
    run(tokens), run(tokens)
    model.to(torch.bfloat16)
    rows, logits = run(tokens)
    assert rows.equal(model(tokens)[0]) and logits.dtype == torch.bfloat16


@pytest.mark.parametrize("graph_break", [False, True])
def test_a_tied_table_is_not_read_again_on_every_call_yet_stays_current(graph_break, work):
    model, tokens = Tied(graph_break), torch.arange(5)
    run = compiled(model)
    _, before = run(tokens)
    run(tokens)
    settled = dict(work)
    for _ in range(3):
        run(tokens)
    assert work == settled
    model.embed.weight.data.mul_(2)
    rows, after = run(tokens)
    assert rows.equal(model(tokens)[0]) and after.equal(4 * before)


def test_only_what_changed_is_packed_again(work):
    model, x = SwiGLU(), torch.randn(3, WIDTH)
    run = compiled(model)
    run(x)
    torch.save(copy.deepcopy(model).state_dict() | model.state_dict(), io.BytesIO())
    run(x)
    assert work["quantize"] == 2
    model.down.weight = nn.Parameter(-model.down.weight)
    run(x)
    assert work["quantize"] == 3


def test_refresh_catches_a_write_from_outside_torch(work):
    layer = nn.Linear(WIDTH, WIDTH)
    outside = layer.weight.data.numpy()
    run = compiled(layer)
    check(run, layer)
    outside[5, 100] = 3
    qcompile.refresh(run)
    assert work["quantize"] == 2
    check(run, layer)


@pytest.mark.parametrize("ending", ["model dies", "model is cast", "compiler is reset"])
def test_packed_weights_are_freed(ending):
    model, others = SwiGLU(), set(store._entries)
    compiled(model)(torch.randn(3, WIDTH))
    alive = [weakref.ref(store._entries[key].pack.tensors[0]) for key in store._entries.keys() - others]
    assert len(alive) == 2
    if ending == "model dies":
        alive.append(weakref.ref(model.up.weight))
        del model
    elif ending == "model is cast":
        alive.append(weakref.ref(model.up.weight.untyped_storage()))
        model.half()
    else:
        torch.compiler.reset()
    gc.collect()
    assert not any(reference() is not None for reference in alive)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_weight_that_is_not_finite_is_refused_by_name(bad, weights):
    model = SwiGLU()
    model.up.weight[7, 7] = bad
    with pytest.raises(Exception, match="The weight of 'up' holds NaN or infinity"):
        compiled(model, weights=weights)(torch.randn(3, WIDTH))


def test_lora_adapters_are_swapped_and_merged():
    import peft

    settings = peft.LoraConfig(r=8, target_modules=["gate", "up", "down"], init_lora_weights=False)
    model, x = peft.get_peft_model(SwiGLU(), settings).eval(), torch.randn(3, WIDTH)
    run, seen = compiled(model), []

    def check(graphs):
        expected = model(x) - x
        assert 0 < (run(x) - x - expected).norm() < 0.03 * expected.norm()
        bases = [scheme for name, scheme in schemes(model).items() if "lora" not in name]
        assert bases == ["int8 x int8/g128"] * 3 and graph_count() == graphs
        seen.append(expected)

    check(graphs=1)
    other = {name: weight.flip(0) for name, weight in peft.get_peft_model_state_dict(model).items()}
    peft.set_peft_model_state_dict(model, other)
    check(graphs=1)
    model.merge_adapter()
    check(graphs=2)
    model.unmerge_adapter()
    check(graphs=2)
    model.add_adapter("second", settings)
    model.eval().set_adapter("second")
    check(graphs=3)
    model = model.merge_and_unload()
    run = compiled(model)
    check(graphs=4)
    assert all((seen[a] - seen[b]).norm() > 0.2 * seen[a].norm() for a, b in ((0, 1), (1, 4)))
