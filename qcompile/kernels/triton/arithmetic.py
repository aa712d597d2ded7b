"""How a spec's products are put to the tensor cores, whatever the tile."""

from dataclasses import dataclass
from functools import cached_property

import torch

from qcompile.gemm import GemmSpec
from qcompile.kernels.triton.devices import Gpu
from qcompile.kernels.triton.layout import BLOCK_K, Layout

_LONGEST_INT32_SUM = 2**31 // (255 * 127)


@dataclass(frozen=True)
class Arithmetic:
    spec: GemmSpec
    gpu: Gpu

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.spec.scheme, self.spec.k, self.spec.widths, self.gpu)

    @property
    def terms(self) -> int:
        """How many rows of the tensor cores' operand add up to one input row.

        Three bf16 terms hold all 24 bits of an fp32, where tf32 would keep 11, and a fourth of zeros makes
        a power of two. Two hold 16 bits of a 16-bit input times its column scale.
        """
        if self.spec.scheme.inputs:
            return 1
        if self.spec.input_dtype == torch.float32:
            return 4
        return 2 if self.spec.scheme.weights.centred else 1

    @property
    def operand_dtype(self) -> torch.dtype:
        """Of both sides of `tl.dot`."""
        if inputs := self.spec.scheme.inputs:
            return torch.int8 if inputs.dtype == "int8" else torch.float8_e4m3fn
        return self.spec.input_dtype if self.terms == 1 else torch.bfloat16

    @property
    def prepares_input(self) -> bool:
        """Whether a first kernel quantizes the input, splits it into terms, or aligns its rows."""
        return self.operand_dtype != self.spec.input_dtype or self.terms > 1 or self.spec.k % 16 != 0

    @property
    def scales_weights(self) -> bool:
        """Whether group scales go into the weights, which rounds those to the model's 16-bit dtype.

        The tensor cores then run through all of K without stopping for a group's sum to be scaled.
        """
        weights, inputs = self.spec.scheme
        return weights.bits == 4 and bool(weights.group_length) and not inputs and self.terms == 1

    @property
    def depth(self) -> int:
        """The K values in one `tl.dot`."""
        return BLOCK_K if self.scales_weights else self.layout.uniform_depth

    @property
    def scales_sums_by_weight(self) -> bool:
        return bool(self.spec.scheme.weights.group_length) and not self.scales_weights

    @property
    def scales_sums_by_input(self) -> bool:
        return bool(self.spec.scheme.inputs and self.spec.scheme.inputs.group_size)

    @property
    def corrects_zero_point(self) -> bool:
        """An int8 code less its zero point needs nine bits, so the zero point meets the inputs' sum."""
        return not self.layout.in_words and not self.spec.scheme.weights.symmetric

    @property
    def sums_each_dot(self) -> bool:
        """Whether every `tl.dot` starts from zero, and ordinary arithmetic adds it to the fp32 total."""
        overflows = self.operand_dtype == torch.int8 and self.spec.k > _LONGEST_INT32_SUM
        return (
            self.scales_sums_by_weight or self.scales_sums_by_input or self.corrects_zero_point or overflows
        )

    @property
    def input_buffers(self) -> dict[str, tuple[torch.dtype, int]]:
        """What the first kernel writes: each buffer's dtype, and its values for one input row.

        `x_values` is [M, values]. The others are [values, M], with M padded so that loads need no mask.
        """
        weights, inputs = self.spec.scheme
        k = self.layout.padded_k
        buffers = {}
        if self.prepares_input:
            buffers["x_values"] = self.operand_dtype, self.terms * k
        if inputs:
            buffers["x_scale"] = torch.float32, k // (inputs.group_size or k)
        if self.corrects_zero_point:
            buffers["x_sum"] = torch.int32, k // self.depth
        if weights.centred:
            buffers["x_dot_mean"] = torch.float32, 1
        return buffers
