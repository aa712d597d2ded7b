"""The generated kernels, in the interpreter, against `gemm.qlinear`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qcompile import epilogue, numerics
from qcompile.epilogue import call, operand, product
from qcompile.gemm import GemmSpec, Operand, Output
from qcompile.kernels.triton import interpreter, launch, layout
from qcompile.kernels.triton.devices import EMULATED
from qcompile.kernels.triton.tiles import Family, Tile
from qcompile.schemes import HEAD, InputFormat, Scheme, WeightFormat
from tests.kernels import cases
from tests.kernels.triton.support import (
    DTYPES,
    FP8,
    H100,
    SCHEMES,
    STATIC_FP8,
    W4A16,
    W8A8,
    assert_matches,
    check,
    fused_spec,
    interpret_only,
    plan_at,
    run,
    unprepared,
)

WEIGHT_ONLY = [scheme for scheme in SCHEMES if not scheme.inputs]
ONE_OF_EACH_PATH = [W4A16, W8A8, FP8, Scheme(WeightFormat("int8", "tensor"), InputFormat("int8")), HEAD]


@pytest.mark.parametrize(
    ("architecture", "inline_ptx"),
    [("sm_90", True), ("sm_90", False), ("sm_89", True)],
    ids=["wgmma", "plain", "mma"],
)
@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [(s, d) for s in SCHEMES for d in (DTYPES if s in WEIGHT_ONLY else [torch.bfloat16])],
    ids=str,
)
def test_scheme(scheme, dtype, architecture, inline_ptx):
    spec = fused_spec(scheme, 40, 272, dtype)
    check(spec, 3, plan=plan_at(spec, 3, EMULATED[architecture], inline_ptx))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", [*cases.ALL_SCHEMES, HEAD], ids=str)
def test_every_scheme(scheme, dtype):
    check(fused_spec(scheme, 20, 1100, dtype), 2)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(SCHEMES), st.sampled_from(DTYPES), cases.ragged(70), cases.ragged(150), cases.ragged(400)
)
def test_ragged_shapes(scheme, dtype, m, n, k):
    check(fused_spec(scheme, n, k, dtype), m)


@pytest.mark.parametrize("m", [0, 1, 16, 17, 33, 64, 65, 257])
def test_both_sides_of_each_family_limit(m):
    check(cases.everything_fused(W4A16, 40, 1040, torch.bfloat16), m)


TUNED = {
    "split": Tile(16, 64, 4, 3, splits=2, prefetch=2),
    "wide": Tile(32, 256, 8, 3, unroll=2),
    "folded": Tile(16, 32, 4, 3, folds=2, prefetch=8),
    "halves": Tile(32, 128, 4, 3, halves=2, tma=2),
    "inputs left": Tile(64, 128, 4, 3, halves=2, weights_left=False, tma=1),
}


@pytest.mark.parametrize("scheme", ONE_OF_EACH_PATH, ids=str)
@pytest.mark.parametrize("tile", TUNED.values(), ids=TUNED)
def test_tiles_that_only_a_table_would_choose(scheme, tile):
    spec = fused_spec(scheme, 70, 500, torch.float16)
    check(spec, 35, plan=launch.plan_for(spec, H100, Family(64, tile)))


@pytest.mark.parametrize("scheme", [W4A16, W8A8], ids=str)
@pytest.mark.parametrize("weights", [[(0,), (1,)], [(0, 1)], [(1, 0)]], ids=["siblings", "pair", "reversed"])
@pytest.mark.parametrize("splits", [1, 2])
def test_weights_by_tma(scheme, weights, splits):
    results = [product(w[0]) if len(w) == 1 else call("sub", *map(product, w)) for w in weights]
    outputs = tuple(Output(w, result, torch.float16) for w, result in zip(weights, results, strict=True))
    spec = GemmSpec(scheme, 256, (150, 150), torch.float16, (), outputs)
    check(spec, 35, plan=launch.plan_for(spec, H100, Family(64, TUNED["halves"]._replace(splits=splits))))


def test_bands_of_row_tiles_cover_the_output():
    spec = cases.plain(W4A16, 130, 128, torch.bfloat16)
    check(spec, 16 * 10 + 1, plan=launch.plan_for(spec, H100, Family(None, Tile(16, 64, 4, 3))))


@pytest.mark.parametrize("scheme", [W8A8, FP8, STATIC_FP8, HEAD], ids=str)
def test_rows_longer_than_the_input_kernels_block(scheme):
    check(cases.plain(scheme, 8, 16500), 2)


def test_gated_pair_in_either_order_after_a_sibling():
    gated = call("sub", product(2), call("mul", product(1), operand(0)))
    outputs = Output((0,), product(0), torch.float16), Output((2, 1), gated, torch.float32)
    check(GemmSpec(W8A8, 128, (70, 90, 90), torch.float32, (Operand("matrix", torch.bfloat16),), outputs), 2)


@pytest.mark.parametrize("name", epilogue.OPS)
def test_epilogue_op(name):
    second = [0.75] if "{1}" in epilogue.OPS[name].triton else []
    check(cases.pointwise(call(name, product(0), *second), 64, 32), 2)


def test_epilogue_constants_in_any_position():
    capped = call("minimum", float("inf"), call("maximum", -0.5, product(0)))
    check(cases.pointwise(call("sub", call("to_bfloat16", 0.3), capped), 64, 32), 2)


def test_tanh_keeps_its_precision_near_zero():
    check(cases.pointwise(call("mul", call("tanh", call("mul", product(0), 1e-5)), 1e5), 64, 32), 2)


@pytest.mark.parametrize("scheme", [W4A16, W8A8], ids=str)
def test_any_strides(scheme):
    spec = cases.everything_fused(scheme, 24, 128, torch.bfloat16)
    x, weights, operands = cases.random_arguments(spec, 3)
    operands = [torch.stack([tensor, tensor], -1)[..., 1] for tensor in operands]
    for view in (x.T.contiguous().T, x.repeat_interleave(2, 1)[:, 1::2], x[:1].expand(3, -1)):
        assert_matches(run(spec, view, weights, operands), spec, view, weights, operands)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", [InputFormat(d, g) for d in ("int8", "fp8") for g in (32, None)], ids=str)
def test_input_codes_are_those_of_the_specification(format, dtype):
    spec = cases.plain(Scheme(WeightFormat("int4"), format), 8, 300, dtype)
    x, weights, _ = cases.random_arguments(spec, 6)
    x[0] = 0
    x[1] *= torch.finfo(dtype).tiny
    x[2] = torch.arange(300) / 2 - 75  # Ties, once the next line has made every scale one.
    x[2, ::32] = format.largest
    written = {}

    def keep_inputs(kernel, grid):
        def launch(*arguments):
            interpret_only(kernel, grid)(*arguments)
            written.update(zip(kernel.parameters, arguments, strict=False))

        return launch

    run(spec, x, weights, [], launcher=keep_inputs)
    expected = numerics.quantize_input(x, format)
    codes, scale = unprepared(written["x"].view(torch.uint8).view(6, -1), spec.scheme, 300)
    assert torch.equal(codes[:, :300], expected.codes.view(torch.uint8))
    assert not codes[:, 300:].any()
    assert torch.equal(scale[:, : expected.scale.shape[1]], expected.scale)


def test_fp8_inputs_survive_a_conversion_that_truncates(monkeypatch):
    """As it does on sm_89, where a value just above a tie would become the tie, and round down."""
    convert = interpreter._Builder.create_fp_to_fp

    def through_fp16(builder, value, *rest):
        value.data = (value.data.view("int32") & ~0x1FFF).view("float32")
        return convert(builder, value, *rest)

    monkeypatch.setattr(interpreter._Builder, "create_fp_to_fp", through_fp16)
    spec = cases.plain(FP8, 8, 2)
    _, weights, _ = cases.random_arguments(spec, 1)
    x = torch.tensor([[448.0, 17.001]])
    assert_matches(run(spec, x, weights, [], plan=plan_at(spec, 1, EMULATED["sm_89"])), spec, x, weights, [])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", [WeightFormat("int8", symmetric=False), WeightFormat("fp8")], ids=str)
def test_every_byte_unpacks_exactly(format, dtype):
    spec = GemmSpec(Scheme(format), 256, (256,), dtype, (), (Output((0,), product(0), torch.float32),))
    codes = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    zero_point = codes[:1].T
    if format.dtype == "fp8":
        codes, zero_point = codes.where(codes % 128 != 127, 0).view(torch.float8_e4m3fn), zero_point * 0
    weight = numerics.QuantizedWeight(format, codes, torch.ones(256, 1), zero_point)
    (y,) = run(spec, torch.eye(256, dtype=dtype), [weight], [])
    assert torch.equal(y.T, numerics.dequantize_weight(weight))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("scheme", ONE_OF_EACH_PATH, ids=str)
def test_special_rows_keep_to_themselves(scheme, dtype):
    output = Output((0,), call("add", product(0), operand(0)), dtype)
    spec = GemmSpec(scheme, 200, (20,), dtype, (Operand("vector", dtype),), (output,))
    x, weights, (bias,) = cases.random_arguments(spec, 4)
    x[1] = 0
    x[2, 7] = torch.nan
    x[3, 199] = -torch.inf
    (y,) = run(spec, x, weights, [bias])
    assert torch.equal(y[:1], run(spec, x[:1], weights, [bias])[0])
    assert torch.equal(y[1], bias)
    assert not y[2:].isfinite().any()


@pytest.mark.parametrize(("input", "weight"), [(8.0, 0.01), (6e4, 1e-6), (1e-6, 6e4)])
@pytest.mark.parametrize("scheme", ONE_OF_EACH_PATH, ids=str)
def test_nothing_overflows_or_vanishes_in_fp16(scheme, input, weight):
    spec = cases.plain(scheme, 2, 512, torch.float16)
    x = torch.full((1, 512), input, dtype=torch.float16)
    weights = [
        numerics.quantize_weight(torch.tensor([[weight], [weight / 2]]).expand(2, 512), scheme.weights)
    ]
    cases.assert_matches_specification(run(spec, x, weights, []), spec, x, weights, [])


@pytest.mark.parametrize(
    ("scheme", "architecture"),
    [
        (STATIC_FP8, "sm_89"),
        (STATIC_FP8, "sm_90"),
        (Scheme(WeightFormat("int8"), InputFormat("int8", "tensor")), "sm_90"),
    ],
)
def test_a_given_scale_clips_only_what_is_finite(scheme, architecture):
    spec = cases.plain(scheme, 20, 200)
    x, weights, _ = cases.random_arguments(spec, 3)
    x[0, 5], x[1, 6], x[2, 7] = 1e6, -torch.inf, torch.nan
    (y,) = run(spec, x, weights, [], plan=plan_at(spec, 3, EMULATED[architecture]))
    assert_matches([y[:1]], spec, x[:1], weights, [])
    assert y[1:].isnan().all()


def test_integer_sums_do_not_wrap():
    scheme = Scheme(WeightFormat("int8"), InputFormat("int8"))
    k = 2**31 // 127**2 + 1
    x, weights = torch.ones(1, k), [numerics.quantize_weight(torch.ones(1, k), scheme.weights)]
    spec = cases.plain(scheme, 1, k)
    (y,) = run(spec, x, weights, [], plan=launch.plan_for(spec, H100, Family(None, Tile(16, 64, 4, 3))))
    assert y.item() == pytest.approx(k, rel=1e-4)


@pytest.mark.parametrize("scheme", [W4A16, W8A8], ids=str)
def test_one_wrong_code_is_noticed(scheme):
    spec = cases.plain(scheme, 20, 256, torch.bfloat16)
    x, weights, _ = cases.random_arguments(spec, 16)
    outputs = run(spec, x, weights, [])
    weights[0].codes[3, 100] ^= 1
    with pytest.raises(AssertionError):
        assert_matches(outputs, spec, x, weights, [])


@pytest.fixture
def last_program_only(monkeypatch):
    """Tensors of gigabytes then cost only the pages that it touches."""
    monkeypatch.setattr(interpreter, "_programs", lambda sizes: [tuple(size - 1 for size in sizes)])


@pytest.mark.usefixtures("last_program_only")
@pytest.mark.parametrize(
    ("m", "n", "k"), [(2**15 + 1, 2**16, 128), (1, 2**21, 1152)], ids=["output", "weight"]
)
def test_offsets_past_32_bits(m, n, k):
    scheme = Scheme(WeightFormat("int8"), InputFormat("int8"))
    corner = cases.plain(scheme, 128, k, torch.float16)
    row, weights, _ = cases.random_arguments(corner, 1)
    codes, groups, channel_scale = layout.pack(weights, scheme, H100)
    packed = [codes.new_empty(len(codes), n, 128), groups.new_empty(1, n), channel_scale.new_empty(n)]
    packed[0][:, -128:], packed[2][-128:] = codes, channel_scale
    plan = launch.plan_for(cases.plain(scheme, n, k, torch.float16), H100, Family(None, Tile(16, 128, 4, 3)))
    (y,) = launch.run(plan, row.expand(m, k), packed, [], interpret_only)
    assert_matches([y[-1:, -128:].contiguous()], corner, row, weights, [])
