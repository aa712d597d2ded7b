"""The C++ kernels against the specification, on every instruction set that this CPU runs or can simulate."""

import dataclasses
import platform
import re
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qcompile import epilogue
from qcompile.epilogue import call, operand, product
from qcompile.gemm import GemmSpec, Operand, Output
from qcompile.kernels.cpp import launch, source
from qcompile.kernels.cpp.isa import AVX2, AVX512_VNNI, ISAS, PORTABLE, native_isa
from qcompile.kernels.cpp.pack import pack
from qcompile.numerics import quantize_weight
from qcompile.schemes import HEAD, InputFormat, Scheme, WeightFormat
from tests.kernels import cases
from tests.kernels.cases import (
    COVERING_SCHEMES,
    assert_matches_specification,
    plain,
    ragged,
    random_arguments,
)
from tests.support import assert_golden

IS_X86 = platform.machine() == "x86_64"
SIMULATED = dataclasses.replace(
    AVX512_VNNI, flags=("-Wno-psabi",), system_headers=(str(Path(__file__).with_name("avx512_in_scalars.h")),)
)
LEVELS = list(ISAS.values())
RUNNABLE = LEVELS[LEVELS.index(native_isa()) :]
RUNNABLE += [SIMULATED] if IS_X86 and AVX512_VNNI not in RUNNABLE else []
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

every_isa = pytest.mark.parametrize(
    "isa", RUNNABLE, ids=lambda isa: isa.name + "-simulated" * (isa is SIMULATED)
)


def run(spec, isa, x, weights, operands):
    # A guard row after each output shows a store past its end.
    padded = [torch.full((len(x) + 1, spec.width(out)), 7.0, dtype=out.dtype) for out in spec.outputs]
    kernel = launch.start_build(spec, isa)()
    kernel(x, pack(weights, spec.scheme, isa), *operands, *padded, len(x), *source.fixed_sizes(spec))
    assert all((output[-1] == 7).all() for output in padded)
    return [output[:-1] for output in padded]


def check(spec, isa, m):
    arguments = random_arguments(spec, m)
    assert_matches_specification(run(spec, isa, *arguments), spec, *arguments)


@every_isa
@pytest.mark.parametrize("scheme", COVERING_SCHEMES, ids=str)
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(m=st.integers(0, 20) | ragged(110), n=ragged(200), k=ragged(600))
@example(m=1, n=1, k=1)
@example(m=0, n=64, k=64)
@example(m=67, n=130, k=1100)
def test_ragged_shapes(isa, scheme, m, n, k):
    check((plain if scheme == HEAD else cases.everything_fused)(scheme, n, k), isa, m)


@every_isa
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_half_precision_models(isa, dtype):
    for m in (1, 15):
        check(cases.everything_fused(COVERING_SCHEMES[3], 77, 201, dtype), isa, m)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", cases.ALL_SCHEMES, ids=str)
def test_every_scheme(scheme):
    for m in (1, 7, 61):
        check(plain(scheme, 70, 2100), native_isa(), m)


def test_rows_beyond_one_round_of_scratch():
    check(plain(HEAD, 3, 1500), native_isa(), 1500)


@pytest.mark.parametrize("scheme", [COVERING_SCHEMES[0], COVERING_SCHEMES[3]], ids=str)
def test_one_wrong_code_fails_the_comparison(scheme):
    spec = cases.everything_fused(scheme, 100, 600)
    x, weights, operands = random_arguments(spec, 4)
    outputs = run(spec, native_isa(), x, weights, operands)
    weights[1].codes[17, 333] ^= 1
    with pytest.raises(AssertionError):
        assert_matches_specification(outputs, spec, x, weights, operands)


def fused_with(scheme, isa, x, matrix):
    """The product alone, from the kernel that the other tests have built already."""
    spec = cases.everything_fused(scheme, 2 * len(matrix) - 2, matrix.shape[1])
    _, weights, operands = random_arguments(spec, len(x))
    weights[1] = quantize_weight(matrix, scheme.weights)
    return run(spec, isa, x, weights, [operands[0], operands[1].zero_()])[1]


@every_isa
@pytest.mark.parametrize(
    ("scheme", "top"), [(COVERING_SCHEMES[i], top) for i, top in ((0, 127), (2, 127), (4, 7))]
)
def test_integer_sums_are_exact_at_the_extremes(isa, scheme, top):
    signs = torch.tensor([[1.0], [-1.0]]).expand(2, 1024)
    for m in (1, 7):
        x = 127 * signs.repeat(m, 1)
        assert fused_with(scheme, isa, x, top * signs).equal(x @ (top * signs).T)


@every_isa
@pytest.mark.parametrize("scheme", [COVERING_SCHEMES[i] for i in (0, 3, 7, 9)], ids=str)
def test_rows_do_not_affect_each_other(isa, scheme):
    x, matrix = torch.randn(17, 200), torch.randn(40, 200)
    x[1], x[2, 199], x[3, 0], x[4] = 0, torch.nan, -torch.inf, 1e30
    y = fused_with(scheme, isa, x, matrix)
    assert (y[1] == 0).all() and not y[2:4].isfinite().any() and y[4:].isfinite().all()
    for row in (0, 16):
        assert y[row].equal(fused_with(scheme, isa, x[row : row + 1], matrix)[0])


