"""Each algorithm on weights and inputs with the traits of real ones, against what it should improve on."""

import pytest
import torch

from qcompile import algorithms, numerics
from qcompile.algorithms.gptq import Feedback
from qcompile.algorithms.statistics import Statistics
from qcompile.recipes import resolve

N, K = 96, 300
INT4 = {"weights": "int4", "mode": "weight_only"}


@pytest.fixture
def layer():
    """Correlated inputs with a few outlying columns, where the weights tend to be small."""
    sizes = torch.randn(K).mul(0.8).exp()
    sizes[::50] *= 20
    x = (torch.randn(4096, 40) @ torch.randn(40, K) / 4 + torch.randn(4096, K)) * sizes
    return torch.randn(N, K) / sizes.sqrt() / 16, x[:2048], x[2048:]


def quantized(weights, seen, options):
    inputs = None if seen is None else Statistics(seen.shape[1], seen.device, with_gram=True)
    for rows in () if seen is None else seen.split(700):
        inputs.add(rows)
    recipe = resolve(options, is_gpu=False, has_fp8=True, has_data=seen is not None)
    return algorithms.quantize(weights, recipe, inputs), recipe.scheme.inputs


def error(layer, options, has_data=True):
    weight, seen, x = layer
    weights, format = quantized([weight], seen if has_data else None, options)
    rounded = numerics.dequantize_input(numerics.quantize_input_for(x, format, weights)) if format else x
    return float((rounded @ numerics.dequantize_weight(weights[0]).T - x @ weight.T).norm())


@pytest.mark.parametrize(
    ("options", "better", "worse", "ratio"),
    [
        (INT4, "awq", "rtn", 0.5),
        (INT4, "gptq", "rtn", 0.8),
        (INT4, "auto", "awq", 0.85),
        ({**INT4, "group_size": 128, "symmetric": True}, "awq", "rtn", 0.5),
        ({**INT4, "group_size": None}, "gptq", "rtn", 0.8),
        ({"mode": "static"}, "smoothquant", "rtn", 0.3),
        ({"activation_group_size": None}, "auto", "rtn", 0.3),
        ({"weights": "fp8"}, "gptq", "rtn", 0.85),
    ],
    ids=str,
)
def test_calibration_lowers_the_error_on_unseen_rows(layer, options, better, worse, ratio):
    errors = [error(layer, {**options, "algorithm": algorithm}) for algorithm in (better, worse)]
    assert errors[0] < ratio * errors[1]


@pytest.mark.parametrize(
    ("size", "group_size", "ratio"), [(0.3, 32, 0.5), (0.3, 64, 0.5), (0.3, None, 0.5), (1.8, 32, 0.9)]
)
def test_the_search_protects_columns_of_unusual_size(size, group_size, ratio):
    weight, x = torch.randn(N, K), torch.randn(512, K)
    weight[:, ::50] *= size
    x[:, ::50] *= 20
    options, layer = {**INT4, "group_size": group_size}, (weight, x, x)
    with_search, without = (error(layer, {**options, "algorithm": a}, False) for a in ("auto", "rtn"))
    assert with_search < ratio * without


def test_clipping_never_loses_to_covering_by_much_and_wins_on_the_whole():
    weight = torch.randn(N, 256)
    format = resolve({**INT4, "algorithm": "rtn"}, is_gpu=False, has_fp8=True).scheme.weights
    errors = [
        (numerics.dequantize_weight(numerics.quantize_weight(weight, format, fit=fit)) - weight)
        .square()
        .sum(1)
        for fit in (lambda *given: algorithms.grids.clipped(*given, None), numerics.covering_grid)
    ]
    assert (errors[0] < 1.02 * errors[1]).all() and errors[0].sum() < 0.92 * errors[1].sum()


def test_without_data_a_channel_keeps_its_outliers():
    weight = torch.randn(N, K)
    weight.diagonal().fill_(6)
    (result,), _ = quantized([weight], None, {**INT4, "group_size": None})
    assert (
        (numerics.dequantize_weight(result) - weight).abs() <= 0.5001 * result.scale * result.column_scale
    ).all()


def test_siblings_share_column_scales(layer):
    weight, _, _ = layer
    (first, second), _ = quantized([weight, torch.randn(7, K)], None, INT4)
    assert first.column_scale.equal(second.column_scale) and first.column_scale.max() == 1
    assert not first.column_scale.equal(quantized([weight], None, INT4)[0][0].column_scale)


@pytest.mark.parametrize("spread", [0.02, 3.0], ids=["small weights", "weights whose errors are shrunk"])
def test_hqq_follows_the_published_rule(spread):
    weight = torch.randn(N, 256) * spread
    (result,), _ = quantized([weight], None, {**INT4, "algorithm": "hqq"})
    groups, scale = weight.view(N, 4, 64), result.scale[..., None]
    torch.testing.assert_close(result.scale, (groups.amax(-1) - groups.amin(-1)) / 15, rtol=2**-7, atol=0)
    zero, tried = (-groups.amin(-1, keepdim=True) / scale).round(), []
    for turn in range(20):
        codes = (groups / scale + zero).round().clamp(0, 15)
        miss = groups - (codes - zero) * scale
        tried.append((miss.abs().mean(), zero))
        sparse = miss.sign() * (miss.abs() - miss.abs() ** -0.3 / (10 * 1.01**turn)).relu()
        zero = (codes - (groups - sparse) / scale).mean(-1, keepdim=True)
    last = next((i for i in range(19) if tried[i + 1][0] >= tried[i][0]), 19)
    assert last > 0
    assert ((8 - result.offset / result.scale) - tried[last][1][..., 0]).abs().median() < 0.01


def test_feedback_factors_the_second_moments(layer):
    weight, seen, _ = layer
    inputs = Statistics(K, seen.device, with_gram=True)
    inputs.add(seen)
    feedback = Feedback(inputs, [weight])
    order, lower = feedback._order, feedback._shares
    product = lower.T @ (feedback.importance[order, None] * lower)
    moments = (seen.T @ seen / len(seen))[order][:, order]
    sizes = moments.diag().sqrt()
    assert ((product - moments) / sizes / sizes[:, None]).fill_diagonal_(0).abs().max() < 1e-3


ODD_INPUTS = {
    "one row": lambda x: x[:1],
    "all zero": torch.zeros_like,
    "dead columns": lambda x: x * (torch.arange(K) > 200),
    "equal columns": lambda x: x[:, :1].expand(-1, K),
    "huge": lambda x: x * 1e9,
}


@pytest.mark.parametrize("options", [INT4, {}, {"weights": "fp8"}], ids=str)
@pytest.mark.parametrize("odd", ODD_INPUTS.values(), ids=ODD_INPUTS)
def test_poor_data_and_empty_rows_still_give_usable_weights(layer, odd, options):
    weight, seen, _ = layer
    weight[3], weight[:, 5] = 0, 0
    (result,), _ = quantized([weight], odd(seen), options)
    restored = numerics.dequantize_weight(result)
    assert (restored - weight).norm() < 0.35 * weight.norm() and not restored[3].any()
