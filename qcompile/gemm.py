"""The frozen description of one fused GEMM: what the passes hand to the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import sympy
import torch
from torch import Tensor

from qcompile import epilogue, numerics
from qcompile.schemes import Scheme

FLOAT_DTYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
"""The dtypes that kernels read and write."""


class Operand(NamedTuple):
    """A contiguous tensor that an epilogue reads: a vector [N] or a matrix [M, N]."""

    kind: Literal["vector", "matrix"]
    dtype: torch.dtype


class Output(NamedTuple):
    """A contiguous [M, N] result, made from the products with one weight or with two of equal width."""

    weights: tuple[int, ...]
    epilogue: sympy.Expr
    dtype: torch.dtype


@dataclass(frozen=True)
class GemmSpec:
    """One input [M, K] times sibling weights [widths[i], K]. M is left to run time, and may be zero.

    Each weight feeds exactly one output, and so does each operand. A centred scheme has a single weight.
    """

    scheme: Scheme
    k: int
    widths: tuple[int, ...]
    input_dtype: torch.dtype
    operands: tuple[Operand, ...]
    outputs: tuple[Output, ...]

    @cached_property
    def key(self) -> str:
        """Readable text that tells all specs apart. Graph nodes carry it, and `spec_for` reverses it."""
        tensors = [f"x: {FLOAT_DTYPES[self.input_dtype]}[M, {self.k}]"]
        for index, (kind, dtype) in enumerate(self.operands):
            tensors.append(f"t{index}: {FLOAT_DTYPES[dtype]} {kind}")
        outputs = [
            f"{epilogue.describe(output.epilogue)}: {FLOAT_DTYPES[output.dtype]}[M, {self.width(output)}]"
            for output in self.outputs
        ]
        key = f"{self.scheme}; {', '.join(tensors)} -> {', '.join(outputs)}"
        _SPECS.setdefault(key, self)
        return key

    def width(self, output: Output) -> int:
        return self.widths[output.weights[0]]

    def operands_of(self, output: Output) -> list[int]:
        used = output.epilogue.free_symbols
        return [index for index in range(len(self.operands)) if epilogue.operand(index) in used]

    def empty_outputs(self, x: Tensor) -> list[Tensor]:
        return [x.new_empty((x.shape[0], self.width(output)), dtype=output.dtype) for output in self.outputs]


_SPECS: dict[str, GemmSpec] = {}


def spec_for(key: str) -> GemmSpec:
    return _SPECS[key]


def qlinear(
    x: Tensor, weights: Sequence[numerics.QuantizedWeight], operands: Sequence[Tensor], key: str
) -> list[Tensor]:
    """What a kernel for the spec must compute, in plain torch."""
    spec = spec_for(key)
    if spec.scheme.inputs:
        x = numerics.dequantize_input(numerics.quantize_input(x, spec.scheme.inputs))
    leaves = {epilogue.operand(index): tensor.float() for index, tensor in enumerate(operands)}
    for index, weight in enumerate(weights):
        matrix = numerics.dequantize_weight(weight)
        leaves[epilogue.product(index)] = numerics.linear(x, matrix, None, torch.float32)
    return [epilogue.evaluate(output.epilogue, leaves).to(output.dtype) for output in spec.outputs]
