"""What binds a weight to a scheme, whatever the options of a later compile."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from qcompile.numerics import QuantizedWeight
from qcompile.schemes import HEAD, Recipe


@dataclass(frozen=True, eq=False)
class Record:
    origin: Literal["calibrated", "released", "loaded", "imported"]
    recipe: Recipe | None
    """None if the layer is to stay in float."""
    reason: str | None = None
    error: float | None = None
    """Of the layer's output, relative to its RMS, on a sample of the calibration's rows."""
    cohort: object = None
    """Equal for layers that ask the same of their input. Only those can be siblings."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Those that led to the recipe."""

    @property
    def was_chosen(self) -> bool:
        """By the options, and not by the safeguard for heads."""
        return self.recipe != Recipe(HEAD)


def cohort_of(weight: QuantizedWeight) -> bytes:
    digest = hashlib.sha256()
    for vector in (weight.column_scale, weight.permutation, weight.input_scale):
        digest.update(b"-" if vector is None else vector.cpu().numpy().tobytes())
    return digest.digest()


def checked(
    paths: Sequence[str], floats: Sequence[Tensor], quantized: list[QuantizedWeight]
) -> list[QuantizedWeight]:
    """Any NaN or infinity ends up in a scale, though by way of the column scales in a sibling's too."""
    if all(weight.scale.isfinite().all() for weight in quantized):
        return quantized
    path = next(
        (path for path, weight in zip(paths, floats, strict=True) if not weight.isfinite().all()), paths[0]
    )
    raise not_finite(path)


def not_finite(path: str) -> ValueError:
    return ValueError(f"The weight of {path!r} holds NaN or infinity; mend it, or exclude the layer.")
