"""Tries each kind of kernel on a small case before a GPU's results are trusted.

The fast kernels lean on inline PTX and on layouts that Triton does not promise to keep. Verdicts are kept in
Triton's cache, so each is reached once per GPU model, Triton version and kernel source.
"""

import hashlib
from functools import cache
from pathlib import Path

import torch
import triton
from triton.runtime.cache import get_cache_manager

from qcompile import epilogue, numerics
from qcompile.gemm import GemmSpec, Output, qlinear
from qcompile.kernels.triton import launch, layout, tiles
from qcompile.kernels.triton.arithmetic import Arithmetic
from qcompile.kernels.triton.devices import Gpu

_WIDTH = layout.LARGEST_BLOCK_N + 16
_DEPTH = 9 * layout.BLOCK_K
"""More blocks than a pipeline has stages, even when split in two, and more than one of the longest groups."""

_TOLERANCE = 0.02
"""Of the result's RMS. Weights rounded to bf16 come to under half of it, and one misplaced weight to more."""


@cache
def may_use_inline_ptx(spec: GemmSpec, gpu: Gpu, device: torch.device, launcher: launch.Launcher) -> bool:
    """Whether the fast kernels are right here. Raises if the plain ones that replace them are wrong too."""
    sample = _sample_of(spec)
    families = [
        tiles.Family(most_rows, tile._replace(splits=min(tile.splits, 2)))
        for most_rows, tile in tiles.families(Arithmetic(spec, gpu))
    ]
    for inline_ptx in (True, False):
        plans = (launch.plan_with(sample, gpu, [family], inline_ptx) for family in families)
        if all(_verdict(plan, device, launcher) for plan in plans):
            return inline_ptx
    raise RuntimeError(
        f"qcompile's {spec.scheme} kernels give wrong results on {gpu.model} with Triton "
        f"{triton.__version__}; choose another scheme or Triton version, and please report this."
    )


def _sample_of(spec: GemmSpec) -> GemmSpec:
    """A small spec with the same main loop."""
    count = max(len(output.weights) for output in spec.outputs)
    result = epilogue.product(0) if count == 1 else epilogue.call("sub", *map(epilogue.product, range(2)))
    output = Output(tuple(range(count)), result, torch.float32)
    return GemmSpec(spec.scheme, _DEPTH, (_WIDTH,) * count, spec.input_dtype, (), (output,))


def _verdict(plan: launch.Plan, device: torch.device, launcher: launch.Launcher) -> bool:
    identity = repr((plan.arithmetic.gpu, triton.__version__, list(plan.kernels())))
    store = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
    if path := store.get_file("qcompile-verdict"):
        return Path(path).read_text() == "right"
    is_right = _matches_specification(plan, device, launcher)
    store.put("right" if is_right else "wrong", "qcompile-verdict", binary=False)
    return is_right


def _matches_specification(plan: launch.Plan, device: torch.device, launcher: launch.Launcher) -> bool:
    spec = plan.arithmetic.spec
    ((most_rows, tile),) = plan.families
    generator = torch.Generator().manual_seed(0)

    def draw(rows: int) -> torch.Tensor:
        return torch.randn(rows, spec.k, generator=generator, dtype=torch.float32, device="cpu")

    x = draw(min(tile.block_m + 1, most_rows or tile.block_m + 1)).to(spec.input_dtype)
    weights = [numerics.quantize_weight(draw(n), spec.scheme.weights) for n in spec.widths]
    packed = [tensor.to(device) for tensor in layout.pack(weights, spec.scheme, plan.arithmetic.gpu)]
    (actual,) = launch.run(plan, x.to(device), packed, [], launcher)
    (expected,) = qlinear(x, weights, [], spec.key)
    return bool((actual.cpu() - expected).abs().max() <= _TOLERANCE * expected.square().mean().sqrt())
