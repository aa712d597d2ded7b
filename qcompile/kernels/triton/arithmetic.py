"""How a spec's products are put to the tensor cores, whatever the tile."""

from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import torch

from qcompile.gemm import GemmSpec
from qcompile.kernels.triton.devices import Gpu
from qcompile.kernels.triton.layout import BLOCK_K, Layout

_LONGEST_INT32_SUM = 2**31 // (255 * 127)


class PreparedInput(NamedTuple):
    """The one buffer that holds an input as the main loop reads it.

    It has the shape [M, length], but is laid out as the values [M, values] and then each section
    [words, M], in words of 32 bits.
    """

    dtype: torch.dtype
    values: int
    sections: dict[str, int]

    def start(self, section: str | None) -> int:
        """The elements before the section, for each input row."""
        before = takewhile(lambda name: name != section, self.sections)
        return self.values + sum(self.sections[name] for name in before) * 4 // self.dtype.itemsize

    @property
    def length(self) -> int:
        return self.start(None)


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
    def scales_columns(self) -> bool:
        weights = self.spec.scheme.weights
        return weights.centred or (weights.column_scaled and not self.spec.is_prescaled)

    @property
    def prepares_input(self) -> bool:
        """Whether the main loop reads the input normalized, scaled, quantized, split, or in aligned rows."""
        is_converted = self.operand_dtype != self.spec.input_dtype or self.terms > 1
        return is_converted or self.spec.norm is not None or self.scales_columns or self.spec.k % 16 != 0

    @property
    def scales_weights(self) -> bool:
        """Whether group scales go into the weights, which rounds those to the model's 16-bit dtype.

        The tensor cores then run through all of K without stopping for a group's sum to be scaled.
        """
        weights, inputs = self.spec.scheme
        scales_fit = bool(weights.group_length) and not (
            weights.wide_scales and self.spec.input_dtype == torch.bfloat16
        )
        return weights.bits == 4 and scales_fit and not inputs and self.terms == 1

    @property
    def depth(self) -> int:
        """The K values in one `tl.dot`."""
        return BLOCK_K if self.scales_weights else self.layout.uniform_depth

    @property
    def scales_sums_by_weight(self) -> bool:
        return bool(self.spec.scheme.weights.group_length) and not self.scales_weights

    @property
    def scales_sums_by_input(self) -> bool:
        return bool(self.spec.scheme.inputs and self.spec.scheme.inputs.group_length)

    @property
    def corrects_zero_point(self) -> bool:
        """An int8 code less its zero point needs nine bits, so the zero point meets the inputs' sum."""
        return not self.layout.in_words and not self.spec.scheme.weights.symmetric

    @property
    def adds_offsets(self) -> bool:
        """Whether a group's offset meets the inputs' sum, as it has not gone into the weights."""
        return self.spec.scheme.weights.offsets and not self.scales_weights

    @property
    def reads_input_sums(self) -> bool:
        """Whether the quantizer leaves the sum of the codes in each dot."""
        return self.corrects_zero_point or (self.adds_offsets and self.spec.scheme.inputs is not None)

    @property
    def sums_each_dot(self) -> bool:
        """Whether every `tl.dot` starts from zero, and ordinary arithmetic adds it to the fp32 total."""
        overflows = self.operand_dtype == torch.int8 and self.spec.k > _LONGEST_INT32_SUM
        # Hopper adds fp8 products with about 14 bits, which will do for one block and no more.
        loses_bits = self.operand_dtype == torch.float8_e4m3fn
        is_scaled = self.scales_sums_by_weight or self.scales_sums_by_input or self.corrects_zero_point
        return is_scaled or overflows or loses_bits

    @property
    def leaves_registers_in_use(self) -> bool:
        """Whether unpacked weights on the left of a dot are still being read when the loop goes on."""
        return self.gpu.has_wgmma and self.layout.in_words and not self.sums_each_dot

    @cached_property
    def fed(self) -> "Arithmetic | None":
        """Stands for the GEMM that this one feeds, as far as its input goes."""
        if not self.spec.feeds:
            return None
        (output,) = self.spec.outputs
        spec = GemmSpec(self.spec.feeds, self.spec.width(output), (), output.dtype, (), (), is_prescaled=True)
        return Arithmetic(spec, self.gpu)

    @property
    def results(self) -> list[tuple[int, torch.dtype]]:
        """The width and dtype of each tensor that the kernels hand back."""
        if self.fed:
            return [(self.fed.prepared.length, self.fed.operand_dtype)]
        return [(self.spec.width(output), output.dtype) for output in self.spec.outputs]

    def empty_results(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [x.new_empty((x.shape[0], width), dtype=dtype) for width, dtype in self.results]

    @property
    def input_stride(self) -> int:
        """Of the rows that the main loop reads."""
        return self.layout.padded_k if self.prepares_input else self.spec.k

    @property
    def prepared(self) -> PreparedInput:
        weights, inputs = self.spec.scheme
        k = self.layout.padded_k
        sections = {
            "scale": k // (inputs.group_length or k) if inputs and not inputs.has_constant_scale else 0,
            "sum": k // self.depth if self.reads_input_sums else 0,
            "dot_mean": int(weights.centred),
        }
        return PreparedInput(self.operand_dtype, self.terms * k, sections)
