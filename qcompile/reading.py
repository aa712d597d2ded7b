"""How a product reads its matrix [N, K] from a parameter."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import pad

EXPERT_ROWS = 64
"""Each expert's rows are padded to a multiple of this, so that all start at a kernel's tile."""

type Strided = tuple[tuple[int, ...], tuple[int, ...], int]
"""Sizes, strides and an offset."""


class Part(NamedTuple):
    """A slice, a regrouping or a stack of experts. Each view is of the contiguous form of the one before.

    The last view is [N, K], or [E, N, K] for experts, which are quantized as one tall matrix.
    """

    views: tuple[Strided, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.views[-1][0]


type Reading = bool | Part
"""False for a parameter that is [N, K] as it stands, and True for one that is [K, N]."""


def sizes(shape: Sequence[int], reading: Reading) -> tuple[int, int]:
    """N and K, of one expert if there are several."""
    *_, n, k = reading.shape if isinstance(reading, Part) else shape[:: -1 if reading else 1]
    return n, k


def experts(reading: Reading) -> int:
    return reading.shape[0] if isinstance(reading, Part) and len(reading.shape) == 3 else 0


def matrix(weight: Tensor, reading: Reading) -> Tensor:
    if not isinstance(reading, Part):
        return weight.t() if reading else weight
    for size, stride, offset in reading.views:
        weight = weight.contiguous()
        weight = weight.as_strided(size, stride, weight.storage_offset() + offset)
    if experts(reading) and (missing := -weight.shape[1] % EXPERT_ROWS):
        weight = pad(weight, (0, 0, 0, missing))
    return weight.flatten(0, -2)


def matrix_shape(shape: Sequence[int], reading: Reading) -> tuple[int, int]:
    n, k = sizes(shape, reading)
    return (experts(reading) * (n + -n % EXPERT_ROWS) or n), k


def is_whole(shape: Sequence[int], reading: Reading) -> bool:
    """Whether the matrix holds all of the parameter's values."""
    return not isinstance(reading, Part) or math.prod(reading.shape) == math.prod(shape)


def parameter(values: Tensor, shape: Sequence[int], reading: Reading) -> Tensor:
    """The contiguous tensor whose `matrix` is `values`, for a reading that is whole."""
    if not isinstance(reading, Part):
        return values.t().contiguous() if reading else values
    if experts(reading):
        values = values.unflatten(0, (experts(reading), -1))[:, : reading.shape[1]]
    for size, stride, offset in reversed(reading.views):
        values, view = values.new_empty(shape), values.reshape(size)
        values.as_strided(size, stride, offset).copy_(view)
    return values


def as_argument(reading: Reading) -> Any:
    """FX can print no named tuple within a list."""
    return reading.views if isinstance(reading, Part) else reading


def from_argument(argument: Any) -> Reading:
    if isinstance(argument, bool):
        return argument
    return Part(tuple((tuple(size), tuple(stride), offset) for size, stride, offset in argument))
