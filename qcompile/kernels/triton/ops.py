"""The operator that lowered graphs call, and what Inductor's wrapper calls in its place."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from qcompile._torch import inductor
from qcompile.kernels.triton.dispatch import dispatcher_for


@torch.library.custom_op("qcompile::triton_gemm", mutates_args=())
def triton_gemm(
    x: Tensor, packed: list[Tensor], operands: list[Tensor], key: str, emulate: str | None
) -> list[Tensor]:
    dispatcher = dispatcher_for(key, str(x.device), emulate)
    outputs = dispatcher.arithmetic.empty_results(x)
    inputs = [tensor.contiguous() for tensor in (x, *packed, *operands)]
    # Triton launches on the current device, whichever holds the tensors. An index of -1 changes nothing.
    with torch.cuda.device(x.get_device()):
        dispatcher(*inputs, *outputs, len(x))
    return outputs


@triton_gemm.register_fake
def _(x: Tensor, packed: list[Tensor], operands: list[Tensor], key: str, emulate: str | None) -> list[Tensor]:
    return dispatcher_for(key, str(x.device), emulate).arithmetic.empty_results(x)


@inductor.lowers_to_direct_call(torch.ops.qcompile.triton_gemm.default)
def _(x: Any, packed: list[Any], operands: list[Any], key: str, emulate: str | None) -> inductor.DirectCall:
    rows = x.get_size()[0]
    arguments = key, str(x.get_device()), emulate
    return inductor.DirectCall(
        name=f"qcompile_triton_{hashlib.sha256(repr(arguments).encode()).hexdigest()[:10]}",
        loader=dispatcher_for,
        loader_arguments=arguments,
        inputs=list(map(inductor.contiguous, (x, *packed, *operands))),
        outputs=[((rows, width), dtype) for width, dtype in dispatcher_for(*arguments).arithmetic.results],
        sizes=[rows],
    )
