"""The contenders of the CPU GEMM benchmark. Each turns a list of layers into a call that runs them all."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import qcompile
from qcompile.numerics import QuantizedWeight, quantize_input, quantize_weight
from qcompile.schemes import InputFormat, WeightFormat

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")

INT8 = WeightFormat("int8")
INT4, INT4_G128 = (WeightFormat("int4", size, symmetric=False) for size in (32, 128))

Bound = Callable[[], Sequence[Any]]
Runner = Callable[[Tensor], Bound]
"""Takes the fp32 input and, untimed, brings it into the form that the contender wants."""


class Layer(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight)


class Together(nn.ModuleList):
    """Layers in one graph, as in a model. Each has its own input, so none shares another's quantization."""

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


class Contender(NamedTuple):
    bits: int
    build: Callable[[Sequence[Layer]], Runner]
    multiple: int = 1
    """Of N and K, without which the kernel refuses or crashes."""


def _each(functions: Sequence[Callable[[Any], Tensor]], convert: Callable[[Tensor], Any]) -> Runner:
    return lambda x: partial(lambda x: [function(x) for function in functions], convert(x))


def _compiled(models: Sequence[Together], dtype: torch.dtype, **how: Any) -> Runner:
    functions = [torch.compile(model, **how) for model in models]

    def bind(x: Tensor) -> Bound:
        inputs = [[x.to(dtype, copy=True) for _ in model] for model in models]
        return lambda: [y for function, xs in zip(functions, inputs, strict=True) for y in function(xs)]

    return bind


def ours(
    layers: Sequence[Layer], dtype: torch.dtype = torch.bfloat16, apart: bool = False, **options: Any
) -> Runner:
    layers = [Layer(layer.weight.to(dtype)) for layer in layers]
    models = [Together([layer]) for layer in layers] if apart else [Together(layers)]
    # A rule by name keeps the safeguards for small layers and heads from changing the scheme.
    rules = {str(index): options for index in range(len(models[0]))}
    runner = _compiled(models, dtype, backend="qcompile", options={"rules": rules})

    def bind(x: Tensor) -> Bound:
        (call := runner(x))()
        if not all(layer.kernels for model in models for layer in qcompile.report(model).layers):
            raise AssertionError("no qcompile kernel ran")
        return call

    return bind


def inductor(layers: Sequence[Layer], dtype: torch.dtype) -> Runner:
    return _compiled([Together(Layer(layer.weight.to(dtype)) for layer in layers)], dtype)


def _signed(layer: Layer) -> tuple[Tensor, Tensor]:
    weight = quantize_weight(layer.weight, INT8)
    return (weight.codes.short() - 128).to(torch.int8), weight.scale[:, 0]


def onednn_qlinear(layers: Sequence[Layer]) -> Runner:
    """Given an input that is quantized already."""

    def one(layer: Layer) -> Callable[[Any], Tensor]:
        codes, scale = _signed(layer)
        packed, zero = (
            torch.ops.onednn.qlinear_prepack(codes, None),
            torch.zeros(len(scale), dtype=torch.int64),
        )
        rest = packed, scale, zero, None, 1.0, 0, torch.float32, "none", [], ""
        return lambda x: torch.ops.onednn.qlinear_pointwise(*x, *rest)

    def convert(x: Tensor) -> tuple[Tensor, float, int]:
        # Seven bits, which cost the same time: without VNNI its 16-bit sums saturate on eight.
        scale = float(x.abs().max()) / 63
        return ((x / scale).round() + 64).to(torch.uint8), scale, 64

    return _each([one(layer) for layer in layers], convert)


class IntMm(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.codes, self.scale = map(nn.Buffer, _signed(layer))

    def forward(self, x: Tensor) -> Tensor:
        rows = quantize_input(x, InputFormat("int8"))
        return (torch._int_mm(rows.codes, self.codes.T) * rows.scale * self.scale).bfloat16()


def int_mm(layers: Sequence[Layer]) -> Runner:
    """Compiled together with its input quantization and rescaling."""
    return _compiled([Together(map(IntMm, layers))], torch.bfloat16)


def int8pack_mm(layers: Sequence[Layer]) -> Runner:
    weights = [(codes, scale.bfloat16()) for codes, scale in map(_signed, layers)]
    return _each([lambda x, w=w: torch._weight_int8pack_mm(x, *w) for w in weights], Tensor.bfloat16)


def int4pack_mm(layers: Sequence[Layer]) -> Runner:
    def one(weight: QuantizedWeight) -> Callable[[Tensor], Tensor]:
        packed = torch._convert_weight_to_int4pack_for_cpu(weight.codes.int(), 1)
        offset = (8 - weight.zero_point.float()) * weight.scale
        table = torch.stack([weight.scale.T, offset.T], -1).bfloat16().contiguous()
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, INT4.group_size, table)

    return _each([one(quantize_weight(layer.weight, INT4)) for layer in layers], Tensor.bfloat16)


