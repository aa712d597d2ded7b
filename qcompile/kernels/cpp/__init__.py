"""The CPU target: threaded vector C++."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qcompile.attention import AttentionSpec
from qcompile.gemm import GemmSpec
from qcompile.kernels.cpp import launch, source
from qcompile.kernels.cpp.attention import CppAttention
from qcompile.kernels.cpp.isa import Isa
from qcompile.kernels.cpp.pack import pack, unpack
from qcompile.numerics import QuantizedWeight
from qcompile.schemes import Scheme


@dataclass(frozen=True)
class CppTarget:
    isa: Isa
    is_gpu = False
    has_fp8 = True

    @property
    def name(self) -> str:
        return self.isa.name

    def pack(self, weights: Sequence[QuantizedWeight], scheme: Scheme) -> list[Tensor]:
        return [pack(weights, scheme, self.isa)]

    def unpack(
        self,
        packed: Sequence[Tensor],
        scheme: Scheme,
        k: int,
        widths: Sequence[int],
        index: int,
        rows: Tensor | range,
    ) -> QuantizedWeight:
        return unpack(packed[0], scheme, self.isa, k, widths[:index], rows, widths[index])

    def packed_names(self, spec: GemmSpec) -> list[str]:
        return ["packed"]

    def prepare(self, specs: Sequence[GemmSpec], rows: int | None) -> None:
        for spec in specs:
            launch.start_build(spec, self.isa)

    def kernel_names(self, spec: GemmSpec) -> list[str]:
        return [launch.kernel_name(spec, self.isa)]

    def sources(self, spec: GemmSpec) -> dict[str, str]:
        return {f"{launch.kernel_name(spec, self.isa)}.cpp": source.render(spec, self.isa)}

    def emit(self, graph: Graph, x: Node, packed: list[Node], operands: list[Node], spec: GemmSpec) -> Node:
        arguments: Any = (x, *packed, operands, spec.key, self.name)
        return graph.call_function(torch.ops.qcompile.cpp_gemm.default, arguments)

    def attention_kernel(
        self, spec: AttentionSpec, queries: int | None, is_dense: bool
    ) -> CppAttention | None:
        # For a prompt in bf16, torch's kernel has the matrix unit, and ours only fp32 vectors.
        is_for_matrix_unit = self.isa.has_matrix_unit and dict(spec.dtypes)["keys"] == torch.bfloat16
        return None if is_for_matrix_unit and queries != 1 else CppAttention(spec, self.isa)
