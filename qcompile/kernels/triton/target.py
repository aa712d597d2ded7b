"""The `Target` for a CUDA device, and for an emulated one."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qcompile.gemm import GemmSpec
from qcompile.kernels.triton import launch, layout, offline, selfcheck
from qcompile.kernels.triton.devices import EMULATED, Gpu, gpu_at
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

    def prepare(self, spec: GemmSpec) -> list[str]:
        note = "" if self._uses_inline_ptx(spec) else " (without inline PTX, which failed its self-check)"
        return list(dict.fromkeys(kernel.name + note for kernel in self._plan(spec).kernels()))

    def sources(self, spec: GemmSpec) -> dict[str, str]:
        files = {}
        for index, kernel in enumerate(self._plan(spec).kernels()):
            files[f"{index}_{kernel.name}.py"] = kernel.source
            files[f"{index}_{kernel.name}.ptx"] = offline.compile_for(kernel, self.gpu).asm["ptx"]
        return files

    def emit(self, graph: Graph, x: Node, packed: list[Node], operands: list[Node], spec: GemmSpec) -> Node:
        arguments = x, packed, operands, spec.key
        if self._is_emulated:
            return graph.call_function(torch.ops.qcompile.emulated_gemm.default, (*arguments, self.name))
        inline_ptx = self._uses_inline_ptx(spec)
        return graph.call_function(torch.ops.qcompile.triton_gemm.default, (*arguments, inline_ptx))

    @property
    def _is_emulated(self) -> bool:
        return self.device.type == "cpu"

    def _uses_inline_ptx(self, spec: GemmSpec) -> bool:
        return self._is_emulated or selfcheck.may_use_inline_ptx(
            spec, self.gpu, self.device, launch.launch_now
        )

    def _plan(self, spec: GemmSpec) -> launch.Plan:
        return launch.plan_for(spec, self.gpu, self._uses_inline_ptx(spec))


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