def _nibbles(codes: Tensor) -> np.ndarray:
    codes = nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return (codes[..., 0::2] | codes[..., 1::2] << 4).numpy()


def onnx_runtime(layers: Sequence[Layer], format: WeightFormat) -> Runner:
    """`MatMulNBits` with int8 inputs, all layers in one graph."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    n, k = layers[0].weight.shape
    settings = {
        "domain": "com.microsoft",
        "K": k,
        "N": n,
        "bits": 4,
        "block_size": format.group_size,
        "accuracy_level": 4,
    }
    nodes, constants = [], []
    for index, layer in enumerate(layers):
        weight = quantize_weight(layer.weight, format)
        arrays = {
            f"codes{index}": _nibbles(weight.codes).reshape(n, weight.scale.shape[1], -1),
            f"scale{index}": weight.scale.numpy(),
            f"zero{index}": _nibbles(weight.zero_point),
        }
        constants += [numpy_helper.from_array(array, name) for name, array in arrays.items()]
        nodes.append(helper.make_node("MatMulNBits", ["x", *arrays], [f"y{index}"], **settings))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["M", k])
    ys = [helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, ["M", n]) for node in nodes]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "layers", [x], ys, constants), opset_imports=opsets, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: partial(session.run, None, {"x": x.numpy()})


def openvino(layers: Sequence[Layer], format: WeightFormat) -> Runner:
    """Compressed weights with inputs quantized in groups of up to 128, all layers in one graph."""
    import openvino as ov
    from openvino import opset13 as ops

    n, k = layers[0].weight.shape
    x, outputs = ops.parameter([-1, k], ov.Type.f32), []

    def constant(codes: Tensor) -> Any:
        tensor = ov.Tensor(ov.Type.u4 if format.bits == 4 else ov.Type.u8, list(codes.shape))
        tensor.data[:] = (_nibbles(codes.flatten()) if format.bits == 4 else codes.numpy()).reshape(
            tensor.data.shape
        )
        return ops.convert(ov.op.Constant(tensor), ov.Type.f16)

    for layer in layers:
        weight = quantize_weight(layer.weight, format)
        shape = (n, weight.scale.shape[1], -1) if format.group_length else (n, -1)
        values = ops.subtract(constant(weight.codes.view(shape)), constant(weight.zero_point.view(shape)))
        values = ops.multiply(values, ops.constant(weight.scale.view(shape).half().numpy()))
        values = ops.reshape(values, [n, k], False) if format.group_length else values
        outputs.append(ops.matmul(x, ops.convert(values, ov.Type.f32), False, True))
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": format.group_length or (64 if k % 128 else 128),
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = ov.Core().compile_model(ov.Model(outputs, [x]), "CPU", settings).create_infer_request()
    return lambda x: lambda: request.infer(x.numpy(), share_inputs=True, share_outputs=True).to_tuple()


CONTENDERS = {
    "qcompile int4": Contender(4, partial(ours, weights="int4")),
    "qcompile int4, a call each": Contender(4, partial(ours, apart=True, weights="int4")),
    "qcompile int4 g128": Contender(4, partial(ours, weights="int4", group_size=128, algorithm="rtn")),
    "qcompile int8": Contender(8, partial(ours, weights="int8")),
    "qcompile int8, fp32 layer": Contender(8, partial(ours, dtype=torch.float32, weights="int8")),
    "qcompile int8 per token": Contender(8, partial(ours, weights="int8", activation_group_size=None)),
    "qcompile int4 weight-only": Contender(4, partial(ours, weights="int4", mode="weight_only")),
    "qcompile int8 weight-only": Contender(8, partial(ours, weights="int8", mode="weight_only")),
    "qcompile fp8 weight-only": Contender(8, partial(ours, weights="fp8")),
    "qcompile fp8 with fp8 inputs": Contender(8, partial(ours, weights="fp8", mode="dynamic")),
    "compiled bf16": Contender(16, partial(inductor, dtype=torch.bfloat16)),
    "compiled fp32": Contender(32, partial(inductor, dtype=torch.float32)),
    "oneDNN qlinear": Contender(8, onednn_qlinear),
    "_int_mm": Contender(8, int_mm),
    "_weight_int8pack_mm": Contender(8, int8pack_mm, multiple=64),
    "_weight_int4pack_mm": Contender(4, int4pack_mm, multiple=64),
    "ONNX Runtime int4": Contender(4, partial(onnx_runtime, format=INT4), multiple=64),
    "ONNX Runtime int4 g128": Contender(4, partial(onnx_runtime, format=INT4_G128), multiple=128),
    "OpenVINO int4": Contender(4, partial(openvino, format=INT4), multiple=64),
    "OpenVINO int4 g128": Contender(4, partial(openvino, format=INT4_G128), multiple=128),
    "OpenVINO int8": Contender(8, partial(openvino, format=INT8._replace(symmetric=False))),
}
