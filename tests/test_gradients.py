import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support import EXACT, WIDTH, Layers, assert_close, compiled, schemes

refusal = pytest.raises(RuntimeError, match="qcompile is for inference and computes no gradients")


@pytest.fixture(autouse=True)
def grad_mode(fresh_compiler):
    with torch.enable_grad():
        yield


@pytest.mark.parametrize("frozen", [False, True])
def test_forward_works_and_backward_refuses(frozen):
    model = Layers(lambda m, x: (m.a(x).relu(), x.detach() + 1)).requires_grad_(not frozen)
    x = torch.randn(3, WIDTH, requires_grad=frozen)
    y, constant = compiled(model, **EXACT)(x)
    assert_close(y, model(x)[0])
    assert y.requires_grad and not constant.requires_grad and torch.is_grad_enabled()
    with refusal:
        y.mul_(2).sum().backward()


def test_nothing_needs_gradients_if_nothing_did_before():
    model = Layers(lambda m, x: m.a(x)).requires_grad_(False)
    assert not compiled(model, **EXACT)(torch.randn(3, WIDTH)).requires_grad


def test_a_no_grad_block_inside_the_model():
    def forward(m, x):
        with torch.no_grad():
            frozen = m.a(x)
        return frozen, m.b(frozen)

    model, x = Layers(forward), torch.randn(3, WIDTH)
    frozen, y = compiled(model, **EXACT)(x)
    assert_close((frozen, y), model(x))
    assert not frozen.requires_grad and torch.is_grad_enabled()
    with refusal:
        y.sum().backward()


def test_a_cache_that_the_model_fills_refuses_too():
    def forward(m, x, cache):
        cache[:3] = m.a(x)

    cache = torch.zeros(5, WIDTH)
    compiled(Layers(forward), **EXACT)(torch.randn(3, WIDTH), cache)
    assert cache[:3].all()
    with refusal:
        cache.sum().backward()


def test_inference_mode():
    model, x = Layers(lambda m, x: m.a(x)), torch.randn(3, WIDTH)
    run = compiled(model, **EXACT)
    with torch.inference_mode():
        assert_close(run(x), model(x))
    assert_close(run(x), model(x))


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev])
def test_gradients_within_the_model_are_refused_unless_left_uncompiled(transform):
    def slope(m, x):
        return transform(lambda row: m.b(row).square().sum())(x)

    x = torch.randn(3, WIDTH)
    with refusal:
        compiled(Layers(lambda m, x: slope(m, m.a(x))), **EXACT)(x)
    uncompiled = torch.compiler.disable(slope)
    model = Layers(lambda m, x: uncompiled(m, m.a(x)))
    assert_close(compiled(model, **EXACT)(x), model(x), atol=1e-3)


def test_layers_within_activation_checkpoints_are_quantized():
    def block(m, x, factor):
        either = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return checkpoint(m.b, either, use_reentrant=False) * factor, m.a(x).relu()

    model = Layers(lambda m, x: torch.add(*checkpoint(block, m, x, 2, use_reentrant=False)))
    fast = compiled(model, **EXACT)
    for rows in (3, 5):
        x = torch.randn(rows, WIDTH)
        with torch.no_grad():
            assert_close(fast(x), model(x))
    assert schemes(model)["a"] == schemes(model)["b"] == "int8"
    with refusal:
        fast(x).sum().backward()
