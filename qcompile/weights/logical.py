"""The logical weights of a group of siblings: worked out now, or as calibration left them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from qcompile import algorithms
from qcompile.numerics import QuantizedWeight
from qcompile.schemes import InputFormat, Recipe, Scheme, WeightFormat
from qcompile.weights import calibrations


class Member(NamedTuple):
    path: str
    weight: Tensor
    transposed: bool

    @property
    def matrix(self) -> Tensor:
        """As [N, K]."""
        return self.weight.detach().t() if self.transposed else self.weight.detach()


def quantize_weights(
    weights: Sequence[Tensor],
    transposed: Sequence[bool],
    format: WeightFormat,
    inputs: InputFormat | None,
    algorithm: str,
) -> list[QuantizedWeight]:
    """`quantize` as a node of a graph, which holds no user's names, and no tuple within a tuple."""
    recipe = Recipe(Scheme(format, inputs), algorithm)
    return quantize([Member("a layer", *pair) for pair in zip(weights, transposed, strict=True)], recipe)


def quantize(members: Sequence[Member], recipe: Recipe) -> list[QuantizedWeight]:
    if algorithms.needs_calibration(recipe):
        return [_calibrated(member) for member in members]
    return checked(members, algorithms.quantize([member.matrix for member in members], recipe))


def checked(members: Sequence[Member], quantized: list[QuantizedWeight]) -> list[QuantizedWeight]:
    """Any NaN or infinity ends up in a scale, though by way of the column scales in a sibling's too."""
    if all(weight.scale.isfinite().all() for weight in quantized):
        return quantized
    path = next((member for member in members if not member.weight.isfinite().all()), members[0]).path
    raise ValueError(f"The weight of {path!r} holds NaN or infinity; mend it, or exclude the layer.")


def _calibrated(member: Member) -> QuantizedWeight:
    calibration = calibrations.of(member.weight, member.transposed)
    if not (calibration and calibration.codes and calibration.codes.are_for(member.weight)):
        raise ValueError(
            f"The weight of {member.path!r} has changed since it was calibrated; call qcompile.calibrate "
            "again, after any loading or change of dtype."
        )
    return calibration.codes.on(member.weight.device)
