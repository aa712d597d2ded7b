"""The `Target` for a CUDA device, and for an emulated one."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qcompile.gemm import GemmSpec
from qcompile.kernels.triton import launch, layout, offline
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
        files = {}
        for kernel in (kernel for plan in launch.all_plans(spec, self.gpu) for kernel in plan.kernels):
            # Kernels of other layers have the same names, and go into the same folder.
            stem = f"{kernel.name}_{hashlib.sha256(repr(kernel).encode()).hexdigest()[:6]}"
            files[f"{stem}.py"] = kernel.source
            files[f"{stem}.ptx"] = offline.compile_for(kernel, self.gpu).asm["ptx"]
        return files

    def emit(self, graph: Graph, x: Node, packed: list[Node], operands: list[Node], spec: GemmSpec) -> Node:
        arguments = x, packed, operands, spec.key, self._emulate
        return graph.call_function(torch.ops.qcompile.triton_gemm.default, arguments)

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
