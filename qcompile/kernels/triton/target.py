"""The `Target` for a CUDA device, and for an emulated one."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qcompile.attention import AttentionSpec
from qcompile.gemm import GemmSpec
from qcompile.kernels.triton import attention, launch, layout, offline
from qcompile.kernels.triton.devices import EMULATED, Gpu, gpu_at
from qcompile.kernels.triton.dispatch import Dispatcher, dispatcher_for
from qcompile.numerics import QuantizedWeight
from qcompile.schemes import Scheme


@dataclass(frozen=True)
class TritonTarget:
    gpu: Gpu
    device: torch.device
    """The CPU, if the GPU is emulated."""

    @property
    def name(self) -> str:
        return self.gpu.architecture

    @property
    def is_gpu(self) -> bool:
        return True

    @property
    def has_fp8(self) -> bool:
        return self.gpu.has_fp8

    def pack(self, weights: Sequence[QuantizedWeight], scheme: Scheme) -> list[Tensor]:
        return layout.pack(weights, scheme, self.gpu)

    def unpack(
        self,
        packed: Sequence[Tensor],
        scheme: Scheme,
        k: int,
        widths: Sequence[int],
        index: int,
        rows: Tensor | range,
    ) -> QuantizedWeight:
        return layout.unpack(packed, layout.Layout(scheme, k, tuple(widths), self.gpu), index, rows)

    def packed_names(self, spec: GemmSpec) -> list[str]:
        return list(self._dispatcher(spec).arithmetic.layout.dtypes)

    def prepare(self, specs: Sequence[GemmSpec], rows: int | None) -> None:
        dispatchers = dict.fromkeys(map(self._dispatcher, specs))
        for dispatcher in dispatchers:
            dispatcher.companions = dispatcher.companions.union(dispatchers)
            if rows:
                dispatcher.start_building(rows)

    def kernel_names(self, spec: GemmSpec) -> list[str]:
        return self._dispatcher(spec).kernel_names

    def sources(self, spec: GemmSpec) -> dict[str, str]:
        plans = launch.all_plans(spec, self.gpu)
        return offline.sources((kernel for plan in plans for kernel in plan.kernels), self.gpu)

    def emit(self, graph: Graph, x: Node, packed: list[Node], operands: list[Node], spec: GemmSpec) -> Node:
        arguments = x, packed, operands, spec.key, self._emulate
        return graph.call_function(torch.ops.qcompile.triton_gemm.default, arguments)

    def attention_kernel(
        self, spec: AttentionSpec, queries: int | None, is_dense: bool
    ) -> attention.TritonAttention | None:
        is_decoding = is_dense and queries is not None and queries <= attention.MOST_QUERIES
        lacks_fp8 = torch.float8_e4m3fn in dict(spec.dtypes).values() and not self.has_fp8
        if not is_decoding or lacks_fp8 or max(spec.depth, spec.value_depth) > attention.DEEPEST_HEAD:
            return None
        return attention.attention_on(spec.key, str(self.device), self._emulate)

    @property
    def _emulate(self) -> str | None:
        return self.name if self.device.type == "cpu" else None

    def _dispatcher(self, spec: GemmSpec) -> Dispatcher:
        return dispatcher_for(spec.key, str(self.device), self._emulate)


def target_for(device: torch.device, emulate: str | None) -> TritonTarget:
    """For a CUDA device, or for the CPU with `emulate` one of "sm_80", "sm_89" and "sm_90"."""
    if device.type == "cuda" and emulate is None:
        return TritonTarget(gpu_at(device), device)
    if device.type == "cpu" and emulate is not None:
        return TritonTarget(EMULATED[emulate], device)
    raise ValueError(
        f"Triton kernels take CUDA tensors, or CPU tensors with the option emulate, but these are on "
        f"{device} with emulate={emulate!r}; move the model or change that option."
    )
