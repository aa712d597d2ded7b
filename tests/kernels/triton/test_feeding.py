"""A GEMM that quantizes its result for the next one gives the very bits of the two run apart."""

from dataclasses import replace

import pytest
import torch

from benchmarks import sass
from qcompile import numerics
from qcompile.gemm import Operand, qlinear
from qcompile.kernels.triton import launch, layout
from qcompile.kernels.triton.tiles import Family, Tile
from qcompile.schemes import InputFormat, Scheme, WeightFormat
from tests.kernels import cases
from tests.kernels.triton.support import H100, STATIC_FP8, W8A8, interpret_only, plan_at, run

ZERO_POINTS = Scheme(WeightFormat("int8", symmetric=False), InputFormat("int8", 32))
NARROW, WIDE = (
    Family(None, Tile(16, 128, 4, 3)),
    Family(None, Tile(64, 256, 8, 3, halves=2, weights_left=False)),
)

FED = {
    "whole groups": (W8A8, WIDE),
    "half a group": (W8A8, NARROW),
    "split": (W8A8, Family(64, Tile(16, 64, 4, 3, splits=2))),
    "zero points": (ZERO_POINTS, WIDE),
    "padding past the tiles": (ZERO_POINTS, NARROW),
    "static": (STATIC_FP8, WIDE),
    "static, padding past the tiles": (STATIC_FP8, NARROW),
}


def producer_for(scheme):
    apart = sass.layer(scheme, 256, (300, 300), torch.bfloat16, gated=True)
    operands = (Operand("scale", torch.float32),) if scheme.inputs.is_static else ()
    return apart, replace(apart, operands=operands, feeds=scheme)


def check_feeding(scheme, family, gpu, device, launcher):
    (apart, feeding), consumer = producer_for(scheme), cases.plain(scheme, 24, 300, torch.bfloat16)
    x, first, operands = cases.random_arguments(feeding, 19, device)
    _, second, _ = cases.random_arguments(consumer, 19, device)
    operands = [numerics.given_input_scale(second) for _ in operands]

    def both(producer, consumer, operands):
        plan = launch.plan_for(producer, gpu, family)
        (hidden,) = launch.run(plan, x, layout.pack(first, scheme, gpu), operands, launcher)
        return run(consumer, hidden, second, [], plan_at(consumer, 19, gpu), launcher)[0]

    fed = replace(consumer, is_fed=True)
    result = both(feeding, fed, operands)
    assert torch.equal(result, both(apart, consumer, []))
    (specified,) = qlinear(qlinear(x, first, operands, feeding.key)[0], second, [], fed.key)
    assert (result - specified).norm() < 0.02 * specified.norm()


@pytest.mark.parametrize(("scheme", "family"), FED.values(), ids=FED)
def test_feeding(scheme, family):
    check_feeding(scheme, family, H100, "cpu", interpret_only)


@pytest.mark.parametrize("name", FED)
def test_a_quantizer_follows_only_if_the_tiles_cannot_do_its_work(name):
    scheme, family = FED[name]
    last = launch.plan_for(producer_for(scheme)[1], H100, family).kernels[-1]
    assert (last.name == "quantize_output") == (family == NARROW)
