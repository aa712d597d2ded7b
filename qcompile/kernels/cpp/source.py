"""Renders the C++ source for a GEMM and an instruction set."""

import math
from functools import cache
from typing import NamedTuple

import jinja2
import sympy
import torch

from qcompile import epilogue
from qcompile.gemm import WIDEST_NORM, GemmSpec
from qcompile.kernels.cpp.isa import OPPOSED, VNNI, Isa
from qcompile.kernels.cpp.pack import CHUNK, STRIP, Layout, header_interval, layout_for
from qcompile.numerics import SMALLEST_SCALE
from qcompile.schemes import Scheme

TYPES = {
    torch.float32: "float",
    torch.bfloat16: "BFloat16",
    torch.float16: "Float16",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
}

STACK_BYTES = 64 << 10

_LARGE_TILES = {"amx": (16, 16, 192), "opposed": (2, 24, 256), None: (6, 12, 192)}
"""A tile's rows, the fewest for which it pays to decode the weights first, and the most that share that."""

_TUNING = {
    "TASKS_A_THREAD": 4,
    "PREFETCH_BYTES": 2048,
    "ROUND_BYTES": 4 << 20,
    "STACK_BYTES": STACK_BYTES,
    "SERIAL_INPUTS": 1 << 12,  # below these two, waking or joining threads costs more than the work
    "SERIAL_PRODUCTS": 1 << 16,
}


def parameters(spec: GemmSpec) -> list[tuple[str, str]]:
    """The kernel's (type, name) pairs: tensors in, tensors out, and sizes."""
    return [
        (f"const {TYPES[spec.input_dtype]}*", "x"),
        ("const uint8_t*", "packed"),
        *((f"const {TYPES[dtype]}*", f"operand{index}") for index, (_, dtype) in enumerate(spec.operands)),
        *((f"{TYPES[output.dtype]}*", f"out{index}") for index, output in enumerate(spec.outputs)),
        *(("int64_t", size) for size in ("M", "K", *(f"N{index}" for index in range(len(spec.outputs))))),
        *[("int64_t", "E")] * bool(spec.experts),
    ]


def fixed_sizes(spec: GemmSpec) -> list[int]:
    """The arguments that follow M."""
    return [spec.k, *map(spec.width, spec.outputs), *[spec.experts] * bool(spec.experts)]


def binding_type(type: str) -> str:
    return "void*" if type.endswith("*") else type


class _Code(NamedTuple):
    """An epilogue, a norm or a part of one, as the templates see it."""

    operands: list[int]
    statements: list[tuple[str, str]]
    result: str


@cache
def render(spec: GemmSpec, isa: Isa) -> str:
    def code(expression: sympy.Expr) -> _Code:
        lines = epilogue.statements(expression, lambda op: op.cpp, lambda value: f"splat({_literal(value)})")
        return _Code(spec.operands_of(expression), *lines)

    layout = layout_for(spec.scheme, isa, spec.input_dtype)
    passes, last_pass = ([], epilogue.ROW) if spec.norm is None else epilogue.in_passes(spec.norm)
    return TEMPLATES.get_template("gemm.cpp.jinja").render(
        spec=spec,
        isa=isa,
        layout=layout,
        constants=constants(spec.scheme, isa, layout),
        parameters=parameters(spec),
        types={"input": TYPES[spec.input_dtype], "operands": [TYPES[dtype] for _, dtype in spec.operands]},
        norm=None if spec.norm is None else code(spec.norm),
        passes=[(step, code(step.expression)) for step in passes],
        last_pass=code(last_pass),
        outputs=[{"weights": output.weights, **code(output.epilogue)._asdict()} for output in spec.outputs],
        output_of={weight: index for index, output in enumerate(spec.outputs) for weight in output.weights},
    )


def constants(scheme: Scheme, isa: Isa, layout: Layout) -> dict[str, bool | int | float]:
    weights, inputs = scheme
    tile_rows, fewest_tiled_rows, band = _LARGE_TILES[layout.large_tile]
    return {
        "LANES": isa.lanes,
        "REGISTERS": isa.registers,
        "TILE_ROWS": tile_rows,
        "TILE_VECTORS": 32 // isa.lanes if layout.dot == OPPOSED else isa.registers // 8,
        "FEWEST_TILED_ROWS": fewest_tiled_rows,
        "BAND": band,
        "READ_IN_PLACE": layout.dot == VNNI and weights.bits == 8 and not layout.large_tile,
        "OPPOSED": layout.dot == OPPOSED,
        "STRIP": STRIP,
        "CHUNK": CHUNK,
        "BLOCK": layout.block,
        "PACKED_DEPTH": layout.dot.packed_depth,
        **_TUNING,
        "WIDEST_NORM": WIDEST_NORM,
        "WEIGHT_BITS": weights.bits,
        "WEIGHT_GROUP": header_interval(weights) or 0,
        "FP8_WEIGHTS": weights.dtype == "fp8",
        "MIDDLE_CODE": weights.middle_code,
        "ZERO_POINTS": weights.has_zero_points,
        "NESTED": weights.nested,
        "FLOAT_SCALES": weights.wide_scales or not weights.group_length,
        "OFFSETS": weights.offsets,
        "COLUMN_SCALED": weights.column_scaled or weights.centred,
        "CENTRED": weights.centred,
        "QUANTIZED_INPUTS": inputs is not None,
        "FP8_INPUTS": inputs is not None and inputs.dtype == "fp8",
        "STATIC_INPUTS": inputs is not None and inputs.is_static,
        "INPUT_GROUP": (inputs.group_length or 0) if inputs else 0,
        "LARGEST_INPUT": inputs.largest if inputs else 1.0,
        "INVERSE_OF_LARGEST_INPUT": 1 / inputs.largest if inputs else 1.0,
        "SMALLEST_SCALE": SMALLEST_SCALE,
    }


def _literal(value: bool | int | float) -> str:
    if isinstance(value, int):
        return str(value).lower()
    return f"float({value!r})" if math.isfinite(value) else repr(value).replace("inf", "__builtin_inff()")


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters.update(literal=_literal, binding_type=binding_type)
