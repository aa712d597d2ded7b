"""What the compiler needs from a kind of device."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor
from torch.fx import Graph, Node

from qcompile.attention import AttentionSpec
from qcompile.gemm import GemmSpec
from qcompile.numerics import QuantizedWeight
from qcompile.schemes import Scheme


class AttentionKernel(Protocol):
    @property
    def spec(self) -> AttentionSpec: ...

    @property
    def name(self) -> str: ...

    def start_building(self) -> object: ...

    def sources(self) -> dict[str, str]:
        """The generated code, by file name."""

    def emit(self, graph: Graph, tensors: list[Node]) -> Node:
        """Adds the call that computes `attention.attend`."""


class Target(Protocol):
    @property
    def name(self) -> str:
        """Such as "avx2" or "sm_90". Targets of one name and device share packed weights."""

    @property
    def is_gpu(self) -> bool:
        """True of an emulated one too. Only its specs may feed another, be fed or be prescaled."""

    @property
    def has_fp8(self) -> bool:
        """Whether schemes with fp8 weights or inputs can run."""

    def pack(self, weights: Sequence[QuantizedWeight], scheme: Scheme) -> list[Tensor]:
        """Lays sibling weights out for the kernels: one copy for every M, input dtype and epilogue."""

    def unpack(
        self,
        packed: Sequence[Tensor],
        scheme: Scheme,
        k: int,
        widths: Sequence[int],
        index: int,
        rows: Tensor | range,
    ) -> QuantizedWeight:
        """Some rows of one sibling, exactly as they went into `pack`. A range starts at a multiple of 64."""

    def packed_names(self, spec: GemmSpec) -> list[str]:
        """Of those tensors. On a GPU, `column_scale` and `input_scale` are for producers to read too."""

    def prepare(self, specs: Sequence[GemmSpec], rows: int | None) -> None:
        """Starts to build, in parallel, the kernels of specs whose first call has this M, if it is known."""

    def kernel_names(self, spec: GemmSpec) -> list[str]:
        """For the report. The list may grow as other M are met."""

    def sources(self, spec: GemmSpec) -> dict[str, str]:
        """The generated code, by file name."""

    def emit(self, graph: Graph, x: Node, packed: list[Node], operands: list[Node], spec: GemmSpec) -> Node:
        """Adds the call that computes `gemm.qlinear` for `x` [M, K], and returns its list of outputs.

        `x` and the operands may have any strides.
        """

    def attention_kernel(
        self, spec: AttentionSpec, queries: int | None, is_dense: bool
    ) -> AttentionKernel | None:
        """None where torch's own attention is the better.

        `queries` is S, if that is fixed. `is_dense` tells whether the keys and values are contiguous.
        """
