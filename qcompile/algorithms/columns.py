"""Scales by which the columns of sibling weights are divided, and their input multiplied.

A column with a small scale is rounded finely, at the cost of the others in its group.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from qcompile import numerics
from qcompile.algorithms import grids
from qcompile.algorithms.statistics import Statistics, some_rows
from qcompile.numerics import SMALLEST_SCALE
from qcompile.schemes import Scheme

_TRIAL_ROWS = 256
"""Of the weights. Candidates differ by an exponent or two, which this many rows are enough to settle."""

_SHORT_GROUPS = 32, 64
_LARGEST_COLUMN = 4
"""With this, GPT-2's KL on WikiText-2's validation set is 10 to 19% lower than with equally large columns."""

_SMALLEST = 2**-10
"""Beside a largest scale of one, so that a scaled fp16 input neither overflows nor vanishes."""


class Evidence(NamedTuple):
    weights: Sequence[Tensor]
    scheme: Scheme
    inputs: Statistics | None
    importance: Tensor | None
    """What a squared error in each column costs."""


def by_weights(evidence: Evidence) -> Tensor:
    """Rounds columns of unusual size finely, as those tend to meet the largest inputs.

    Small ones are brought up to the median. In short groups large ones are enlarged further, but to no more
    than `_LARGEST_COLUMN` times the median. In long groups they would set every scale, and gain nothing.
    """
    sizes = typical_size(evidence.weights)
    sizes, group_size = sizes / sizes.median(), evidence.scheme.weights.group_size
    if group_size not in _SHORT_GROUPS:
        return _normalized(sizes.clamp_max(1).maximum(sizes / 2))
    return _normalized(sizes.minimum(1 / sizes).maximum(sizes / _LARGEST_COLUMN))


def activation_aware(evidence: Evidence) -> Tensor:
    """AWQ (Lin et al., 2023): the powers of the inputs' and the weights' sizes that cost least."""
    assert evidence.importance is not None
    importance, format = evidence.importance, evidence.scheme.weights
    rows, of_weights = some_rows(evidence.weights, _TRIAL_ROWS), typical_size(evidence.weights)
    of_inputs = _floored(importance.sqrt())

    def cost(scale: Tensor) -> Tensor:
        fit = partial(grids.clipped, importance=after_scaling(importance, scale))
        restored = numerics.dequantize_weight(numerics.quantize_weight(rows, format, scale, fit))
        return (restored - rows).square().sum(0) @ importance

    powers = [(inputs, weights) for inputs in (0, 0.2, 0.35, 0.5, 0.65) for weights in (0, 0.5, 1)]
    return _cheapest(cost, (of_weights**weights / of_inputs**inputs for inputs, weights in powers))


def smoothing(evidence: Evidence) -> Tensor:
    """SmoothQuant (Xiao et al., 2022): moves the inputs' outliers into the weights, as far as that pays."""
    assert evidence.inputs is not None
    inputs, (weight_format, input_format) = evidence.inputs, evidence.scheme
    rows = some_rows(evidence.weights, _TRIAL_ROWS)
    extremes = (chunk.abs().amax(0) for weight in evidence.weights for chunk in numerics.row_chunks(weight))
    of_weights, of_inputs = _floored(reduce(torch.maximum, extremes).float()), _floored(inputs.largest)

    def cost(scale: Tensor) -> Tensor:
        trial = numerics.quantize_weight(rows, weight_format, scale)
        trial = trial._replace(input_scale=inputs.static_scale(input_format, scale))
        return inputs.squared_error(rows, trial, input_format)[0]

    strengths = (0.25, 0.4, 0.5, 0.6, 0.75, 0.9)
    candidates = [of_weights ** (1 - strength) / of_inputs**strength for strength in strengths]
    return _cheapest(cost, [torch.ones_like(of_inputs), *candidates])


def typical_size(weights: Sequence[Tensor]) -> Tensor:
    """Each column's RMS, with every row at the same size: rows have scales of their own."""

    def squares(chunk: Tensor) -> Tensor:
        values = chunk.to(torch.float32, memory_format=torch.contiguous_format).square()
        return (values / values.sum(1, keepdim=True).clamp_min(SMALLEST_SCALE)).sum(0)

    total = reduce(torch.add, (squares(chunk) for weight in weights for chunk in numerics.row_chunks(weight)))
    return _floored(total.sqrt())


def after_scaling(importance: Tensor | None, column_scale: Tensor | None) -> Tensor | None:
    return importance if importance is None or column_scale is None else importance * column_scale.square()


def _floored(sizes: Tensor) -> Tensor:
    """A column that looks unused may not always be, and must not get an extreme scale for it."""
    relative = sizes / sizes.max().clamp_min(SMALLEST_SCALE)
    return relative.clamp_min(relative.median() / 16).clamp_min(_SMALLEST**2)


def _normalized(scale: Tensor) -> Tensor:
    return (scale / scale.max()).clamp_min(_SMALLEST)


def _cheapest(cost: Callable[[Tensor], Tensor], candidates: Iterable[Tensor]) -> Tensor:
    return min(map(_normalized, candidates), key=lambda scale: float(cost(scale)))
