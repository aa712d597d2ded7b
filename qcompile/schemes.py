"""How a layer's weights and inputs are quantized, as frozen values.

They are named tuples because FX can print those as arguments, which keeps every stage's graph runnable.
"""

from typing import Literal, NamedTuple

FP8_MAX = 448.0


def _grouping(group_size: int | str | None) -> str:
    return {None: "", "tensor": "/tensor"}.get(group_size, f"/g{group_size}")  # type: ignore[arg-type]


class WeightFormat(NamedTuple):
    dtype: Literal["int8", "int4", "fp8"]
    group_size: int | Literal["tensor"] | None = None
    """Consecutive K values that share a scale. `None` is one scale per output channel."""
    symmetric: bool = True
    centred: bool = False
    """Whether the mean row is subtracted and the columns are scaled before rounding."""

    @property
    def bits(self) -> int:
        return 4 if self.dtype == "int4" else 8

    @property
    def group_length(self) -> int | None:
        """The group size, if scales change along K."""
        return self.group_size if isinstance(self.group_size, int) else None

    @property
    def middle_code(self) -> int:
        """The code that stands for zero when the format is symmetric."""
        return 0 if self.dtype == "fp8" else 1 << (self.bits - 1)

    def __str__(self) -> str:
        unusual = self.symmetric == (self.dtype == "int4")
        symmetry = ("/sym" if self.symmetric else "/asym") if unusual else ""
        return f"{self.dtype}{_grouping(self.group_size)}{symmetry}{'/centred' if self.centred else ''}"


class InputFormat(NamedTuple):
    """Inputs are always symmetric."""

    dtype: Literal["int8", "fp8"]
    group_size: int | Literal["tensor"] | None = None
    """Consecutive K values of one row that share a scale. `None` is one scale per row."""

    @property
    def is_static(self) -> bool:
        """Whether one scale comes with the weights, for fp8 only. Other scales are found at run time."""
        return self.group_size == "tensor"

    @property
    def group_length(self) -> int | None:
        """The group size, if scales change along K."""
        return self.group_size if isinstance(self.group_size, int) else None

    @property
    def largest(self) -> float:
        return FP8_MAX if self.dtype == "fp8" else 127.0

    def __str__(self) -> str:
        return self.dtype + _grouping(self.group_size)


class Scheme(NamedTuple):
    """Valid pairs: any weights with no input format, int8 x int8, int4 x int8, int4 x fp8 and fp8 x fp8."""

    weights: WeightFormat
    inputs: InputFormat | None = None

    def __str__(self) -> str:
        return f"{self.weights} x {self.inputs}" if self.inputs else str(self.weights)


HEAD = Scheme(WeightFormat("int8", 128, centred=True))
"""Output heads: rounding their inputs, or their weights as they stand, costs more than all other layers."""
