"""Runs a spec's kernels for any M, known or symbolic."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qcompile.gemm import GemmSpec
from qcompile.kernels.triton import codegen, tiles
from qcompile.kernels.triton.arithmetic import Arithmetic
from qcompile.kernels.triton.codegen import Kernel
from qcompile.kernels.triton.devices import Gpu
from qcompile.kernels.triton.layout import LARGEST_BLOCK_M, ceil_div, round_up

Launcher = Callable[[Kernel, tuple[Any, ...], list[Any]], None]
"""Runs a kernel over a grid, with arguments."""


class Plan(NamedTuple):
    """Every kernel that a spec may need."""

    arithmetic: Arithmetic
    input_kernel: Kernel | None
    families: dict[tiles.Family, list[Kernel]]

    def kernels(self) -> Iterator[Kernel]:
        if self.input_kernel:
            yield self.input_kernel
        for kernels in self.families.values():
            yield from kernels


@cache
def plan_for(spec: GemmSpec, gpu: Gpu, inline_ptx: bool = True) -> Plan:
    return plan_with(spec, gpu, tiles.families(Arithmetic(spec, gpu)), inline_ptx)


def plan_with(spec: GemmSpec, gpu: Gpu, families: Sequence[tiles.Family], inline_ptx: bool = True) -> Plan:
    arithmetic = Arithmetic(spec, gpu)
    return Plan(
        arithmetic,
        codegen.input_kernel(arithmetic) if arithmetic.prepares_input else None,
        {family: codegen.gemm_kernels(arithmetic, family, inline_ptx) for family in families},
    )


def run(
    plan: Plan, x: Tensor, packed: list[Tensor], operands: list[Tensor], launcher: Launcher
) -> list[Tensor]:
    """Computes `gemm.qlinear` without a branch on M, which would cost a graph for each family.

    Every family that a symbolic M may fall in is launched, all but one of them over an empty grid.
    """
    arithmetic = plan.arithmetic
    m = x.shape[0]
    outputs = arithmetic.spec.empty_outputs(x)
    tensors = {"x": x.contiguous(), **dict(zip(arithmetic.layout.dtypes, packed, strict=True))}
    tensors |= {f"t{index}": operand.contiguous() for index, operand in enumerate(operands)}
    tensors |= {f"out{index}": output for index, output in enumerate(outputs)}
    for name, (dtype, values) in arithmetic.input_buffers.items():
        rows = m if name == "x_values" else round_up(m, LARGEST_BLOCK_M)
        tensors[name] = x.new_empty(rows * values, dtype=dtype)

    def launch(kernel: Kernel, *grid: Any) -> None:
        if not statically_known_true(grid[0] == 0):
            launcher(kernel, grid, [*(tensors[name] for name, _ in kernel.tensors), m])

    if plan.input_kernel:
        launch(plan.input_kernel, m)
    served = 0
    for (most_rows, tile), (gemm, *reductions) in plan.families.items():
        chosen = _is_positive(m - served) * (_is_positive(most_rows + 1 - m) if most_rows else 1)
        columns = sum(tiles.column_tiles(arithmetic, tile))
        programs = chosen * columns * ceil_div(m, tile.block_m)
        if most_rows and reductions and not statically_known_true(programs == 0):
            shape = tile.splits, most_rows, columns * tile.block_n
            tensors["partials"] = x.new_empty(shape, dtype=torch.float32)
        launch(gemm, programs, tile.splits)
        for reduction in reductions:
            launch(reduction, programs)
        served = most_rows or served
    return outputs


def launch_now(kernel: Kernel, grid: tuple[Any, ...], arguments: list[Any]) -> None:
    """The launcher for CUDA tensors. Triton uses the current device, whichever holds them."""
    with torch.cuda.device(arguments[0].device):
        kernel.function[grid](*arguments, num_warps=kernel.warps, num_stages=kernel.stages)


def _is_positive(size: Any) -> Any:
    """1 or 0, with no guard on a symbolic size."""
    return torch.sym_max(0, torch.sym_min(1, size))
