"""Each case names the kernels that must result, and every stage's graph must still give eager's numbers."""

import math

import pytest
import torch
from torch.nn import functional as F

from qcompile import epilogue
from qcompile.gemm import qlinear, spec_for
from tests.support import WIDTH, Layers, assert_close, stages

BIASED = "add(y0, t0)"


def check(function, expected, dynamic=False):
    model, x = Layers(function), torch.randn(2, 3, WIDTH)
    results, graph = stages(model, x, dynamic=dynamic)
    for result in results.values():
        assert_close(result, model(x.clone()))
    specs = [spec_for(node.args[3]) for node in graph.nodes if node.target is qlinear]
    assert [" | ".join(epilogue.describe(out.epilogue) for out in spec.outputs) for spec in specs] == expected


def cases(table):
    return pytest.mark.parametrize(("function", "expected"), table.values(), ids=table.keys())


@cases(
    {
        "module": (lambda m, x: m.a(x), [BIASED]),
        "keywords": (lambda m, x: F.linear(input=x, weight=m.matrix, bias=m.vector), [BIASED]),
        "aten": (lambda m, x: torch.ops.aten.linear.default(x, m.matrix), ["y0"]),
        "conv1d": (lambda m, x: torch.addmm(m.vector, x.view(-1, WIDTH), m.matrix).view(x.shape), [BIASED]),
        "addmm onto a matrix": (lambda m, x: x[0].addmm(x[1], m.matrix), [BIASED]),
        "x @ W": (lambda m, x: x @ m.matrix, ["y0"]),
        "x @ W.T": (lambda m, x: x @ m.wide.weight.T + m.wide.bias, [BIASED]),
        "x @ W.mT": (lambda m, x: x @ m.matrix.mT, ["y0"]),
        "mm": (lambda m, x: torch.mm(x[0], m.matrix.t()), ["y0"]),
        "transpose": (lambda m, x: x.matmul(m.matrix.transpose(-1, -2)), ["y0"]),
        "transposed twice": (lambda m, x: F.linear(x, m.matrix.permute(1, 0).t()), ["y0"]),
        "permuted in place": (lambda m, x: x @ m.matrix.permute(0, 1), ["y0"]),
        "cast weight": (lambda m, x: F.linear(x, m.matrix.detach().to(x.dtype)), ["y0"]),
        "one row": (lambda m, x: m.a(x[0, 0]).relu(), [f"relu({BIASED})"]),
        "miss: scaled addmm": (lambda m, x: torch.addmm(m.vector, x[0], m.matrix, beta=2), []),
        "miss: column bias": (lambda m, x: torch.addmm(x[0, :, :1], x[0], m.matrix), []),
        "miss: computed weight": (lambda m, x: F.linear(x, m.matrix * 2), []),
        "miss: two activations": (lambda m, x: x[0] @ x[1].T, []),
        "miss: float64": (lambda m, x: F.linear(x.double(), m.matrix.double()), []),
        "miss: weight written": (lambda m, x: F.linear(x, m.matrix.data.mul_(1)), []),
    }
)
def test_products(function, expected):
    check(function, expected)


def new_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


NEW_GELU = (
    "mul(mul(0.5, y0), add(1.0, tanh(mul(0.7978845608028654, add(y0, mul(0.044715, mul(mul(y0, y0), y0)))))))"
)


def after_b(function):
    return lambda m, x: function(m.b(x))


def doubling(y):
    for _ in range(40):
        y = torch.maximum(y, y)
    return y


@cases(
    {
        "relu": (after_b(F.relu), ["relu(y0)"]),
        "relu in place": (after_b(torch.nn.ReLU(inplace=True)), ["relu(y0)"]),
        "method in place": (after_b(lambda y: y.sigmoid_().mul_(2)), ["mul(sigmoid(y0), 2.0)"]),
        "gelu": (after_b(F.gelu), ["gelu(y0)"]),
        "tanh gelu": (after_b(torch.nn.GELU("tanh")), ["gelu_tanh(y0)"]),
        "spelled gelu": (after_b(new_gelu), [NEW_GELU]),
        "erf gelu": (after_b(lambda y: y * (1 + torch.erf(y / 2))), ["mul(y0, add(1.0, erf(div(y0, 2.0))))"]),
        "silu": (after_b(F.silu), ["silu(y0)"]),
        "squared relu": (after_b(lambda y: F.relu(y).square()), ["mul(relu(y0), relu(y0))"]),
        "leaky": (after_b(lambda y: F.leaky_relu(y, 0.25)), ["leaky_relu(y0, 0.25)"]),
        "clamp": (after_b(lambda y: y.clamp(max=0.5)), ["minimum(y0, 0.5)"]),
        "hardswish": (after_b(F.hardswish), ["mul(y0, div(minimum(maximum(add(y0, 3.0), 0.0), 6.0), 6.0))"]),
        "reversed": (
            after_b(lambda y: 1 - 2 / y.abs().neg().exp()),
            ["sub(1.0, div(2.0, exp(neg(abs(y0)))))"],
        ),
        "alpha": (lambda m, x: torch.sub(m.b(x), x, alpha=2), ["sub(y0, mul(t0, 2.0))"]),
        "eval dropout": (after_b(lambda y: F.dropout(y, 0.5, training=False).tanh()), ["tanh(y0)"]),
        "cast": (after_b(lambda y: y.sign().half().float() * 2), ["y0"]),
        "layer scale": (lambda m, x: x + m.b(x) * m.vector, ["add(t1, mul(y0, t0))"]),
        "miss: also returned": (after_b(lambda y: (y, y.relu())), ["y0"]),
        "miss: reduction": (after_b(lambda y: y.relu() - y.mean(-1, keepdim=True)), ["y0"]),
        "miss: stops at softmax": (after_b(lambda y: y.tanh().softmax(-1) * 2), ["tanh(y0)"]),
        "miss: floor division": (after_b(lambda y: torch.div(y, 1e3, rounding_mode="floor")), ["y0"]),
        "miss: other power": (after_b(lambda y: y.abs() ** 1.5), ["abs(y0)"]),
        "miss: integer result": (after_b(lambda y: (y > 1e3) * 2.0), ["y0"]),
        "miss: splits the columns": (after_b(lambda y: y.view(2, 3, 2, -1).relu()), ["y0"]),
    }
)
def test_activations(function, expected):
    check(function, expected)


