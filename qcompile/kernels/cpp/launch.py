"""Builds the kernels and calls them: as a torch op, and directly from Inductor's wrapper code."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qcompile._torch import inductor
from qcompile.gemm import GemmSpec, spec_for
from qcompile.kernels.cpp import source
from qcompile.kernels.cpp.isa import ISAS, Isa

Kernel = Callable[..., None]

# Input codes match the specification bit for bit only if the compiler keeps every rounding.
# Where a tile's loop starts decides two percent of its time.
FLAGS = ("-ffp-contract=off", "-fno-fast-math", "-falign-loops=64")
_builds: dict[str, Callable[[], Kernel]] = {}


def name_of(code: str, isa: Isa) -> str:
    return f"qcompile_{isa.name}_{hashlib.sha256(code.encode()).hexdigest()[:10]}"


def warm_up(isa: Isa) -> None:
    inductor.warm_up_cpp_toolchain(isa.flags + FLAGS, isa.system_headers)


def build(code: str, parameters: Sequence[tuple[str, str]], isa: Isa) -> Callable[[], Kernel]:
    """Compiles in the background, unless a cache has the kernel. The result waits for it."""
    if code not in _builds:
        types = [source.binding_type(type) for type, _ in parameters]
        _builds[code] = inductor.build_cpp(code, types, isa.flags + FLAGS, isa.system_headers)
    return _builds[code]


def kernel_name(spec: GemmSpec, isa: Isa) -> str:
    return name_of(source.render(spec, isa), isa)


def start_build(spec: GemmSpec, isa: Isa) -> Callable[[], Kernel]:
    return build(source.render(spec, isa), source.parameters(spec), isa)


def load_kernel(key: str, isa: str) -> Kernel:
    return start_build(spec_for(key), ISAS[isa])()


@torch.library.custom_op("qcompile::cpp_gemm", mutates_args=(), device_types="cpu")
def cpp_gemm(x: Tensor, packed: Tensor, operands: list[Tensor], key: str, isa: str) -> list[Tensor]:
    spec = spec_for(key)
    outputs = spec.empty_outputs(x)
    inputs = [tensor.contiguous() for tensor in (x, packed, *operands)]
    load_kernel(key, isa)(*inputs, *outputs, len(x), *source.fixed_sizes(spec))
    return outputs


@cpp_gemm.register_fake
def _(x: Tensor, packed: Tensor, operands: list[Tensor], key: str, isa: str) -> list[Tensor]:
    return spec_for(key).empty_outputs(x)


@inductor.lowers_to_direct_call(torch.ops.qcompile.cpp_gemm.default)
def _(x: Any, packed: Any, operands: list[Any], key: str, isa: str) -> inductor.DirectCall:
    spec, rows = spec_for(key), x.get_size()[0]
    return inductor.DirectCall(
        name=kernel_name(spec, ISAS[isa]),
        loader=load_kernel,
        loader_arguments=(key, isa),
        inputs=list(map(inductor.contiguous, (x, packed, *operands))),
        outputs=[((rows, spec.width(output)), output.dtype) for output in spec.outputs],
        sizes=[rows, *source.fixed_sizes(spec)],
    )
