"""Tries each kind of kernel on a small case before a GPU's results are trusted.

The fast kernels lean on inline PTX and on layouts that Triton does not promise to keep. Verdicts are kept in
Triton's cache, so each is reached once per GPU model, Triton version and kernel source.
"""

import hashlib
from pathlib import Path

import torch
import triton
from triton.runtime.cache import CacheManager, get_cache_manager

from qcompile import algorithms, epilogue
from qcompile.gemm import GemmSpec, Output, qlinear
from qcompile.kernels.triton import launch, layout
from qcompile.kernels.triton.codegen import Kernel
from qcompile.kernels.triton.devices import Gpu
from qcompile.kernels.triton.tiles import Family, Tile

_VERDICT = "qcompile-verdict"

_FEWEST_BLOCKS = 9
"""More than one of the longest groups."""

_TOLERANCE = 0.02
"""Of the result's RMS. Weights rounded to bf16 come to under half of it, and one misplaced weight to more."""


def may_use_inline_ptx(
    spec: GemmSpec, gpu: Gpu, family: Family, device: torch.device, launcher: launch.Launcher
) -> bool:
    """Whether the fast kernels are right here. Raises if the plain ones that replace them are wrong too."""
    for inline_ptx in (True, False):
        if _verdict(_trial(spec, gpu, family, inline_ptx), device, launcher):
            return inline_ptx
    raise RuntimeError(
        f"qcompile's {spec.scheme} kernels give wrong results on {gpu.model} with Triton "
        f"{triton.__version__}; choose another scheme or Triton version, and please report this."
    )


def kernels_to_try(spec: GemmSpec, gpu: Gpu, family: Family) -> list[Kernel]:
    """Those that `may_use_inline_ptx` will run first: none, if it has its verdict."""
    plan = _trial(spec, gpu, family, inline_ptx=True)
    return [] if _verdicts(plan).get_file(_VERDICT) else plan.kernels


def _trial(spec: GemmSpec, gpu: Gpu, family: Family, inline_ptx: bool) -> launch.Plan:
    tile = family.tile._replace(splits=min(family.tile.splits, 2))
    return launch.plan_for(_sample_of(spec, tile), gpu, family._replace(tile=tile), inline_ptx)


def _sample_of(spec: GemmSpec, tile: Tile) -> GemmSpec:
    """A small spec with the same main loop, which takes more turns than the pipeline has stages."""
    count = max(len(output.weights) for output in spec.outputs)
    result = epilogue.product(0) if count == 1 else epilogue.call("sub", *map(epilogue.product, range(2)))
    output = Output(tuple(range(count)), result, torch.float32)
    turns = max(tile.splits * (tile.stages + 1), layout.ceil_div(_FEWEST_BLOCKS, tile.blocks_per_turn))
    k, width = turns * tile.blocks_per_turn * layout.BLOCK_K, tile.block_n + layout.ROW_ALIGNMENT
    widths = (width,) * count
    return GemmSpec(spec.scheme, k, widths, spec.input_dtype, (), (output,), is_prescaled=spec.is_prescaled)


def _verdicts(plan: launch.Plan) -> CacheManager:
    identity = repr((plan.arithmetic.gpu, triton.__version__, plan.kernels))
    return get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())


def _verdict(plan: launch.Plan, device: torch.device, launcher: launch.Launcher) -> bool:
    store = _verdicts(plan)
    if path := store.get_file(_VERDICT):
        return Path(path).read_text() == "right"
    is_right = _matches_specification(plan, device, launcher)
    store.put("right" if is_right else "wrong", _VERDICT, binary=False)
    return is_right


def _matches_specification(plan: launch.Plan, device: torch.device, launcher: launch.Launcher) -> bool:
    spec = plan.arithmetic.spec
    most_rows, tile = plan.family
    generator = torch.Generator().manual_seed(0)

    def draw(rows: int) -> torch.Tensor:
        return torch.randn(rows, spec.k, generator=generator, dtype=torch.float32, device="cpu")

    x = draw(min(tile.block_m + 1, most_rows or tile.block_m + 1)).to(spec.input_dtype)
    weights = algorithms.stand_ins(list(map(draw, spec.widths)), spec.scheme, x)
    packed = [tensor.to(device) for tensor in layout.pack(weights, spec.scheme, plan.arithmetic.gpu)]
    (actual,) = launch.run(plan, x.to(device), packed, [], launcher)
    (expected,) = qlinear(x, weights, [], spec.key)
    return bool((actual.cpu() - expected).abs().max() <= _TOLERANCE * expected.square().mean().sqrt())
