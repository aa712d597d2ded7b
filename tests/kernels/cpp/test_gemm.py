"""The C++ kernels against the specification, on every instruction set."""

import dataclasses
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qcompile import epilogue
from qcompile.epilogue import ROW, call, operand, product
from qcompile.gemm import GemmSpec, Operand, Output, qlinear
from qcompile.kernels.cpp import isa as isas
from qcompile.kernels.cpp import launch, source
from qcompile.kernels.cpp.isa import (
    AMX,
    AVX2,
    AVX512,
    AVX512_BF16,
    AVX512_VNNI,
    AVX_VNNI,
    ISAS,
    NEON_DOT,
    PORTABLE,
    native_isa,
)
from qcompile.kernels.cpp.pack import pack
from qcompile.numerics import quantize_weight
from qcompile.schemes import HEAD, InputFormat, Scheme, WeightFormat
from tests.kernels import cases
from tests.kernels.cases import (
    COVERING_SCHEMES,
    NESTED,
    assert_matches_specification,
    plain,
    ragged,
    random_arguments,
)
from tests.kernels.cpp.machines import IS_X86, kernel_for
from tests.support import assert_golden, output_of, start_python

INT8, FP8_ONLY, FP8 = (COVERING_SCHEMES[index] for index in (0, 8, 9))
WITH_OWN_PRIMITIVES = [AVX512_VNNI, AVX2, NEON_DOT, PORTABLE]


def on_every_isa(schemes, everywhere=(INT8, NESTED)):
    """The default run has all the schemes on this CPU's own instruction set, and a few on the others."""
    pairs = [
        pytest.param(
            isa,
            scheme,
            id=f"{isa.name}: {scheme.in_full}",
            marks=[]
            if isa is native_isa() or (scheme in everywhere and isa is not AVX512_BF16)
            else pytest.mark.slow,
        )
        for isa in ISAS.values()
        for scheme in schemes
    ]
    return pytest.mark.parametrize(("isa", "scheme"), pairs)


every_header = pytest.mark.parametrize("isa", WITH_OWN_PRIMITIVES, ids=lambda isa: isa.name)


def run(spec, isa, x, weights, operands):
    # A guard row after each output shows a store past its end.
    padded = [torch.full((len(x) + 1, spec.width(out)), 7.0, dtype=out.dtype) for out in spec.outputs]
    kernel = kernel_for(spec, isa)
    kernel(x, pack(weights, spec.scheme, isa), *operands, *padded, len(x), *source.fixed_sizes(spec))
    assert all((output[-1] == 7).all() for output in padded)
    return [output[:-1] for output in padded]


def check(spec, isa, m):
    arguments = random_arguments(spec, m)
    assert_matches_specification(run(spec, isa, *arguments), spec, *arguments)


@on_every_isa(COVERING_SCHEMES)
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(m=st.integers(0, 20) | ragged(110), n=ragged(200), k=ragged(600))
@example(m=1, n=1, k=1)
@example(m=0, n=64, k=64)
@example(m=67, n=130, k=1100)
def test_ragged_shapes(isa, scheme, m, n, k):
    check((plain if scheme == HEAD else cases.everything_fused)(scheme, n, k), isa, m)


@every_header
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_models(isa, dtype):
    for m in (1, 15):
        check(cases.everything_fused(COVERING_SCHEMES[3], 77, 201, dtype), isa, m)


