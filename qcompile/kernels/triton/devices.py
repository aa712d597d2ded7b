"""What code generation needs to know of a GPU."""

from functools import cache
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    model: str
    capability: int
    """Such as 90 for sm_90."""
    multiprocessors: int
    shared_memory: int
    """The most bytes that one block may ask for."""

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}"

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90


EMULATED = {
    gpu.architecture: gpu
    for gpu in (
        Gpu("NVIDIA A100-SXM4-80GB", 80, 108, 163 * 1024),
        Gpu("NVIDIA GeForce RTX 4090", 89, 128, 99 * 1024),
        Gpu("NVIDIA H100 80GB HBM3", 90, 132, 227 * 1024),
    )
}
"""The model that stands for each architecture when there is no GPU to ask."""


@cache
def gpu_at(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip or properties.major < 8:
        raise RuntimeError(
            f"qcompile's GPU kernels need an NVIDIA GPU of compute capability 8.0 or newer, which "
            f"{properties.name} is not; move the model to the CPU or compile it with another backend."
        )
    return Gpu(
        properties.name,
        10 * properties.major + properties.minor,
        properties.multi_processor_count,
        properties.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    )
