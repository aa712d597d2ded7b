"""How a layer's weights and inputs are quantized, as frozen values.

Formats are named tuples because FX can print those as arguments, which keeps every stage's graph runnable.
"""

from typing import Literal, NamedTuple

FP8_MAX = 448.0

NESTED_GROUP, NEST, LARGEST_MULTIPLE = 32, 128, 16
"""In a nested format, the scales of the groups within `NEST` values of K are multiples of one unit."""

GROUP_SIZES = (32, 64, 128, 256, 512, 1024)


def _grouping(group_size: int | str | None) -> str:
    return {None: "", "tensor": "/tensor"}.get(group_size, f"/g{group_size}")  # type: ignore[arg-type]


class WeightFormat(NamedTuple):
    dtype: Literal["int8", "int4", "fp8"]
    group_size: int | Literal["tensor"] | None = None
    """Consecutive K values that share a scale. `None` is one scale per output channel."""
    symmetric: bool = True
    centred: bool = False
    """Whether the mean row is subtracted and the columns are scaled before rounding."""
    column_scaled: bool = False
    """Whether the columns are divided by a scale before rounding, and the inputs multiplied by it."""
    nested: bool = False
    """For int4 in groups of 32: whether a group's scale takes four bits, beside four for its zero point."""
    offsets: bool = False
    """For int4: whether each group has a real offset in place of an integer zero point."""
    wide_scales: bool = False
    """Whether the groups' scales need more than bf16, as other tools' do."""
    permuted: bool = False
    """Whether the columns are stored in another order, so that those of a group lie together."""

    @property
    def bits(self) -> int:
        return 4 if self.dtype == "int4" else 8

    @property
    def group_length(self) -> int | None:
        """The group size, if scales are stored along K. A channel's offset is, repeated, to spare kernels."""
        if isinstance(self.group_size, int):
            return self.group_size
        return max(GROUP_SIZES) if self.offsets else None

    @property
    def has_zero_points(self) -> bool:
        return not (self.symmetric or self.offsets)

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
        """Whether one scale comes with the weights. Other scales are found at run time."""
        return self.group_size == "tensor"

    @property
    def group_length(self) -> int | None:
        """The group size, if scales change along K."""
        return self.group_size if isinstance(self.group_size, int) else None

    @property
    def has_row_scales(self) -> bool:
        """Static int8 has them too. No code stands for NaN, so a row with one gets NaN for its scale."""
        return self.group_size is None or (self.is_static and self.dtype == "int8")

    @property
    def has_constant_scale(self) -> bool:
        return self.is_static and not self.has_row_scales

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

    @property
    def in_full(self) -> str:
        """With what follows from the algorithm, which users do not choose but kernels depend on."""
        names = ("column_scaled", "nested", "offsets", "wide_scales", "permuted")
        traits = [name for name in names if getattr(self.weights, name)]
        return f"{self} ({', '.join(traits)})" if traits else str(self)


def is_valid(scheme: Scheme) -> bool:
    """Whether kernels can be generated for it. Options lead to no other, but a file might."""
    weights, inputs = scheme
    is_int4 = weights.dtype == "int4"
    return (
        weights.dtype in ("int8", "int4", "fp8")
        and weights.group_size in (*GROUP_SIZES, None, "tensor")
        and all(type(trait) is bool for trait in weights[2:])
        and (weights.symmetric or weights.dtype != "fp8")
        and weights.nested + weights.offsets + weights.wide_scales + weights.centred <= 1
        and weights.column_scaled + weights.centred + weights.permuted <= 1
        and (not weights.nested or (is_int4 and weights.group_size == NESTED_GROUP))
        and (not weights.offsets or (is_int4 and not weights.symmetric))
        and (not inputs or inputs.dtype in (("int8", "fp8") if is_int4 else (weights.dtype,)))
        and (not inputs or (inputs.group_size in (32, 64, 128, None, "tensor") and not weights.centred))
    )


class Recipe(NamedTuple):
    """All that a layer's codes depend on, but for its weights and its siblings'."""

    scheme: Scheme
    algorithm: str = "rtn"
    """A key of `algorithms.ALGORITHMS`."""
    cohort: int | None = None
    """Numbers the cohorts of a graph's records, for weights that have one."""


HEAD = Scheme(WeightFormat("int8", 128, centred=True))
"""Output heads: rounding their inputs, or their weights as they stand, costs more than all other layers."""
