"""Compiles kernels for a GPU that need not be present."""

from functools import cache
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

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
}


@cache
def compile_for(kernel: Kernel, gpu: Gpu, device: torch.device | None = None) -> Any:
    """The `CompiledKernel`, for tensors aligned to 16 bytes. Each device needs an object of its own."""
    types = {name: _TYPES[dtype] for name, dtype in kernel.tensors}
    signature = {name: f"*{type}" for name, type in types.items()}
    signature |= {d.name: f"tensordesc<{types[d.base]}{list(d.block)}>" for d in kernel.descriptors}
    signature["M"] = "i32"
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(kernel.tensors))}
    with LANGUAGE_LOCK:
        compiled = triton.compile(
            ASTSource(kernel.function, signature, attrs=aligned),
            target=GPUTarget("cuda", gpu.capability, 32),
            options={
                "num_warps": kernel.warps,
                "num_stages": kernel.stages,
                "launch_pdl": kernel.starts_early,
            },
        )
    # Triton itself checks this only when it loads the kernel.
    if compiled.metadata.shared > gpu.shared_memory:
        raise triton.OutOfResources(compiled.metadata.shared, gpu.shared_memory, "shared memory")
    return compiled
