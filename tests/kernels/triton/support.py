"""Running a spec's kernels on CPU tensors, and judging what they give."""

import pytest
import torch

from qcompile import numerics
from qcompile.kernels.triton import launch, layout, tiles
from qcompile.kernels.triton.arithmetic import Arithmetic
from qcompile.kernels.triton.devices import EMULATED
from qcompile.kernels.triton.interpreter import interpret
from qcompile.schemes import InputFormat, Scheme, WeightFormat
from tests.kernels import cases

H100 = EMULATED["sm_90"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]

W4A16 = Scheme(WeightFormat("int4", 64, symmetric=False))
W8A8 = Scheme(WeightFormat("int8"), cases.INT8_INPUTS)
FP8 = Scheme(WeightFormat("fp8"), cases.FP8_INPUTS)
STATIC_FP8 = cases.STATIC_FP8
HQQ = WeightFormat("int4", 64, symmetric=False, offsets=True)

# The shared list, and the branches that only the GPU templates have.
SCHEMES = [
    *cases.COVERING_SCHEMES,
    W4A16,
    FP8,
    Scheme(HQQ),
    Scheme(HQQ._replace(group_size=None), cases.INT8_INPUTS),
    Scheme(WeightFormat("int4", 256)),
    Scheme(WeightFormat("int4", symmetric=False)),
    Scheme(WeightFormat("int8", 32, symmetric=False)),
    Scheme(WeightFormat("int8", 64, symmetric=False), InputFormat("int8")),
]


def interpret_only(kernel, grid):
    """A launcher that skips the compiler, which takes most of an emulated launch's time."""
    return lambda *arguments: interpret(kernel.function, grid, arguments)


def plan_at(spec, m, gpu=H100, inline_ptx=True):
    return launch.plan_for(spec, gpu, tiles.family_for(Arithmetic(spec, gpu), m), inline_ptx)


def run(spec, x, weights, operands, plan=None, launcher=interpret_only):
    plan = plan or plan_at(spec, len(x))
    packed = layout.pack(weights, spec.scheme, plan.arithmetic.gpu)
    return launch.run(plan, x, packed, operands, launcher)


def unprepared(buffer, scheme, k):
    """The codes, with their padding, and the scales in the buffer of a quantized input."""
    prepared, m = Arithmetic(cases.plain(scheme, 1, k), H100).prepared, len(buffer)
    codes, scale = buffer.flatten().tensor_split([m * prepared.values, m * prepared.start("sum")])[:2]
    return codes.view(m, -1), scale.view(torch.float32).view(-1, m).T


def as_multiplied(spec, weights):
    """The weights, rounded to the model's dtype if the kernel does so. That is its one departure from
    `qlinear`, and doing the same here keeps the shared tolerance."""
    if not Arithmetic(spec, H100).scales_weights:
        return weights
    unscaled = [weight._replace(column_scale=None) for weight in weights]
    matrices = [numerics.dequantize_weight(weight).to(spec.input_dtype) for weight in unscaled]
    columns = weights[0].column_scale
    one, zero = (torch.full((1, 1), value, device=matrices[0].device) for value in (1.0, 0.0))
    return [
        numerics.QuantizedWeight(WeightFormat("int4"), matrix, one, zero, column_scale=columns)
        for matrix in matrices
    ]


def assert_matches(outputs, spec, x, weights, operands):
    cases.assert_matches_specification(outputs, spec, x, as_multiplied(spec, weights), operands)


def check(spec, m, **how):
    arguments = cases.random_arguments(spec, m)
    assert_matches(run(spec, *arguments, **how), spec, *arguments)


def fused_spec(scheme, n, k, dtype=torch.float32):
    """As much as the scheme allows in one launch."""
    return (cases.plain if scheme.weights.centred else cases.everything_fused)(scheme, n, k, dtype)


def slow_except(quick, values):
    """Parameters of which only `quick` are in the default run."""
    return [*quick, *(pytest.param(value, marks=pytest.mark.slow) for value in values if value not in quick)]


def lowered(target, spec, packed_count):
    """The graph that `target.emit` builds, as a function of x, the packed tensors and the operands."""
    graph = torch.fx.Graph()
    x, *rest = (graph.placeholder(f"input_{i}") for i in range(1 + packed_count + len(spec.operands)))
    graph.output(target.emit(graph, x, rest[:packed_count], rest[packed_count:], spec))
    return torch.fx.GraphModule(torch.nn.Module(), graph)
