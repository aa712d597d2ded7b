"""The frozen description of one fused GEMM: what the passes hand to the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import sympy
import torch
from torch import Tensor

from qcompile import epilogue, numerics
from qcompile.schemes import Scheme

FLOAT_DTYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
"""The dtypes that kernels read and write."""

WIDEST_NORM = 16384
"""The largest K of a spec with a norm, whose kernel holds a whole row in registers or on the stack."""


class Operand(NamedTuple):
    """A contiguous tensor that an epilogue or a norm reads: a vector [N] or [K], or a matrix [M, N].

    A scale [1] is that of the static input format which the GEMM feeds, and is the last operand.
    The ends [E] of the experts' rows are the first operand.
    """

    kind: Literal["vector", "matrix", "scale", "ends"]
    dtype: torch.dtype


class Output(NamedTuple):
    """A contiguous [M, N] result, made from the products with one weight or with two of equal width."""

    weights: tuple[int, ...]
    epilogue: sympy.Expr
    dtype: torch.dtype


@dataclass(frozen=True)
class GemmSpec:
    """One input [M, K] times sibling weights [widths[i], K]. M is left to run time, and may be zero.

    Each weight and each operand has exactly one reader. A centred scheme has a single weight.
    """

    scheme: Scheme
    k: int
    widths: tuple[int, ...]
    input_dtype: torch.dtype
    operands: tuple[Operand, ...]
    outputs: tuple[Output, ...]
    norm: sympy.Expr | None = None
    """Applied to each row of the input before it is quantized."""
    is_fed: bool = False
    """Whether the input comes quantized from a GEMM that feeds this one."""
    is_prescaled: bool = False
    """Whether the input comes multiplied by the weights' column scales."""
    feeds: Scheme | None = None
    """Of the GEMM for which the one output is quantized, after it has been rounded to its dtype."""
    experts: int = 0
    """If there are any, each weight is a stack of that many, and each takes its own run of the rows."""

    @cached_property
    def key(self) -> str:
        """Readable text that tells all specs apart. Graph nodes carry it, and `spec_for` reverses it."""
        x = "x" if self.norm is None else epilogue.describe(self.norm)
        x = "fed " * self.is_fed + "prescaled " * self.is_prescaled + x
        tensors = [f"{x}: {FLOAT_DTYPES[self.input_dtype]}[M, {self.k}]"]
        for index, (kind, dtype) in enumerate(self.operands):
            what = f"ends of {self.experts} experts" if kind == "ends" else kind
            tensors.append(f"t{index}: {FLOAT_DTYPES.get(dtype) or f'i{8 * dtype.itemsize}'} {what}")
        outputs = [
            f"{epilogue.describe(output.epilogue)}: {FLOAT_DTYPES[output.dtype]}[M, {self.width(output)}]"
            for output in self.outputs
        ]
        key = f"{self.scheme.in_full}; {', '.join(tensors)} -> {', '.join(outputs)}"
        key += f" for {self.feeds.in_full}" if self.feeds else ""
        _SPECS.setdefault(key, self)
        return key

    def width(self, output: Output) -> int:
        return self.widths[output.weights[0]]

    def operands_of(self, expression: sympy.Expr) -> list[int]:
        used = expression.free_symbols
        return [index for index in range(len(self.operands)) if epilogue.operand(index) in used]

    def empty_outputs(self, x: Tensor) -> list[Tensor]:
        return [x.new_empty((x.shape[0], self.width(output)), dtype=output.dtype) for output in self.outputs]


_SPECS: dict[str, GemmSpec] = {}


def spec_for(key: str) -> GemmSpec:
    return _SPECS[key]


def qlinear(
    x: Any, weights: Sequence[numerics.QuantizedWeight], operands: Sequence[Tensor], key: str
) -> list[Any]:
    """What a kernel for the spec must compute, in plain torch. What is fed is a `QuantizedInput`."""
    spec = spec_for(key)
    leaves = {epilogue.operand(index): tensor.float() for index, tensor in enumerate(operands)}
    if spec.norm is not None:
        x = epilogue.evaluate(spec.norm, {**leaves, epilogue.ROW: x.float()})
    if spec.is_prescaled:
        weights = [weight._replace(column_scale=None) for weight in weights]
    if spec.scheme.inputs:
        if not spec.is_fed:
            x = numerics.quantize_input_for(x, spec.scheme.inputs, weights)
        x = numerics.dequantize_input(x)
    for index, weight in enumerate(weights):
        matrix = numerics.dequantize_weight(weight)
        leaves[epilogue.product(index)] = (
            numerics.linear_by_expert(x, matrix, operands[0], spec.widths[index], torch.float32)
            if spec.experts
            else numerics.linear(x, matrix, None, torch.float32)
        )
    results = [epilogue.evaluate(output.epilogue, leaves).to(output.dtype) for output in spec.outputs]
    if spec.feeds and (format := spec.feeds.inputs):
        return [numerics.quantize_input(results[0], format, operands[-1] if format.is_static else None)]
    return results
