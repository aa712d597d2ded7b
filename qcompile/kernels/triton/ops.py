"""The torch operators that lowered graphs call."""

from typing import Any

import torch
from torch import Tensor

from qcompile.gemm import spec_for
from qcompile.kernels.triton import launch, offline
from qcompile.kernels.triton.codegen import Kernel
from qcompile.kernels.triton.devices import EMULATED, Gpu, gpu_at
from qcompile.kernels.triton.interpreter import interpret


@torch.library.triton_op("qcompile::triton_gemm", mutates_args=())
def triton_gemm(
    x: Tensor, packed: list[Tensor], operands: list[Tensor], key: str, inline_ptx: bool
) -> list[Tensor]:
    """Inductor traces through this, and launches the kernels from its own wrapper."""
    plan = launch.plan_for(spec_for(key), gpu_at(x.device), inline_ptx)
    return launch.run(plan, x, packed, operands, _launch_traceably)


@triton_gemm.register_kernel("cuda")
def _eagerly(
    x: Tensor, packed: list[Tensor], operands: list[Tensor], key: str, inline_ptx: bool
) -> list[Tensor]:
    plan = launch.plan_for(spec_for(key), gpu_at(x.device), inline_ptx)
    return launch.run(plan, x, packed, operands, launch.launch_now)


def _launch_traceably(kernel: Kernel, grid: tuple[Any, ...], arguments: list[Any]) -> None:
    traceable = torch.library.wrap_triton(kernel.function)
    traceable[grid](*arguments, num_warps=kernel.warps, num_stages=kernel.stages)


@torch.library.custom_op("qcompile::emulated_gemm", mutates_args=(), device_types="cpu")
def emulated_gemm(
    x: Tensor, packed: list[Tensor], operands: list[Tensor], key: str, architecture: str
) -> list[Tensor]:
    """Opaque to Inductor, which compiles the rest of the graph for the CPU."""
    gpu = EMULATED[architecture]
    return launch.run(launch.plan_for(spec_for(key), gpu), x, packed, operands, emulator(gpu))


@emulated_gemm.register_fake
def _shapes(
    x: Tensor, packed: list[Tensor], operands: list[Tensor], key: str, architecture: str
) -> list[Tensor]:
    return spec_for(key).empty_outputs(x)


def emulator(gpu: Gpu) -> launch.Launcher:
    """Compiles each kernel for `gpu`, as the interpreter accepts much that a GPU cannot run."""

    def emulate(kernel: Kernel, grid: tuple[Any, ...], arguments: list[Any]) -> None:
        offline.compile_for(kernel, gpu)
        interpret(kernel.function, grid, arguments)

    return emulate
