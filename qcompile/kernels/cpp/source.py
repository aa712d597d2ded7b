"""Renders the C++ source for a spec and an instruction set."""

import math
from functools import cache

import jinja2
import torch

from qcompile import epilogue
from qcompile.gemm import GemmSpec
from qcompile.kernels.cpp.isa import Isa
from qcompile.kernels.cpp.pack import CHUNK, STRIP, layout_for
from qcompile.numerics import SMALLEST_SCALE
from qcompile.schemes import Scheme

_TYPES = {torch.float32: "float", torch.bfloat16: "BFloat16", torch.float16: "Float16"}

_TUNING = {
    "BAND": 48,  # rows whose sums and inputs share L1 with a block of weights
    "PREFETCH_BYTES": 4096,
    "ROUND_BYTES": 4 << 20,
    "STACK_BYTES": 64 << 10,
    "SERIAL_INPUTS": 1 << 12,  # below these two, waking or joining threads costs more than the work
    "SERIAL_PRODUCTS": 1 << 16,
}


def parameters(spec: GemmSpec) -> list[tuple[str, str]]:
    """The kernel's (type, name) pairs: tensors in, tensors out, and sizes."""
    return [
        (f"const {_TYPES[spec.input_dtype]}*", "x"),
        ("const uint8_t*", "packed"),
        *((f"const {_TYPES[dtype]}*", f"operand{index}") for index, (_, dtype) in enumerate(spec.operands)),
        *((f"{_TYPES[output.dtype]}*", f"out{index}") for index, output in enumerate(spec.outputs)),
        *(("int64_t", size) for size in ("M", "K", *(f"N{index}" for index in range(len(spec.outputs))))),
    ]


def fixed_sizes(spec: GemmSpec) -> list[int]:
    """The arguments that follow M."""
    return [spec.k, *map(spec.width, spec.outputs)]


def binding_type(type: str) -> str:
    return "void*" if type.endswith("*") else type


@cache
def render(spec: GemmSpec, isa: Isa) -> str:
    outputs = []
    for output in spec.outputs:
        statements, result = epilogue.statements(
            output.epilogue, lambda op: op.cpp, lambda value: f"splat({_literal(value)})"
        )
        operands = spec.operands_of(output.epilogue)
        outputs.append(
            {"weights": output.weights, "operands": operands, "statements": statements, "result": result}
        )
    return _template().render(
        spec=spec,
        isa=isa,
        layout=layout_for(spec.scheme, isa),
        constants=_constants(spec.scheme, isa),
        parameters=parameters(spec),
        outputs=outputs,
        output_of={weight: index for index, output in enumerate(spec.outputs) for weight in output.weights},
    )


def _constants(scheme: Scheme, isa: Isa) -> dict[str, bool | int | float]:
    weights, inputs = scheme
    return {
        "LANES": isa.lanes,
        "REGISTERS": isa.registers,
        "TILE_ROWS": isa.tile[0],
        "TILE_VECTORS": isa.tile[1],
        "STRIP": STRIP,
        "CHUNK": CHUNK,
        "BLOCK": layout_for(scheme, isa).block,
        **_TUNING,
        "WEIGHT_BITS": weights.bits,
        "WEIGHT_GROUP": weights.group_length or 0,
        "FP8_WEIGHTS": weights.dtype == "fp8",
        "SYMMETRIC": weights.symmetric,
        "MIDDLE_CODE": weights.middle_code,
        "CENTRED": weights.centred,
        "QUANTIZED_INPUTS": inputs is not None,
        "FP8_INPUTS": inputs is not None and inputs.dtype == "fp8",
        "INPUT_GROUP": (inputs.group_length or 0) if inputs else 0,
        "INVERSE_OF_LARGEST_INPUT": 1 / inputs.largest if inputs else 1.0,
        "SMALLEST_SCALE": SMALLEST_SCALE,
    }


def _literal(value: bool | int | float) -> str:
    if isinstance(value, int):
        return str(value).lower()
    return f"float({value!r})" if math.isfinite(value) else repr(value).replace("inf", "__builtin_inff()")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(literal=_literal, binding_type=binding_type)
    return environment.get_template("gemm.cpp.jinja")
