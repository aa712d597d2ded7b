"""Runs a family's kernels on tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from qcompile.gemm import GemmSpec
from qcompile.kernels.triton import codegen, offline, tiles
from qcompile.kernels.triton.arithmetic import Arithmetic
from qcompile.kernels.triton.codegen import Descriptor, Kernel
from qcompile.kernels.triton.devices import Gpu
from qcompile.kernels.triton.interpreter import interpret
from qcompile.kernels.triton.tiles import Family

Launcher = Callable[[Kernel, tuple[int, int, int]], Callable[..., None]]
"""Gives the function that runs a kernel over a grid."""


class Plan(NamedTuple):
    """The kernels that compute `gemm.qlinear` for the M of one family, in the order that they run."""

    arithmetic: Arithmetic
    family: Family
    kernels: list[Kernel]


def plan_for(spec: GemmSpec, gpu: Gpu, family: Family, inline_ptx: bool = True) -> Plan:
    arithmetic = Arithmetic(spec, gpu)
    if not inline_ptx:
        family = family._replace(tile=tiles.plain(arithmetic, family.most_rows))
    return Plan(arithmetic, family, codegen.kernels(arithmetic, family, inline_ptx))


def all_plans(spec: GemmSpec, gpu: Gpu, inline_ptx: bool = True) -> list[Plan]:
    return [plan_for(spec, gpu, family, inline_ptx) for family in tiles.families(Arithmetic(spec, gpu))]


def bind(plan: Plan, m: int, launcher: Launcher) -> Callable[..., None]:
    """A function of x, the packed tensors, the operands and the outputs, all contiguous and aligned.

    It runs on every call of a model, so all that can be worked out from M alone is worked out here.
    """
    arithmetic = plan.arithmetic
    spec, layout = arithmetic.spec, arithmetic.layout
    used = {name: dtype for kernel in plan.kernels for name, dtype in kernel.tensors}
    names = ["source" if "source" in used else "x", *layout.dtypes]
    names += [f"t{index}" for index in range(len(spec.operands))]
    names += ["fed"] if spec.feeds else [f"out{index}" for index in range(len(spec.outputs))]
    lengths = {
        "x": arithmetic.prepared.length,
        "partials": plan.family.tile.splits * layout.rows,
        "out0": spec.width(spec.outputs[0]),
    }
    scratch = {name: (m * lengths[name], dtype) for name, dtype in used.items() if name not in names}
    names += scratch
    descriptors = []
    for descriptor in (descriptor for kernel in plan.kernels for descriptor in kernel.descriptors):
        descriptors.append((_describing(descriptor, m), names.index(descriptor.base)))
        names.append(descriptor.name)
    launches = [
        (launcher(kernel, kernel.grid.at(m)), itemgetter(*map(names.index, kernel.parameters)))
        for kernel in plan.kernels
    ]

    def run(*tensors: Tensor) -> None:
        values: list[Any] = list(tensors)
        for size, dtype in scratch.values():
            values.append(tensors[0].new_empty(size, dtype=dtype))
        for describe, base in descriptors:
            values.append(describe(values[base]))
        for launch, pick in launches:
            launch(*pick(values), m)

    return run


def run(
    plan: Plan, x: Tensor, packed: Sequence[Tensor], operands: Sequence[Tensor], launcher: Launcher
) -> list[Tensor]:
    outputs = plan.arithmetic.empty_results(x)
    if len(x):
        bind(plan, len(x), launcher)(x.contiguous(), *packed, *map(Tensor.contiguous, operands), *outputs)
    return outputs


def launcher_for(gpu: Gpu, device: torch.device) -> Launcher:
    """A CUDA device has to be the current one. On the CPU, kernels are interpreted."""
    if device.type == "cpu":
        return partial(_emulated, gpu)
    return lambda kernel, grid: offline.compile_for(kernel, gpu, device)[grid]


def aligned(tensor: Tensor) -> Tensor:
    """As kernels are compiled to assume. A slice of another tensor may not be."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _emulated(gpu: Gpu, kernel: Kernel, grid: tuple[int, int, int]) -> Callable[..., None]:
    """Also compiles the kernel for `gpu`, as the interpreter accepts much that a GPU cannot run."""
    offline.compile_for(kernel, gpu)
    return lambda *arguments: interpret(kernel.function, grid, arguments)


def _describing(descriptor: Descriptor, m: int) -> Callable[[Tensor], TensorDescriptor]:
    first, *rest = descriptor.shape
    shape = [first * m if descriptor.per_row else first, *rest]
    return partial(
        TensorDescriptor, shape=shape, strides=list(descriptor.strides), block_shape=list(descriptor.block)
    )