@pytest.mark.parametrize(
    ("isa", "scheme"),
    [
        (AVX512_BF16, FP8_ONLY),
        pytest.param(AVX512_BF16, Scheme(NESTED.weights), marks=pytest.mark.slow),
        (AMX, Scheme(WeightFormat("int8"))),
        pytest.param(AMX, COVERING_SCHEMES[5], marks=pytest.mark.slow),
        (AMX, COVERING_SCHEMES[1]),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_bf16_dots_and_short_blocks(isa, scheme):
    spec = plain(scheme, 77, 201, torch.bfloat16)
    assert ("dpbf16" in source.render(spec, isa)) == (scheme.inputs != InputFormat("int8", 32))
    for m in (1, 39):
        check(spec, isa, m)


@pytest.mark.parametrize("k", [5, 300])
def test_a_layer_norm_before_the_product(k):
    centred = call("sub", ROW, call("mean", ROW))
    spread = call("rsqrt", call("add", call("mean", call("mul", centred, centred)), 1e-5))
    spec = dataclasses.replace(
        plain(FP8_ONLY, 70, k),
        operands=(Operand("vector", torch.bfloat16),),
        norm=call("mul", call("mul", centred, spread), operand(0)),
    )
    for m in (1, 50):
        check(spec, native_isa(), m)


def test_any_number_of_threads_and_callers_gives_the_same_bits():
    spec = cases.everything_fused(INT8, 130, 600)
    arguments = random_arguments(spec, 101)

    def with_threads(count):
        torch.set_num_threads(count)
        return torch.cat(run(spec, native_isa(), *arguments), 1)

    before = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(4) as callers:
            first, *others = callers.map(with_threads, [1, 2, 3, 7, 64])
    finally:
        torch.set_num_threads(before)
    assert all(map(first.equal, others))
    torch.testing.assert_close(first, torch.cat(qlinear(*arguments, spec.key), 1), rtol=2e-5, atol=4e-5)


def test_fewer_threads_than_were_asked_for():
    code = """
from tests.kernels.cpp.test_gemm import *
torch.set_num_threads(16)
check(cases.everything_fused(INT8, 130, 600), native_isa(), 101)
print("right")
"""
    assert "right" in output_of(start_python(code, {**os.environ, "OMP_THREAD_LIMIT": "3"}))


@pytest.mark.parametrize(
    ("has", "variable", "chosen"),
    [
        (AMX, "", AMX),
        (AMX, "avx2", AVX2),
        (AMX, "default", PORTABLE),
        (AVX512, "avx512", AVX512),
        (AVX_VNNI, "", AVX_VNNI),
        (AVX_VNNI, "avx2", AVX2),
        (NEON_DOT, "", NEON_DOT),
        (NEON_DOT, "default", PORTABLE),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_choice_of_instruction_set(monkeypatch, has, variable, chosen):
    if IS_X86 and has is not NEON_DOT:
        assert set(has.features) <= torch.cpu.get_capabilities().keys()
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", variable)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(has.features, True))
    monkeypatch.setattr(isas._torch, "may_use_amx", lambda: True)
    assert native_isa.__wrapped__() is chosen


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
    weights[1] = cases.quantized(matrix, scheme.weights)
    weights[0] = weights[0]._replace(column_scale=weights[1].column_scale)
    return run(spec, isa, x, weights, [operands[0], operands[1].zero_()])[1]


TOPS = {INT8: 127, COVERING_SCHEMES[2]: 127, COVERING_SCHEMES[4]: 7, NESTED: 15}


@on_every_isa(TOPS)
def test_integer_sums_are_exact_at_the_extremes(isa, scheme):
    signs, top = torch.tensor([[1.0], [-1.0]]).expand(2, 1024), TOPS[scheme]
    for m in (1, 9):
        x = 127 * signs.repeat(m, 1)
        assert fused_with(scheme, isa, x, top * signs).equal(x @ (top * signs).T)


@pytest.mark.parametrize("isa", [AVX2, AVX512], ids=lambda isa: isa.name)
@pytest.mark.parametrize("m", [3, 81])
def test_no_signs_saturate_the_byte_instruction(isa, m):
    steps = torch.cartesian_prod(*[torch.tensor([-127.0, 0.0, 127.0])] * 4)
    x, matrix = steps[-m:].repeat(1, 64), steps.repeat(1, 64)
    assert fused_with(INT8, isa, x, matrix).equal(x @ matrix.T)


@on_every_isa([INT8, NESTED, COVERING_SCHEMES[3], COVERING_SCHEMES[7], FP8])
def test_rows_do_not_affect_each_other(isa, scheme):
    x, matrix = torch.randn(17, 200), torch.randn(40, 200)
    x[1], x[2, 199], x[3, 0], x[4] = 0, torch.nan, -torch.inf, 1e30
    y = fused_with(scheme, isa, x, matrix)
    assert (y[1] == 0).all() and not y[2:4].isfinite().any() and y[4:].isfinite().all()
    # AMX adds floats in another order than the vector units.
    tolerance = 1e-4 if isa is AMX and scheme == FP8 else 0
    for row in (0, 16):
        assert (y[row] - fused_with(scheme, isa, x[row : row + 1], matrix)[0]).abs().max() <= tolerance


@pytest.mark.parametrize("scheme", COVERING_SCHEMES[-2:], ids=str)
def test_static_inputs_saturate_only_what_is_finite(scheme):
    spec = cases.everything_fused(scheme, 20, 200)
    x, weights, operands = random_arguments(spec, 4)
    x[1, 7], x[2, 8], x[3, 199] = 1e30, -torch.inf, torch.nan
    _, y = run(spec, native_isa(), x, weights, operands)
    assert y.isnan().all(1).tolist() == [False, False, True, True]
    torch.testing.assert_close(y[:2], qlinear(x, weights, operands, spec.key)[1][:2], rtol=2e-5, atol=4e-5)


@every_header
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


@every_header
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
    assert_golden(constants + rest[rest.index("void run(") :], "cpp/fused_int4.txt")


@pytest.mark.skipif(not IS_X86, reason="needs an x86 compiler")
@pytest.mark.parametrize(
    ("isa", "weights", "dot"),
    [
        (AVX512_VNNI, WeightFormat("int8"), "vpdpbusd"),
        (AVX512_VNNI, NESTED.weights, "vpdpbusd"),
        (AVX512_BF16, WeightFormat("fp8"), "vdpbf16ps"),
        (AMX, NESTED.weights, "tdpbsud"),
        (AVX512, WeightFormat("int8"), "vpmaddwd"),
        (AVX_VNNI, NESTED.weights, "vpdpbusd"),
        (AVX2, WeightFormat("int8"), "vpmaddwd"),
        (PORTABLE, WeightFormat("int8"), "mulps"),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_the_large_tile_compiles_to_dots_on_registers(isa, weights, dot):
    inputs = InputFormat("fp8" if weights.dtype == "fp8" else "int8", 128)
    code = source.render(plain(Scheme(weights, inputs), 64, 64), isa)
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
    # The opposed tile has fewer sums, as its rows share no weights.
    sums = isa.registers // 2 if dot == "vpmaddwd" else isa.registers * 3 // 4
    assert loop.count(dot) >= (4 if isa is AMX else sums)
    if isa not in (PORTABLE, AMX):
        assert not re.search(r"mm\d+, -?\d*\(%r[sb]p\)", loop), "the sums spill"
