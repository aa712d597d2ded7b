"""Decoding attention on a GPU. Programs share out the keys, and a second kernel merges their parts."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
import triton
from torch import Tensor
from torch.fx import Graph, Node

from qcompile._torch import inductor
from qcompile.attention import AttentionSpec, attention_for
from qcompile.kernels.triton import launch, offline
from qcompile.kernels.triton.codegen import TEMPLATES, Grid, Kernel
from qcompile.kernels.triton.devices import EMULATED, Gpu, gpu_at
from qcompile.kernels.triton.layout import ceil_div

MOST_QUERIES = 8
"""Tokens at a time. A prompt goes to torch's own kernels."""
DEEPEST_HEAD = 256

_ROWS = 16
"""Queries of one group in a program: the fewest that a tensor core takes."""
_BLOCK_BYTES = 16 << 10
"""Of keys as they are multiplied. With the values and two stages, that fits any GPU's shared memory."""
_MOST_SPLITS = 32
_PROGRAMS_A_MULTIPROCESSOR = 2
_MASK_STRIDES = ("mask_batch", "mask_head", "mask_token")


@dataclass(frozen=True)
class TritonAttention:
    """Called with the spec's tensors and the result, all contiguous."""

    spec: AttentionSpec
    gpu: Gpu
    device: torch.device

    @property
    def name(self) -> str:
        return f"qcompile_attention_{hashlib.sha256(self.kernels[0].source.encode()).hexdigest()[:10]}"

    @cached_property
    def multiplies_in(self) -> torch.dtype:
        """Codes are exact in 16 bits. Tensors of mixed float dtypes meet in fp32."""
        dtypes = {dtype for _, dtype in self.spec.dtypes[: 1 if self.spec.is_quantized else 3]}
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    @cached_property
    def block(self) -> int:
        depth = _padded(max(self.spec.depth, self.spec.value_depth))
        return min(128, _BLOCK_BYTES // (depth * self.multiplies_in.itemsize))

    @cached_property
    def kernels(self) -> tuple[Kernel, Kernel]:
        spec, parts = self.spec, ("parts", torch.float32)

        def kernel(name: str, tensors: Sequence[tuple[str, torch.dtype]], sizes: tuple[str, ...]) -> Kernel:
            source = TEMPLATES.get_template(f"{name}.py.jinja").render(
                spec=spec,
                parameters=", ".join([*dict(tensors), *sizes]),
                dtypes=dict(spec.dtypes),
                dtype=self.multiplies_in,
                torch=torch,
                depth=_padded(spec.depth),
                value_depth=_padded(spec.value_depth),
                block=self.block,
                rows=_ROWS,
                most_splits=_MOST_SPLITS,
                starts_early=self.gpu.overlaps_launches,
            )
            return Kernel(
                name, source, tuple(tensors), (), Grid(1, 1), 4, 2, self.gpu.overlaps_launches, sizes
            )

        sizes = "H", "S", "splits"
        return (
            kernel("attend", [*spec.dtypes, parts], (*sizes, "T", *_MASK_STRIDES)),
            kernel("merge", [parts, ("result", spec.result_dtype)], sizes),
        )

    def start_building(self) -> None:
        offline.start_building(self.kernels, self.gpu, None if self.device.type == "cpu" else self.device)

    def sources(self) -> dict[str, str]:
        return offline.sources(self.kernels, self.gpu)

    def emit(self, graph: Graph, tensors: list[Node]) -> Node:
        arguments: Any = tensors, self.spec.key, self.gpu.architecture if self.device.type == "cpu" else None
        return graph.call_function(torch.ops.qcompile.triton_attention.default, arguments)

    def __call__(self, *tensors: Tensor) -> None:
        *inputs, result = map(launch.aligned, tensors)
        given = self.spec.named(inputs)
        if not result.numel():
            return
        (batch, heads, queries, _), (_, groups, keys, _) = given["queries"].shape, given["keys"].shape
        row_blocks = ceil_div(queries * self.spec.group, _ROWS)
        wanted = ceil_div(_PROGRAMS_A_MULTIPROCESSOR * self.gpu.multiprocessors, batch * groups * row_blocks)
        splits = max(1, min(wanted, ceil_div(keys, self.block), _MOST_SPLITS))
        parts = result.new_empty(
            (batch * heads * queries * splits, self.spec.value_depth + 2), dtype=torch.float32
        )
        mask = given.get("mask")
        strides = [0 if mask is None or mask.shape[axis] == 1 else mask.stride(axis) for axis in range(3)]
        inputs = [tensor.view(dtype) for tensor, (_, dtype) in zip(inputs, self.spec.dtypes, strict=True)]

        launcher, (attend, merge) = launch.launcher_for(self.gpu, self.device), self.kernels
        launcher(attend, (batch * groups, splits, row_blocks))(
            *inputs, parts, heads, queries, splits, keys, *strides
        )
        launcher(merge, (batch * heads * queries, 1, 1))(parts, result, heads, queries, splits)


def _padded(depth: int) -> int:
    return max(16, triton.next_power_of_2(depth))


@cache
def attention_on(key: str, device: str, emulate: str | None) -> TritonAttention:
    gpu = EMULATED[emulate] if emulate else gpu_at(torch.device(device))
    return TritonAttention(attention_for(key), gpu, torch.device(device))


@torch.library.custom_op("qcompile::triton_attention", mutates_args=())
def triton_attention(tensors: list[Tensor], key: str, emulate: str | None) -> list[Tensor]:
    results = attention_for(key).empty_results(tensors[0])
    with torch.cuda.device(tensors[0].get_device()):
        attention_on(key, str(tensors[0].device), emulate)(*map(Tensor.contiguous, tensors), *results)
    return results


@triton_attention.register_fake
def _(tensors: list[Tensor], key: str, emulate: str | None) -> list[Tensor]:
    return attention_for(key).empty_results(tensors[0])


@inductor.lowers_to_direct_call(torch.ops.qcompile.triton_attention.default)
def _(tensors: list[Any], key: str, emulate: str | None) -> inductor.DirectCall:
    spec, arguments = attention_for(key), (key, str(tensors[0].get_device()), emulate)
    return inductor.DirectCall(
        name=f"qcompile_attention_{hashlib.sha256(repr(arguments).encode()).hexdigest()[:10]}",
        loader=attention_on,
        loader_arguments=arguments,
        inputs=list(map(inductor.contiguous, tensors)),
        outputs=[(spec.result_shape(tensors[0].get_size()), spec.result_dtype)],
        sizes=[],
    )
