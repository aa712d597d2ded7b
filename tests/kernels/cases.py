"""Schemes, epilogues and the comparison with the specification, shared by the tests of every target."""

from functools import partial

import torch
from hypothesis import strategies as st

from qcompile import numerics
from qcompile.algorithms import grids
from qcompile.epilogue import call, operand, product
from qcompile.gemm import GemmSpec, Operand, Output, qlinear
from qcompile.schemes import HEAD, InputFormat, Scheme, WeightFormat

INT8_INPUTS = InputFormat("int8", 128)
FP8_INPUTS = InputFormat("fp8")
NESTED = Scheme(WeightFormat("int4", 32, symmetric=False, column_scaled=True, nested=True), INT8_INPUTS)
STATIC_FP8 = Scheme(WeightFormat("fp8", "tensor"), InputFormat("fp8", "tensor"))

# Between them these take every branch of the templates.
COVERING_SCHEMES = [
    Scheme(WeightFormat("int8"), INT8_INPUTS),
    Scheme(WeightFormat("int8", symmetric=False), InputFormat("int8", 32)),
    Scheme(WeightFormat("int8", "tensor"), InputFormat("int8")),
    Scheme(WeightFormat("int4", 64, symmetric=False), INT8_INPUTS),
    Scheme(WeightFormat("int4", 256), InputFormat("int8", 64)),
    Scheme(WeightFormat("int4", 128, symmetric=False), FP8_INPUTS),
    Scheme(WeightFormat("int4", 32, symmetric=False)),
    Scheme(WeightFormat("int8")),
    Scheme(WeightFormat("fp8")),
    Scheme(WeightFormat("fp8", 128), InputFormat("fp8", 128)),
    HEAD,
    NESTED,
    Scheme(NESTED.weights),
    Scheme(WeightFormat("int4", 32, nested=True), InputFormat("int8", 64)),
    Scheme(WeightFormat("int4", 64, symmetric=False, offsets=True), FP8_INPUTS),
    Scheme(WeightFormat("int4", 64, symmetric=False, wide_scales=True), INT8_INPUTS),
    Scheme(WeightFormat("int8", column_scaled=True), InputFormat("int8", "tensor")),
    STATIC_FP8,
]

ALL_SCHEMES = [
    Scheme(WeightFormat(dtype, group_size, symmetric), inputs)
    for dtype, input_dtypes in {"int8": ["int8"], "int4": ["int8", "fp8"], "fp8": ["fp8"]}.items()
    for group_size in (32, 64, 128, 256, 512, 1024, None, "tensor")
    for symmetric in ([True] if dtype == "fp8" else [True, False])
    for inputs in [None, *(InputFormat(d, size) for d in input_dtypes for size in (32, 64, 128, None))]
] + [
    Scheme(weights, inputs)
    for weights in (
        NESTED.weights,
        WeightFormat("int4", 64, symmetric=False, column_scaled=True),
        *(WeightFormat("int4", size, symmetric=False, offsets=True) for size in (32, 128, 256, None)),
    )
    for inputs in [
        None,
        *(InputFormat(d, size) for d in ("int8", "fp8") for size in (32, 128, None, "tensor")),
    ]
]


def ragged(most):
    """Sizes up to `most`, with extra weight on both sides of a tile's edge."""
    edges = [edge + step for edge in (16, 32, 64, 128, 256, 512) for step in (-1, 0, 1)]
    return st.integers(1, most) | st.sampled_from([size for size in edges if size <= most])


def plain(scheme, n, k, dtype=torch.float32):
    return GemmSpec(scheme, k, (n,), dtype, (), (Output((0,), product(0), dtype),))


def pointwise(expression, n, k, scheme=COVERING_SCHEMES[0]):
    return GemmSpec(scheme, k, (n,), torch.float32, (), (Output((0,), expression, torch.float32),))


def everything_fused(scheme, n, k, dtype=torch.float32):
    """A gated pair with a bias, around a sibling of another width that has a residual."""
    gated = call("mul", call("silu", call("add", product(0), operand(0))), product(2))
    outputs = Output((0, 2), gated, dtype), Output((1,), call("add", product(1), operand(1)), dtype)
    operands = Operand("vector", dtype), Operand("matrix", dtype)
    return GemmSpec(scheme, k, (n, n // 2 + 1, n), dtype, operands, outputs)


def quantized(matrix, format, column_scale=None):
    if format.column_scaled and column_scale is None:
        column_scale = torch.ones(matrix.shape[1])
    fit = partial(grids.half_quadratic if format.offsets else grids.covering, importance=None)
    return numerics.quantize_weight(matrix, format, column_scale if format.column_scaled else None, fit)


def random_arguments(spec, m, device="cpu"):
    """An input, quantized weights and operands whose products are of order one and off centre."""
    generator = torch.Generator().manual_seed(m)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device)

    x = (draw(m, spec.k) * draw(m, 1).mul(0.3).exp() + 0.25).to(spec.input_dtype)
    matrices = [(draw(n, spec.k) + 0.1) * draw(n, 1).mul(0.3).exp() / spec.k**0.5 for n in spec.widths]
    operands = {}
    for output in spec.outputs:
        for index in spec.operands_of(output.epilogue):
            kind, dtype = spec.operands[index]
            operands[index] = draw(*([m] if kind == "matrix" else []), spec.width(output)).to(dtype)
    for index in spec.operands_of(spec.norm) if spec.norm is not None else []:
        operands[index] = (1 + draw(spec.k) / 4).to(spec.operands[index].dtype)
    if spec.feeds and spec.feeds.inputs.is_static:
        operands[len(spec.operands) - 1] = torch.tensor([0.01], device=device)
    # A power of two, for 16-bit inputs that stay unquantized: some kernels round their product with it.
    exponents = -draw(spec.k).abs()
    is_rounded = not spec.scheme.inputs and spec.input_dtype != torch.float32
    column_scale = (exponents.round() if is_rounded else exponents).exp2()
    weights = [quantized(matrix, spec.scheme.weights, column_scale) for matrix in matrices]
    if spec.scheme.inputs and spec.scheme.inputs.is_static:
        # Each sibling has its own, and even the largest clips a few inputs.
        scales = torch.linspace(3, 2, len(weights), device=device)[:, None] / spec.scheme.inputs.largest
        weights = [weight._replace(input_scale=scale) for weight, scale in zip(weights, scales, strict=True)]
    return x, weights, [operands[index] for index in range(len(operands))]


def assert_matches_specification(outputs, spec, x, weights, operands):
    """Allows fp32 summation error and one rounding of the result; an int8 code off by one is 10x that."""
    for actual, expected in zip(outputs, qlinear(x, weights, operands, spec.key), strict=True):
        rounding = max(torch.finfo(expected.dtype).eps, 2e-5)
        torch.testing.assert_close(actual, expected, rtol=rounding, atol=4e-5)
        assert actual.is_contiguous()
