import pytest
import torch
from torch.nn import functional

from qcompile.gemm import qlinear
from tests.support import EXACT, WIDTH, Layers, assert_close, graph_count, stages, tiny_llama

BATCH, TOKENS = 3, 5
ALL = BATCH * TOKENS


def block(m, x):
    y = x + m.a(x.tanh())
    normed = y * (y.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * m.vector
    return functional.layer_norm(y + m.c(functional.silu(m.b(normed))), (WIDTH,))


def changed_meanwhile(m, x):
    y = m.a(x)
    x.mul_(2)
    return (y + x)[:, 0]


def also_returned(m, x):
    y = m.a(x)
    return m.b(y.relu())[:, 0], y


CASES = {
    "last token": (lambda m, x: block(m, x)[:, -1:, :], [BATCH] * 3),
    "first token": (lambda m, x: block(m, x)[:, 0], [BATCH] * 3),
    "after an ellipsis": (lambda m, x: m.wide(m.a(x)[..., -1, :]), [BATCH] * 2),
    "two tokens": (lambda m, x: m.a(x)[:, -2:], [2 * BATCH]),
    "one sequence": (lambda m, x: m.a(x)[1], [TOKENS]),
    "broadcast operands": (lambda m, x: (m.a(x.tanh()) * x[0] + x[:, :1] + x[0, :, :1])[:, 3], [BATCH]),
    "an earlier result is read whole": (also_returned, [ALL, BATCH]),
    "columns": (lambda m, x: m.a(x)[..., :4], [ALL]),
    "a new axis": (lambda m, x: m.a(x)[None, 0], [ALL]),
    "a mean over tokens": (lambda m, x: ((y := m.a(x)) - y.mean(1, keepdim=True))[:, 0], [ALL]),
    "a norm over tokens": (lambda m, x: functional.layer_norm(m.a(x), (TOKENS, WIDTH))[:, 0], [ALL]),
    "a running sum": (lambda m, x: m.a(x).cumsum(1)[:, -1], [ALL]),
    "a sibling is read whole": (lambda m, x: (m.a(x)[:, 0], m.b(x)), [ALL]),
    "the input changes": (changed_meanwhile, [ALL]),
    "a view follows": (lambda m, x: m.a(x)[:, 0].as_strided((2, 2), (WIDTH, 1)), [ALL]),
}


def rows(graph):
    return [node.meta["rows"] for node in graph.nodes if node.target is qlinear]


@pytest.mark.parametrize("case", CASES)
def test_products_run_on_the_rows_that_are_read(case):
    function, expected_rows = CASES[case]
    model, x = Layers(function), torch.randn(BATCH, TOKENS, WIDTH)
    results, graph = stages(model, x)
    assert rows(graph) == expected_rows
    for result in results.values():
        assert_close(result, model(x.clone()))


def test_a_weight_with_as_many_rows_as_the_input_stays_whole():
    model, x = Layers(lambda m, x: m.a(x)[0]), torch.randn(WIDTH, WIDTH)
    results, graph = stages(model, x)
    assert rows(graph) == [1]
    assert_close(results["fuse"], model(x))


def test_one_graph_serves_all_lengths():
    model = Layers(lambda m, x: m.wide(block(m, x)[:, -1]))
    run = torch.compile(model, backend="qcompile", options=EXACT, dynamic=True)
    for shape in ((2, 7), (3, 20)):
        x = torch.randn(*shape, WIDTH)
        assert_close(run(x), model(x))
    assert graph_count() == 1
    torch.compiler.reset()
    assert rows(stages(model, x, dynamic=True)[1]) == [3] * 4


def test_the_last_mlp_of_a_prompt_takes_one_token():
    model, tokens = tiny_llama(layers=2), torch.randint(500, (1, 9))
    last = Layers(lambda m, tokens: m.llama(tokens, logits_to_keep=1, use_cache=False).logits)
    last.llama = model
    results, graph = stages(last, tokens)
    assert rows(graph) == [9] * 5 + [1] * 4
    assert_close(results["fuse"], last(tokens), atol=1e-3)
