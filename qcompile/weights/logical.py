"""The logical weights of a group of siblings: worked out now, or as they were left."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from qcompile import algorithms
from qcompile._torch import subclasses
from qcompile.algorithms.statistics import Statistics
from qcompile.numerics import QuantizedWeight
from qcompile.reading import Reading, from_argument, matrix
from qcompile.schemes import InputFormat, Recipe, Scheme, WeightFormat
from qcompile.weights import calibrations, kinds, records, torchao
from qcompile.weights.calibrations import Codes


class Member(NamedTuple):
    path: str
    weight: Tensor
    reading: Reading

    @property
    def matrix(self) -> Tensor:
        """As [N, K]."""
        return matrix(subclasses.local(self.weight).detach(), self.reading)


def quantize_weights(
    weights: Sequence[Tensor],
    readings: Sequence[Any],
    format: WeightFormat,
    inputs: InputFormat | None,
    algorithm: str,
) -> list[QuantizedWeight]:
    """`quantize` as a node of a graph, which holds no user's names, and no tuple within a tuple."""
    recipe = Recipe(Scheme(format, inputs), algorithm)
    pairs = zip(weights, map(from_argument, readings), strict=True)
    return quantize([Member("a layer", *pair) for pair in pairs], recipe)


def quantize(members: Sequence[Member], recipe: Recipe) -> list[QuantizedWeight]:
    if not kinds.has_floats(members[0].weight):
        return [_as_it_stands(member, recipe) for member in members]
    if algorithms.needs_calibration(recipe):
        return [calibrated(member).on(member.weight.device) for member in members]
    return worked_out(members, recipe)


def worked_out(
    members: Sequence[Member], recipe: Recipe, inputs: Statistics | None = None
) -> list[QuantizedWeight]:
    paths, matrices = [member.path for member in members], [member.matrix for member in members]
    return records.checked(paths, matrices, algorithms.quantize(matrices, recipe, inputs))


def calibrated(member: Member) -> Codes:
    weight = subclasses.local(member.weight)
    codes = calibrations.codes_of(weight, member.reading)
    if not (codes and codes.are_for(weight)):
        raise ValueError(
            f"The weight of {member.path!r} has changed since it was calibrated; call qcompile.calibrate "
            "again, after any loading or change of dtype."
        )
    return codes


def _as_it_stands(member: Member, recipe: Recipe) -> QuantizedWeight:
    if held := kinds.held_by(member.weight):
        return held.logical()
    weight, _ = torchao.read(type(member.weight).__name__, member.weight)
    record = kinds.record_of(member.weight, member.reading)
    if record is None or (weight.format, records.cohort_of(weight)) != (recipe.scheme.weights, record.cohort):
        raise ValueError(
            f"The tensors within the weight of {member.path!r} were overwritten with another format or other "
            "scales for the input; load those with assign=True."
        )
    return weight
