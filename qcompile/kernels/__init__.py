"""Generated GEMM kernels: vector C++ for CPUs and Triton for GPUs."""

import torch

from qcompile.kernels.cpp import CppTarget
from qcompile.kernels.cpp.isa import native_isa
from qcompile.kernels.target import Target


def target_for(device: torch.device, emulate: str | None) -> Target:
    if device.type == "cpu" and emulate is None:
        return CppTarget(native_isa())
    if device.type != "cpu" and emulate is not None:
        raise ValueError("emulate runs GPU kernels on CPU tensors; drop it, or move the model to the CPU.")
    from qcompile.kernels import triton  # importing Triton is slow, and it exists only on Linux

    return triton.target_for(device, emulate)