@every_isa
def test_every_fp8_value_as_weight_and_as_input(isa):
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    row = torch.cat([values[:127], torch.tensor([448.0])])
    identity = torch.eye(256)
    assert fused_with(COVERING_SCHEMES[8], isa, identity, torch.stack([values, values]))[:, 0].equal(values)
    halfway = torch.cat([(row[1:] + row[:-1]) / 2, row[-1:]])
    x = torch.stack([row, -halfway])
    assert fused_with(COVERING_SCHEMES[9], isa, x, 448 * torch.eye(128)).equal(
        448 * x.to(torch.float8_e4m3fn).float()
    )


def test_fp16_holds_no_intermediate():
    spec = cases.everything_fused(COVERING_SCHEMES[3], 2, 4096, torch.float16)
    x = torch.tensor([[8.0], [1e-4]]).expand(2, 4096).half().contiguous()
    weights = [quantize_weight(torch.full((2, 4096), 0.01), spec.scheme.weights)] * 3
    _, y = run(spec, native_isa(), x, weights, [torch.zeros(2).half(), torch.zeros(2, 2).half()])
    torch.testing.assert_close(y[:, 0].float(), x[:, 0].float() * 40.96, rtol=0.01, atol=0)


@every_isa
def test_every_epilogue_op_over_the_whole_range(isa):
    special = [
        0.0,
        1e-30,
        6e-8,
        1e-6,
        65519.0,
        65520.0,
        88.5,
        89.5,
        103.0,
        1e30,
        torch.inf,
        torch.nan,
        1 + 2**-8,
        1 + 2**-11,
    ]
    values = torch.cat([torch.linspace(0, 12, 2000), torch.logspace(-6, 0, 200), torch.tensor(special)])
    values = torch.cat([values, -values])
    expressions = [
        call(name, *[operand(index), 0.75][: 1 + ("{1}" in op.cpp)])
        for index, (name, op) in enumerate(epilogue.OPS.items())
    ]
    count = len(expressions)
    outputs = tuple(
        Output((i,), call("add", product(i), e), torch.float32) for i, e in enumerate(expressions)
    )
    operands = (Operand("vector", torch.float32),) * count
    spec = GemmSpec(COVERING_SCHEMES[7], 1, (len(values),) * count, torch.float32, operands, outputs)
    weights = [quantize_weight(torch.zeros(len(values), 1), spec.scheme.weights)] * count
    results = run(spec, isa, torch.zeros(1, 1), weights, [values] * count)
    for index, (name, expression) in enumerate(zip(epilogue.OPS, expressions, strict=True)):
        expected = epilogue.evaluate(expression, {operand(index): values})
        # GELU loses its far tail to `1 + erf`, in torch too, which also gives NaN for infinity at times.
        gelu = name.startswith("gelu")
        keep = values.isfinite() if gelu else slice(None)
        tolerances = {"rtol": 0 if name.startswith("to_") else 2e-6, "atol": 2e-6 if gelu else 1e-37}
        torch.testing.assert_close(
            results[index][0, keep],
            expected[keep],
            equal_nan=True,
            msg=lambda text, n=name: f"{n}: {text}",
            **tolerances,
        )


def test_layers_of_any_size_share_a_kernel():
    small, large = (plain(COVERING_SCHEMES[0], n, k) for n, k in ((128, 512), (4096, 1000)))
    assert launch.start_build(small, native_isa()) is launch.start_build(large, native_isa())


def test_generated_source():
    text = source.render(cases.everything_fused(COVERING_SCHEMES[3], 64, 64, torch.bfloat16), AVX512_VNNI)
    # The headers between the constants and the entry point are included as they stand.
    constants, _, rest = text.partition("// Vectors of LANES")
    assert_golden(constants + rest[rest.index("void gemm(") :], "cpp/fused_int4.txt")


@pytest.mark.skipif(not IS_X86, reason="needs an x86 compiler")
@pytest.mark.parametrize(
    ("isa", "weights", "dot"),
    [
        (AVX512_VNNI, WeightFormat("int8"), "vpdpbusd"),
        (AVX512_VNNI, WeightFormat("int4", 64, False), "vpdpbusd"),
        (AVX2, WeightFormat("int8"), "vpmaddwd"),
        (PORTABLE, WeightFormat("int8"), "mulps"),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_the_large_tile_compiles_to_dots_on_registers(isa, weights, dot):
    code = source.render(plain(Scheme(weights, InputFormat("int8", 128)), 64, 64), isa)
    command = [
        "g++",
        "-O3",
        "-std=c++17",
        "-fopenmp",
        "-fno-tree-loop-vectorize",
        *isa.flags,
        "-S",
        "-xc++",
        "-o-",
        "-",
    ]
    assembly = subprocess.run(command, input=code, capture_output=True, text=True, check=True).stdout
    function = re.search(r"^_ZN\S*many_rows.*?\.size", assembly, re.MULTILINE | re.DOTALL)[0]
    loop = max(
        re.split(r"^\.L\d+:|^\tj\w+\t", function, flags=re.MULTILINE), key=lambda block: block.count(dot)
    )
    assert loop.count(dot) >= isa.tile[0] * isa.tile[1]
    if isa is not PORTABLE:
        assert not re.search(r"mm\d+, -?\d*\(%r[sb]p\)", loop), "the sums spill"
