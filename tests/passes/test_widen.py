import pytest
import torch
from torch.nn import functional

from qcompile import _torch, ir
from qcompile.passes import widen
from tests.support import EXACT, WIDTH, Layers, assert_close, graph_count, stages

OPS = ("conv1d", "conv2d", "conv_transpose1d", "linear", "matmul", "baddbmm", "einsum")


@pytest.fixture(autouse=True)
def cpu_without_16_bit_products(monkeypatch):
    monkeypatch.setattr(_torch, "lacks_cpu_products", lambda dtype: dtype.itemsize == 2)


def kernel(m, *shape):
    return m.vector[: torch.Size(shape).numel()].view(shape) / 8


def written_through(m, x):
    torch.einsum("bij->bji", y := x * 2).zero_()
    return y


def under_autocast(m, x):
    with torch.autocast("cpu", torch.float16):
        return x @ x.mT / WIDTH


WIDENED = {
    "convolution": lambda m, x: functional.conv1d(x, kernel(m, 4, 16, 3), m.vector[:4], padding=1),
    "channels last": lambda m, x: functional.conv2d(
        x.view(2, 16, 16, 16).permute(0, 3, 1, 2), kernel(m, 16, 1, 3, 3), groups=16
    ),
    "transposed convolution": lambda m, x: functional.conv_transpose1d(x, kernel(m, 16, 2, 3), stride=2),
    "small layer": lambda m, x: functional.linear(x, weight=m.b.weight[:8]),
    "scores": lambda m, x: (x @ x.mT).view(-1) / WIDTH,
    "method": lambda m, x: x[..., :16].baddbmm(x, x.mT, alpha=1 / WIDTH),
    "einsum": lambda m, x: torch.einsum("bik,bjk->jbi", x, x / WIDTH),
}
LEFT = {
    "one row": lambda m, x: functional.linear(x[0, :1], m.b.weight[:8]),
    "a view": written_through,
    "autocast": under_autocast,
}


def dtypes_of_products(graph):
    return [ir.value(node).dtype for node in graph.nodes if ir.op_name(node) in OPS]


@pytest.mark.parametrize("case", WIDENED | LEFT)
def test_what_stays_in_float_runs_in_fp32(case):
    model, x = Layers((WIDENED | LEFT)[case]).bfloat16(), torch.randn(2, 16, WIDTH).bfloat16()
    results, graph = stages(model, x)
    (dtype,) = dtypes_of_products(graph)
    assert (dtype == torch.float32) == (case in WIDENED)
    assert_close(results["fuse"], expected := model(x), atol=0.02)
    assert results["fuse"].stride() == expected.stride()


def test_a_large_weight_is_not_copied(monkeypatch):
    monkeypatch.setattr(widen, "_MOST_COPIED_VALUES", WIDTH * WIDTH - 1)
    model, x = Layers(lambda m, x: m.b(x)).bfloat16(), torch.randn(16, WIDTH).bfloat16()
    _, graph = stages(model, x, options={"exclude": ["b"]})
    assert dtypes_of_products(graph) == [torch.bfloat16]


def test_one_graph_serves_all_lengths():
    model = Layers(lambda m, x: (y := m.a(x)) @ y.mT / WIDTH).half()
    run = torch.compile(model, backend="qcompile", options=EXACT, dynamic=True)
    for rows in (20, 3):
        x = torch.randn(2, rows, WIDTH).half()
        assert_close(run(x), model(x), atol=0.01)
    assert graph_count() == 1
