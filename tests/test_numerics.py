import pytest
import torch

from qcompile.numerics import dequantize_input, dequantize_weight, quantize_input, quantize_weight
from qcompile.schemes import HEAD, InputFormat, WeightFormat
from tests.kernels import cases

FORMATS = list(dict.fromkeys(scheme.weights for scheme in cases.ALL_SCHEMES if not scheme.weights.offsets))


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_weights_round_to_the_nearest_step_and_keep_their_zeros(format):
    weight = torch.randn(9, 1100) + 0.5
    weight[3], weight[:, 7], weight[5] = 0, 0, -2.5
    quantized = cases.quantized(weight, format)
    restored = dequantize_weight(quantized)
    step = quantized.scale.repeat_interleave(format.group_length or 1100, dim=1)[:, :1100]
    if format.dtype == "fp8":
        step = torch.maximum(weight.abs() / 8, step / 512)
    assert ((restored - weight).abs() <= 0.5001 * step).all()
    assert (restored[weight == 0] == 0).all()
    steps_in_range = 448 if format.dtype == "fp8" else 2 ** (format.bits - 1) - 1
    assert quantized.scale.max() <= 1.01 * weight.abs().max() / steps_in_range
    if format.group_length:
        assert quantized.scale.equal(quantized.scale.bfloat16().float())


@pytest.mark.parametrize("format", [WeightFormat("int4", 64, False), WeightFormat("fp8", "tensor")], ids=str)
def test_codes_depend_neither_on_strides_nor_on_chunks(format):
    weight = torch.randn(700, 1600)
    weight[:, 0] = 9
    before = weight.clone()
    whole, part = quantize_weight(weight, format), quantize_weight(weight.t().contiguous().t()[600:], format)
    assert dequantize_weight(whole)[600:].equal(dequantize_weight(part))
    assert weight.equal(before)


def test_centring_rescues_a_head_with_a_common_row_and_uneven_columns():
    weight = torch.randn(1000, 256) * torch.randn(256).mul(2).exp() + 30 * torch.randn(256)
    x = torch.randn(8, 256) / weight.std(0)
    errors = [
        (x @ (dequantize_weight(quantize_weight(weight, format)) - weight).T).norm()
        for format in (HEAD.weights, WeightFormat("int8", 128))
    ]
    assert errors[0] < errors[1] / 100


@pytest.mark.parametrize(
    "format", [InputFormat("int8", 32), InputFormat("int8"), InputFormat("fp8")], ids=str
)
def test_input_rows_are_quantized_alone(format):
    x = torch.randn(5, 100)
    x[1], x[2, 0], x[3, 0] = 0, torch.nan, torch.inf
    restored = dequantize_input(quantize_input(x, format))
    assert restored[0].equal(dequantize_input(quantize_input(x[0], format)))
    assert (restored[0] - x[0]).abs().max() <= x[0].abs().max() / (16 if format.dtype == "fp8" else 253)
    assert (restored[1] == 0).all()
    assert restored.isfinite().all(1).tolist() == [True, True, False, False, True]
