"""Compiles kernels for a GPU that need not be present."""

import hashlib
import threading
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from qcompile._torch import inductor
from qcompile.kernels.triton.codegen import Kernel
from qcompile.kernels.triton.devices import Gpu
from qcompile.kernels.triton.interpreter import LANGUAGE_LOCK

_TYPES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.bool: "i1",
}

_under_way: dict[Kernel, threading.Lock] = {}


def start_building(kernels: Iterable[Kernel], gpu: Gpu, device: torch.device | None) -> None:
    """In Inductor's threads. All of Triton's compiler but its front end runs without the GIL."""
    for kernel in kernels:
        inductor.in_background(partial(compile_for, kernel, gpu, device))


def compile_for(kernel: Kernel, gpu: Gpu, device: torch.device | None = None) -> Any:
    """The `CompiledKernel`, for tensors aligned to 16 bytes. Each device needs an object of its own."""
    with _under_way.setdefault(kernel, threading.Lock()):
        return _compile(kernel, gpu, device)


def sources(kernels: Iterable[Kernel], gpu: Gpu) -> dict[str, str]:
    """Their Triton and PTX, by file name."""
    files = {}
    for kernel in kernels:
        # Kernels of other layers have the same names, and go into the same folder.
        stem = f"{kernel.name}_{hashlib.sha256(repr(kernel).encode()).hexdigest()[:6]}"
        files[f"{stem}.py"] = kernel.source
        files[f"{stem}.ptx"] = compile_for(kernel, gpu).asm["ptx"]
    return files


class _Source(ASTSource):
    """Only these two steps read `triton.language`, so only they wait for the interpreter."""

    def hash(self) -> Any:
        with LANGUAGE_LOCK:
            return super().hash()

    def make_ir(self, *arguments: Any) -> Any:
        with LANGUAGE_LOCK:
            return super().make_ir(*arguments)


@cache
def _compile(kernel: Kernel, gpu: Gpu, device: torch.device | None) -> Any:
    types = {name: _TYPES[dtype] for name, dtype in kernel.tensors}
    signature = {name: f"*{type}" for name, type in types.items()}
    signature |= {d.name: f"tensordesc<{types[d.base]}{list(d.block)}>" for d in kernel.descriptors}
    signature |= dict.fromkeys(kernel.sizes, "i32")
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(kernel.tensors))}
    compiled = triton.compile(
        _Source(kernel.function, signature, attrs=aligned),
        target=GPUTarget("cuda", gpu.capability, 32),
        options={
            "num_warps": kernel.warps,
            "num_stages": kernel.stages,
            "launch_pdl": kernel.starts_early,
            "enable_fp_fusion": True,  # which Triton 3.10 no longer does by default
        },
    )
    # Triton itself checks this only when it loads the kernel.
    if compiled.metadata.shared > gpu.shared_memory:
        raise triton.OutOfResources(compiled.metadata.shared, gpu.shared_memory, "shared memory")
    return compiled
