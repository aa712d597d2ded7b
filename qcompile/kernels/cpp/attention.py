"""Attention on a CPU: one kernel for decoding and for prompts, which reads its tensors where they lie."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qcompile._torch import inductor
from qcompile.attention import AttentionSpec, attention_for
from qcompile.kernels.cpp import launch, source
from qcompile.kernels.cpp.isa import ISAS, Isa

_TYPES = {**source.TYPES, torch.int8: "int8_t", torch.float8_e4m3fn: "Float8", torch.bool: "bool"}
_AXES = ("batch", "head", "token")

_TUNING = {
    "SPAN": 256,  # keys in a task of the path for few queries
    "MOST_PASSES": 6,  # over the keys, on that path
    "KEY_BLOCK": 64,  # on the other path: as floats they take half of L1
    "QUERY_BLOCK": 96,
    "STACK_BYTES": source.STACK_BYTES,
    "SERIAL_PRODUCTS": 1 << 14,
}


@dataclass(frozen=True)
class CppAttention:
    spec: AttentionSpec
    isa: Isa

    @property
    def name(self) -> str:
        return launch.name_of(render(self.spec, self.isa), self.isa)

    def start_building(self) -> Callable[[], launch.Kernel]:
        return launch.build(render(self.spec, self.isa), parameters(self.spec), self.isa)

    def sources(self) -> dict[str, str]:
        return {f"{self.name}.cpp": render(self.spec, self.isa)}

    def emit(self, graph: Graph, tensors: list[Node]) -> Node:
        arguments: Any = tensors, self.spec.key, self.isa.name
        return graph.call_function(torch.ops.qcompile.cpp_attention.default, arguments)


def parameters(spec: AttentionSpec) -> list[tuple[str, str]]:
    return [
        *((f"const {_TYPES[dtype]}*", name) for name, dtype in spec.dtypes),
        (f"{_TYPES[spec.result_dtype]}*", "result"),
        *(("int64_t", size) for size in ("B", "H", "S", "T")),
        *(("int64_t", f"{name}_{axis}") for name, _ in spec.dtypes for axis in _AXES),
    ]


def sizes(shapes: Sequence[Sequence[Any]], strides: Sequence[Sequence[Any]]) -> list[Any]:
    """The arguments that follow the tensors. A stride of zero broadcasts."""
    steps = [
        0 if shape[axis] == 1 else stride[axis]
        for shape, stride in zip(shapes, strides, strict=True)
        for axis in range(len(_AXES))
    ]
    return [*shapes[0][:3], shapes[1][2], *steps]


@cache
def render(spec: AttentionSpec, isa: Isa) -> str:
    constants = {
        "LANES": isa.lanes,
        "REGISTERS": isa.registers,
        "DEPTH": spec.depth,
        "VALUE_DEPTH": spec.value_depth,
        "GROUP": spec.group,
        "SCALE": spec.scale,
        "CAUSAL": spec.is_causal,
        "QUANTIZED": spec.is_quantized,
        "MASKED": "mask" in dict(spec.dtypes),
        "HEADS_FIRST": spec.heads_first,
        **_TUNING,
    }
    types = {name: _TYPES[dtype] for name, dtype in (*spec.dtypes, ("result", spec.result_dtype))}
    return source.TEMPLATES.get_template("attention.cpp.jinja").render(
        spec=spec, isa=isa, constants=constants, types=types, parameters=parameters(spec)
    )


def load_attention(key: str, isa: str) -> launch.Kernel:
    return CppAttention(attention_for(key), ISAS[isa]).start_building()()


def call(kernel: launch.Kernel, spec: AttentionSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    tensors = [t if t.shape[3] == 1 or t.stride(3) == 1 else t.contiguous() for t in tensors]
    results = spec.empty_results(tensors[0])
    kernel(*tensors, *results, *sizes([t.shape for t in tensors], [t.stride() for t in tensors]))
    return results


@torch.library.custom_op("qcompile::cpp_attention", mutates_args=(), device_types="cpu")
def cpp_attention(tensors: list[Tensor], key: str, isa: str) -> list[Tensor]:
    return call(load_attention(key, isa), attention_for(key), tensors)


@cpp_attention.register_fake
def _(tensors: list[Tensor], key: str, isa: str) -> list[Tensor]:
    return attention_for(key).empty_results(tensors[0])


@inductor.lowers_to_direct_call(torch.ops.qcompile.cpp_attention.default)
def _(tensors: list[Any], key: str, isa: str) -> inductor.DirectCall:
    spec = attention_for(key)
    tensors = list(map(inductor.with_contiguous_rows, tensors))
    return inductor.DirectCall(
        name=CppAttention(spec, ISAS[isa]).name,
        loader=load_attention,
        loader_arguments=(key, isa),
        inputs=tensors,
        outputs=[(spec.result_shape(tensors[0].get_size()), spec.result_dtype)],
        sizes=sizes([t.get_size() for t in tensors], [t.get_stride() for t in tensors]),
    )