def test_a_cast_inside_a_chain_rounds():
    model, x = Layers(after_b(lambda y: y.to(torch.float16).float() * 2)), torch.eye(WIDTH) * 1.0009765625
    results, graph = stages(model, x)
    assert results["fuse"].equal(model(x))
    assert any("mul(to_float16(y0), 2.0)" in node.args[3] for node in graph.nodes if node.target is qlinear)


def test_a_chain_that_doubles_its_tree_is_cut_short():
    _, graph = stages(Layers(after_b(doubling)), torch.randn(2, WIDTH))
    (key,) = (node.args[3] for node in graph.nodes if node.target is qlinear)
    assert "maximum" in key and len(key) < 2000


def added_in_place(m, x):
    y = m.b(x)
    y += x
    return y


def conv1d_pair(m, x):
    gate, up = (torch.addmm(m.vector, x.view(-1, WIDTH), w).view(x.shape) for w in (m.matrix, m.b.weight))
    return F.silu(gate) * up


STRUCTURES = {
    "residual": (lambda m, x: x + m.a(x), ["add(t1, add(y0, t0))"]),
    "residual in place": (added_in_place, ["add(y0, t0)"]),
    "sum of two": (lambda m, x: m.b(x) + m.b(x.flip(0)), ["y0", "add(t0, y0)"]),
    "swiglu": (lambda m, x: F.silu(m.b(x)) * m.a(x), ["mul(silu(y0), add(y1, t0))"]),
    "geglu": (lambda m, x: m.a(x) * F.gelu(m.b(x)), ["mul(add(y0, t0), gelu(y1))"]),
    "conv1d pair": (conv1d_pair, ["mul(silu(add(y0, t0)), add(y1, t0))"]),
    "siblings": (
        lambda m, x: (m.b(x).mT.sum(), m.wide(x), m.c(x).relu()),
        ["y0 | add(y1, t0) | relu(add(y2, t1))"],
    ),
    "pair among siblings": (
        lambda m, x: (lambda g, w, u: (g.relu() * u, w))(m.b(x), m.wide(x), m.a(x)),
        ["mul(relu(y0), add(y2, t0)) | add(y1, t1)"],
    ),
    "miss: broadcast residual": (lambda m, x: m.b(x) + x[:, :1], ["y0"]),
    "miss: broadcast result": (lambda m, x: m.b(x[:1]) + x, ["y0"]),
    "miss: gate of another input": (lambda m, x: F.silu(m.b(x)) * m.b(x + 1), ["silu(y0)", "mul(t0, y0)"]),
    "miss: gate also returned": (lambda m, x: (lambda g: (g * m.a(x), g))(m.b(x)), ["y0 | add(y1, t0)"]),
    "miss: residual from a sibling": (lambda m, x: m.b(x).flip(0) + m.a(x), ["y0 | add(y1, t0)"]),
    "miss: bias from a sibling": (lambda m, x: F.linear(x, m.matrix, m.b(x)[0, 0]), ["y0", BIASED]),
}


@cases(STRUCTURES)
def test_structures(function, expected):
    check(function, expected)


@cases({name: STRUCTURES[name] for name in ("residual", "swiglu", "conv1d pair", "siblings")})
def test_structures_with_symbolic_sizes(function, expected):
    check(function, expected, dynamic=True)


def input_written_between(m, x):
    first = m.b(x)
    x.add_(1)
    return first * m.b(x)


def input_written_before_residual(m, x):
    y = m.b(x)
    x[0] = 5
    return y + x


def written_through_a_view(m, x):
    y = m.b(x)
    row = y[0]
    y.relu_()
    return row + 1


def residual_is_the_input(m, x):
    x += m.b(x)
    return x


def strided_residual(m, x):
    return (x.transpose(0, 1).contiguous().transpose(0, 1) + m.b(x)).transpose(0, 1).view(-1)


@cases(
    {
        function.__name__: (function, expected)
        for function, expected in [
            (input_written_between, ["y0", "mul(t0, y0)"]),
            (input_written_before_residual, ["y0"]),
            (written_through_a_view, ["y0"]),
            (residual_is_the_input, ["y0"]),
            (strided_residual, ["y0"]),
        ]
    }
)
def test_writes_and_strides_keep_their_meaning(function, expected):
    check(function, expected)
