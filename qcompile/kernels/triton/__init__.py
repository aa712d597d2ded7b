"""Generated Triton kernels for NVIDIA GPUs. `docs/gpu.md` is their manual."""

from qcompile.kernels.triton import ops  # Registers the operators that targets emit.
from qcompile.kernels.triton.target import target_for

__all__ = ["ops", "target_for"]
