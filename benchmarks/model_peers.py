"""The contenders of `benchmarks.models` that run in torch, and the table of them all."""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import qcompile
from benchmarks.runtimes import LlamaCpp, OpenVino
from qcompile.hf import KVCache

Heads = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values for a prompt."""


_numbers = itertools.count()


def separately_compiled(model: nn.Module, **how: Any) -> Callable[[], Callable[..., Any]]:
    """Makes compiled forms of the model. Dynamo keeps its graphs by code object, so with one of its own each
    form pays for no other's guards, and no other's sizes make it dynamic.
    """

    def forward(*arguments: Any, **keywords: Any) -> Any:
        return model(*arguments, **keywords)

    def make() -> Callable[..., Any]:
        code = forward.__code__.replace(co_name=f"forward_{next(_numbers)}")
        return torch.compile(
            FunctionType(code, globals(), closure=forward.__closure__), fullgraph=True, **how
        )

    return make


def by_qcompile(model: nn.Module, **options: Any) -> Callable[..., Any]:
    return separately_compiled(
        model, backend="qcompile", options={**options, "cuda_graphs": model.device.type == "cuda"}
    )


def by_inductor(model: nn.Module, freezing: bool = False) -> Callable[..., Any]:
    make = separately_compiled(model, options={"triton.cudagraphs": model.device.type == "cuda"})
    # Dynamo reads this setting too, so it cannot be given as an option.
    return (lambda: torch._inductor.config.patch(freezing=True)(make())) if freezing else make


def by_torchao(model: nn.Module, kind: str) -> Callable[..., Any]:
    from torchao import quantization as ao
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    on_gpu = partial(ao.Int4WeightOnlyConfig, int4_packing_format="tile_packed_to_4d")
    configs = {
        "int4": partial(
            on_gpu if model.device.type == "cuda" else PrototypeInt4WeightOnlyConfig, group_size=64
        ),
        "int8": ao.Int8DynamicActivationInt8WeightConfig,
        "int8 weight-only": ao.Int8WeightOnlyConfig,
    }
    # It changes Inductor's settings for the whole process. Only this contender is to get them.
    before = torch._inductor.config.get_config_copy()
    ao.quantize_(model, configs[kind]())
    own = {
        key: value for key, value in torch._inductor.config.get_config_copy().items() if value != before[key]
    }
    torch._inductor.config.load_config({key: before[key] for key in own})
    torch.set_float32_matmul_precision("highest")
    return separately_compiled(model, options={**own, "triton.cudagraphs": model.device.type == "cuda"})


class InTorch:
    """A causal language model on a cache of fixed length."""

    def __init__(self, model: Any, prepare: Callable[..., Any], cache: str | None = None) -> None:
        self.model, self.make, self.cache = model, prepare(model), cache

    def prefill(self, prompt: Tensor) -> Callable[[], Tensor]:
        cache, tokens = self.empty_cache(1, len(prompt)), prompt[None].to(self.model.device)

        forward = self.make()

        def run() -> Tensor:
            cache.reset()
            return forward(tokens, past_key_values=cache, logits_to_keep=1).logits[-1, -1]

        return run

    def decoder(self, prompt: Tensor, batch: int, room: int, heads: Heads) -> Callable[[Tensor], Tensor]:
        cache = filled(self.empty_cache(batch, room), heads, batch, self.model.dtype)
        forward = self.make()
        return lambda tokens: forward(tokens, past_key_values=cache).logits[-1, -1]

    def empty_cache(self, batch: int, room: int) -> Any:
        config, model = self.model.config, self.model
        cache = KVCache(config, self.cache, room) if self.cache else transformers.StaticCache(config, room)
        cache.early_initialization(
            batch, config.num_key_value_heads, config.head_dim, model.dtype, model.device
        )
        return cache


def filled(cache: Any, heads: Heads, batch: int, dtype: torch.dtype) -> Any:
    for layer, pair in enumerate(heads):
        cache.update(*(tensor.to(dtype).expand(batch, -1, -1, -1) for tensor in pair), layer)
    return cache


def computing_nothing(model: nn.Module) -> Callable[..., Any]:
    """What Dynamo and transformers cost whatever the backend does."""

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        results = graph(*copy.copy(inputs))
        return lambda *_: results

    return separately_compiled(model, backend=backend)


def assert_on_kernels(model: nn.Module) -> None:
    report = qcompile.report(model)
    if any(not (layer.kernels or "embed" in layer.name or "conv" in layer.name) for layer in report.layers):
        raise AssertionError(f"some layers ran in float:\n{report}")
    if not report.attention and model.device.type == "cpu":
        raise AssertionError("attention did not run on qcompile's kernel")


class Contender(NamedTuple):
    bits: int
    dtype: torch.dtype | None
    """Of the model that `make` takes. A runtime takes a name and a folder for its files instead."""
    make: Callable[..., Any]


def _in_torch(bits: int, prepare: Callable[..., Any], cache: str | None = None, **how: Any) -> Contender:
    dtype = torch.float32 if bits == 32 else torch.bfloat16
    return Contender(bits, dtype, partial(InTorch, prepare=partial(prepare, **how), cache=cache))


CONTENDERS = {
    "qcompile int4": _in_torch(4, by_qcompile, weights="int4"),
    "qcompile int4, int8 cache": _in_torch(4, by_qcompile, "int8", weights="int4"),
    "qcompile int4, fp8 cache": _in_torch(4, by_qcompile, "fp8", weights="int4"),
    "qcompile int8": _in_torch(8, by_qcompile),
    "llama.cpp Q4_0": Contender(4, None, partial(LlamaCpp, "Q4_0")),
    "llama.cpp Q8_0": Contender(8, None, partial(LlamaCpp, "Q8_0")),
    "OpenVINO int4": Contender(4, None, partial(OpenVino, "int4")),
    "OpenVINO int8": Contender(8, None, partial(OpenVino, "int8")),
    "torchao int4": _in_torch(4, by_torchao, kind="int4"),
    "torchao int8 dynamic": _in_torch(8, by_torchao, kind="int8"),
    "torchao int8 weight-only": _in_torch(8, by_torchao, kind="int8 weight-only"),
    "eager bf16": _in_torch(16, lambda model: lambda: model),
    "eager fp32": _in_torch(32, lambda model: lambda: model),
    "compiled bf16": _in_torch(16, by_inductor),
    "compiled fp32": _in_torch(32, by_inductor),
    "frozen bf16": _in_torch(16, by_inductor, freezing=True),
    "frozen fp32": _in_torch(32, by_inductor, freezing=True),
}
