"""From float weights to logical ones. An algorithm is a choice for each of three steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from qcompile import numerics
from qcompile.algorithms import columns, grids
from qcompile.algorithms.gptq import Feedback
from qcompile.algorithms.statistics import Statistics
from qcompile.numerics import Grid, QuantizedWeight
from qcompile.schemes import Recipe, Scheme


class Algorithm(NamedTuple):
    scale_columns: Callable[[columns.Evidence], Tensor] | None = None
    fit_grid: Callable[..., Grid] = grids.covering
    feeds_errors_back: bool = False
    needs_inputs: bool = False


ALGORITHMS = {
    "rtn": Algorithm(),
    "search": Algorithm(columns.by_weights, grids.clipped),
    "hqq": Algorithm(fit_grid=grids.half_quadratic),
    "awq": Algorithm(columns.activation_aware, grids.clipped, needs_inputs=True),
    "gptq": Algorithm(None, grids.clipped, feeds_errors_back=True, needs_inputs=True),
    "smoothquant": Algorithm(columns.smoothing, needs_inputs=True),
    "awq+gptq": Algorithm(columns.activation_aware, grids.clipped, feeds_errors_back=True, needs_inputs=True),
    "smoothquant+gptq": Algorithm(columns.smoothing, feeds_errors_back=True, needs_inputs=True),
    "imported": Algorithm(needs_inputs=True),  # another tool's, which cannot be run again
}


def needs_calibration(recipe: Recipe) -> bool:
    inputs = recipe.scheme.inputs
    return ALGORITHMS[recipe.algorithm].needs_inputs or bool(inputs and inputs.is_static)


def quantize(
    siblings: Sequence[Tensor], recipe: Recipe, inputs: Statistics | None = None
) -> list[QuantizedWeight]:
    """Quantizes weights [N, K] that read one input."""
    algorithm, scheme = ALGORITHMS[recipe.algorithm], recipe.scheme
    feedback = importance = column_scale = input_scale = None
    if inputs is not None:
        feedback = Feedback(inputs, siblings) if algorithm.feeds_errors_back else None
        importance = feedback.importance if feedback else inputs.mean_squares

    if algorithm.scale_columns:
        column_scale = algorithm.scale_columns(columns.Evidence(siblings, scheme, inputs, importance))
    fit = partial(algorithm.fit_grid, importance=columns.after_scaling(importance, column_scale))
    weights = [numerics.quantize_weight(weight, scheme.weights, column_scale, fit) for weight in siblings]
    if feedback:
        weights = feedback.recode(siblings, weights)
    if inputs is not None:
        input_scale = inputs.static_scale(scheme.inputs, column_scale)
    return [weight._replace(input_scale=input_scale) for weight in weights]


def stand_ins(siblings: Sequence[Tensor], scheme: Scheme, x: Tensor) -> list[QuantizedWeight]:
    """Weights in any scheme, the cheapest way, for trying or timing its kernels on the input `x`."""
    inputs = Statistics(x.shape[1], x.device, with_gram=False)
    inputs.add(x)
    algorithm = "hqq" if scheme.weights.offsets else "search" if scheme.weights.column_scaled else "rtn"
    return quantize(siblings, Recipe(scheme, algorithm), inputs)
