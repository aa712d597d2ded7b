"""Renders the templates into Triton kernels."""

import hashlib
import linecache
import math
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import jinja2
import torch

from qcompile import epilogue
from qcompile.kernels.triton import ptx
from qcompile.kernels.triton.arithmetic import Arithmetic
from qcompile.kernels.triton.layout import BLOCK_K, LARGEST_BLOCK_M, ROW_ALIGNMENT, ceil_div
from qcompile.kernels.triton.tiles import Family, column_tiles
from qcompile.numerics import SMALLEST_SCALE

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.globals.update(
    BLOCK_K=BLOCK_K,
    PADDED_M=f"tl.cdiv(M, {LARGEST_BLOCK_M}) * {LARGEST_BLOCK_M}",
    ROW_ALIGNMENT=ROW_ALIGNMENT,
    SMALLEST_SCALE=SMALLEST_SCALE,
    ceil_div=ceil_div,
)
_TEMPLATES.filters["tl"] = {
    torch.float32: "tl.float32",
    torch.bfloat16: "tl.bfloat16",
    torch.float16: "tl.float16",
    torch.float8_e4m3fn: "tl.float8e4nv",
    torch.int8: "tl.int8",
}.__getitem__

_WIDEST_INPUT_BLOCK = 4096


@dataclass(frozen=True)
class Kernel:
    """Generated source. The function `name` takes a pointer to each of `tensors`, and then M."""

    name: str
    source: str
    tensors: tuple[tuple[str, torch.dtype], ...]
    warps: int
    stages: int = 1

    @property
    def function(self) -> Any:
        """The `triton.JITFunction`."""
        return _execute(self.source)[self.name]


class _OutputView(NamedTuple):
    """An output as the templates see it."""

    name: str
    width: int
    first_tile: int
    columns: int
    """Of one tile."""
    products: list[str]
    starts: list[int]
    operands: dict[str, str]
    statements: list[tuple[str, str]]
    result: str

    @property
    def is_gated(self) -> bool:
        return len(self.products) == 2

    @property
    def tensors(self) -> list[str]:
        return [*self.operands, self.name]

    @property
    def calls_tanh(self) -> bool:
        return any(source.startswith("tanh(") for _, source in self.statements)


def input_kernel(arithmetic: Arithmetic) -> Kernel:
    """One program per row fills `arithmetic.input_buffers`."""
    spec, layout = arithmetic.spec, arithmetic.layout
    tensors = {"x": spec.input_dtype} | _buffer_dtypes(arithmetic)
    if spec.scheme.weights.centred:
        tensors |= {name: layout.dtypes[name] for name in ("column_scale", "mean")}
    block = min(1 << (layout.padded_k - 1).bit_length(), _WIDEST_INPUT_BLOCK)
    template = "quantize" if spec.scheme.inputs else "expand"
    name = f"{template}_input"
    source = _render(template, name, tensors, arithmetic, block=block)
    return Kernel(name, source, tuple(tensors.items()), warps=max(1, block // 512))


def gemm_kernels(arithmetic: Arithmetic, family: Family, inline_ptx: bool) -> list[Kernel]:
    """The main loop and, if it splits K, the kernel that adds the parts up."""
    spec, layout, tile = arithmetic.spec, arithmetic.layout, family.tile
    *first_tiles, tiles = accumulate(column_tiles(arithmetic, tile), initial=0)
    outputs = [_view(arithmetic, index, first, tile.block_n) for index, first in enumerate(first_tiles)]
    buffers = _buffer_dtypes(arithmetic)
    loop_tensors = ({} if arithmetic.prepares_input else {"x": spec.input_dtype}) | buffers
    loop_tensors |= {name: layout.dtypes[name] for name in ("codes", "groups")}
    finish_tensors: dict[str, torch.dtype] = {
        name: dtype for name, dtype in buffers.items() if name in ("x_scale", "x_dot_mean")
    }
    finish_tensors["channel_scale"] = torch.float32
    finish_tensors |= {f"t{index}": operand.dtype for index, operand in enumerate(spec.operands)}
    finish_tensors |= {f"out{index}": output.dtype for index, output in enumerate(spec.outputs)}
    unpacking = ptx.unpacking(arithmetic) if inline_ptx and layout.in_words else None

    def kernel(template: str, tensors: dict[str, torch.dtype], stages: int) -> Kernel:
        name = f"{template}_{_label(arithmetic)}_{tile.block_m}x{tile.block_n}"
        context = {"most_rows": family.most_rows, "tile": tile, "tiles": tiles, "outputs": outputs}
        source = _render(template, name, tensors, arithmetic, unpacking=unpacking, **context)
        return Kernel(name, source, tuple(tensors.items()), tile.warps, stages)

    if tile.splits == 1:
        return [kernel("gemm", loop_tensors | finish_tensors, tile.stages)]
    partials = {"partials": torch.float32}
    return [
        kernel("gemm", loop_tensors | partials, tile.stages),
        kernel("reduce", partials | finish_tensors, 1),
    ]


def _buffer_dtypes(arithmetic: Arithmetic) -> dict[str, torch.dtype]:
    return {name: dtype for name, (dtype, _) in arithmetic.input_buffers.items()}


def _label(arithmetic: Arithmetic) -> str:
    weights, inputs = arithmetic.spec.scheme
    return f"{weights.dtype}_{inputs.dtype}" if inputs else weights.dtype


def _render(
    template: str, name: str, tensors: dict[str, torch.dtype], arithmetic: Arithmetic, **more: Any
) -> str:
    weights, inputs = arithmetic.spec.scheme
    return _TEMPLATES.get_template(f"{template}.py.jinja").render(
        name=name,
        parameters=", ".join([*tensors, "M"]),
        arithmetic=arithmetic,
        layout=arithmetic.layout,
        weights=weights,
        inputs=inputs,
        **more,
    )


def _view(arithmetic: Arithmetic, position: int, first_tile: int, block_n: int) -> _OutputView:
    spec = arithmetic.spec
    output = spec.outputs[position]
    constants: list[tuple[str, str]] = []

    def constant(value: float) -> str:
        # A tensor, because a bare literal has no methods and may be taken for an fp64.
        literal = repr(value) if math.isfinite(value) else f'float("{value}")'
        constants.append((f"c{len(constants)}", f"tl.full((1, 1), {literal}, tl.float32)"))
        return constants[-1][0]

    statements, result = epilogue.statements(output.epilogue, lambda op: op.triton, constant)
    return _OutputView(
        f"out{position}",
        spec.width(output),
        first_tile,
        block_n // len(output.weights),
        [str(epilogue.product(index)) for index in output.weights],
        [arithmetic.layout.starts[index] for index in output.weights],
        {str(epilogue.operand(index)): spec.operands[index].kind for index in spec.operands_of(output)},
        constants + statements,
        result,
    )


@cache
def _execute(source: str) -> dict[str, Any]:
    """Triton reads a function's source through `inspect`, which looks in `linecache` before the disk."""
    module = f"qcompile_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    filename = f"{module}.py"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace: dict[str, Any] = {"__name__": module}
    exec(compile(source, filename, "exec"), namespace)
    return namespace
