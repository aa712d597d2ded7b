"""Renders the templates into Triton kernels."""

import hashlib
import linecache
import math
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jinja2
import sympy
import torch
import triton

from qcompile import epilogue
from qcompile.gemm import WIDEST_NORM
from qcompile.kernels.triton import ptx
from qcompile.kernels.triton.arithmetic import Arithmetic
from qcompile.kernels.triton.layout import BLOCK_K, ceil_div, round_up, scale_mask
from qcompile.kernels.triton.tiles import Family, Tile, column_tiles
from qcompile.numerics import SMALLEST_SCALE

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.globals.update(
    BLOCK_K=BLOCK_K, SMALLEST_SCALE=SMALLEST_SCALE, ceil_div=ceil_div, scale_mask=scale_mask
)
TEMPLATES.filters["tl"] = {
    torch.float32: "tl.float32",
    torch.bfloat16: "tl.bfloat16",
    torch.float16: "tl.float16",
    torch.float8_e4m3fn: "tl.float8e4nv",
    torch.int8: "tl.int8",
}.__getitem__

_BLOCK_OF_A_ROW = 2048
"""For one program, where the rest of the row has no say in the scales."""


class Descriptor(NamedTuple):
    """How TMA sees the tensor `base`. With `per_row`, the first size is to be multiplied by M."""

    name: str
    base: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    per_row: bool = False


class Grid(NamedTuple):
    rows: int
    """Of the input, for each program."""
    columns: int
    depth: int = 1

    def at(self, m: int) -> tuple[int, int, int]:
        return ceil_div(m, self.rows) * self.columns, self.depth, 1


@dataclass(frozen=True)
class Kernel:
    """Generated source. The function `name` takes pointers to `tensors`, then `descriptors`, then `sizes`."""

    name: str
    source: str
    tensors: tuple[tuple[str, torch.dtype], ...]
    descriptors: tuple[Descriptor, ...]
    grid: Grid
    warps: int
    stages: int
    starts_early: bool
    """Whether it may be launched while the kernel before it runs, and waits for that one by itself."""
    sizes: tuple[str, ...] = ("M",)

    @property
    def parameters(self) -> list[str]:
        """All but the sizes."""
        return [*dict(self.tensors), *(descriptor.name for descriptor in self.descriptors)]

    @property
    def function(self) -> Any:
        """The `triton.JITFunction`."""
        return _execute(self.source)[self.name]


class _Code(NamedTuple):
    """An epilogue or a norm as the templates see it."""

    operands: dict[str, str]
    statements: list[tuple[str, str]]
    result: str

    @property
    def calls_tanh(self) -> bool:
        return any(source.startswith("tanh(") for _, source in self.statements)


class _OutputView(NamedTuple):
    name: str
    width: int
    dtype: torch.dtype
    first_tile: int
    end_tile: int
    columns: int
    """Of one tile."""
    products: list[str]
    starts: list[int]
    epilogue: _Code
    tensors: list[str]

    @property
    def is_gated(self) -> bool:
        return len(self.products) == 2

    @property
    def end_row(self) -> int:
        """Of the weights, past all that its last tile takes."""
        return max(self.starts) + (self.end_tile - self.first_tile) * self.columns


def kernels(arithmetic: Arithmetic, family: Family, inline_ptx: bool) -> list[Kernel]:
    """All that compute `gemm.qlinear` for the M of one family, in the order that they run."""
    generator, tile = _Generator(arithmetic, inline_ptx), family.tile
    found = [generator.input()] if arithmetic.prepares_input and not arithmetic.spec.is_fed else []
    found.append(generator.tiled("gemm", family))
    if tile.splits > 1:
        tile = Tile(2, 256, 4, 1, tile.splits)
        found.append(generator.tiled("reduce", family._replace(tile=tile)))
    if arithmetic.fed and not generator.quantizes_in_epilogue(tile):
        found.append(_Generator(arithmetic.fed, inline_ptx).input("out0", "fed", generator.scale_to_feed))
    return found


@dataclass(frozen=True)
class _Generator:
    arithmetic: Arithmetic
    inline_ptx: bool

    @property
    def scale_to_feed(self) -> str | None:
        kinds = [operand.kind for operand in self.arithmetic.spec.operands]
        return f"t{kinds.index('scale')}" if "scale" in kinds else None

    def quantizes_in_epilogue(self, tile: Tile) -> bool:
        """Whether each tile holds whole groups of the fed input, and the tiles cover its padding."""
        spec, fed = self.arithmetic.spec, self.arithmetic.fed
        if not (fed and (inputs := fed.spec.scheme.inputs)) or inputs.has_row_scales:
            return False
        columns = tile.block_n // len(spec.outputs[0].weights)
        needed = inputs.group_length or (fed.depth if fed.reads_input_sums else 1)
        return columns >= needed and round_up(fed.spec.k, columns) >= fed.layout.padded_k

    def input(
        self, source: str = "source", destination: str = "x", given_scale: str | None = "input_scale"
    ) -> Kernel:
        """Fills `arithmetic.prepared`, with a program for each row, or for each block of one."""
        spec, layout = self.arithmetic.spec, self.arithmetic.layout
        weights, inputs = spec.scheme
        tensors = {source: spec.input_dtype, destination: self.arithmetic.operand_dtype}
        if self.arithmetic.scales_columns:
            tensors["column_scale"] = torch.float32
        if weights.centred:
            tensors["mean"] = torch.float32
        if inputs and inputs.is_static and given_scale:
            tensors[given_scale] = torch.float32
        norm = None if spec.norm is None else self._code(spec.norm)
        tensors |= {name: self._operands[name] for name in (norm.operands if norm else ())}

        in_blocks = bool(inputs and not inputs.has_row_scales and not norm)
        block = min(triton.next_power_of_2(layout.padded_k), _BLOCK_OF_A_ROW if in_blocks else WIDEST_NORM)
        grid = Grid(1, 1, ceil_div(layout.padded_k, block) if in_blocks else 1)
        template = "quantize" if inputs else "expand"
        name = f"{'normalize_and_' if norm else ''}{template}_{'output' if destination == 'fed' else 'input'}"
        context = {"source": source, "destination": destination, "given_scale": given_scale, "norm": norm}
        vectors = [name for name in tensors if name not in (source, destination, given_scale)]
        warps = min(16, max(1, block // 512))
        return self._kernel(
            template, name, tensors, (), grid, warps, 1, block=block, vectors=vectors, **context
        )

    def tiled(self, template: str, family: Family) -> Kernel:
        """The main loop, or the reduction of its splits. Whichever comes last runs the epilogues."""
        arithmetic, tile = self.arithmetic, family.tile
        spec, layout = arithmetic.spec, arithmetic.layout
        is_loop = template == "gemm"
        finishes = not is_loop or tile.splits == 1
        fed = arithmetic.fed if finishes and self.quantizes_in_epilogue(tile) else None
        edges = list(accumulate(column_tiles(arithmetic, tile), initial=0))
        outputs = [self._view(index, *ends, tile, bool(fed)) for index, ends in enumerate(pairwise(edges))]
        overruns = any(output.end_row > layout.rows for output in outputs)

        names = ["x", "codes", "groups"] if is_loop else ["x"]
        names += ["partials"] if tile.splits > 1 else []
        names += (
            ["channel_scale", *(name for output in outputs for name in output.tensors)] if finishes else []
        )
        dtypes = {"x": arithmetic.operand_dtype, "partials": torch.float32, **layout.dtypes, **self._operands}
        dtypes |= {output.name: output.dtype for output in outputs} | {"fed": arithmetic.results[0][1]}
        formats = "_".join(format.dtype for format in spec.scheme if format)
        return self._kernel(
            template,
            f"{template}_{formats}_{tile.block_m}x{tile.block_n}",
            {name: dtypes[name] for name in names},
            _descriptors(arithmetic, tile, outputs, overruns),
            Grid(tile.block_m, edges[-1], tile.splits if is_loop else 1),
            tile.warps,
            tile.stages,
            unpacking=ptx.unpacking(arithmetic) if self.inline_ptx and layout.in_words else None,
            most_rows=family.most_rows,
            tile=tile,
            tiles=edges[-1],
            outputs=outputs,
            overruns=overruns,
            fed=fed,
            given_scale=self.scale_to_feed,
        )

    @property
    def _operands(self) -> dict[str, torch.dtype]:
        return {f"t{index}": operand.dtype for index, operand in enumerate(self.arithmetic.spec.operands)}

    def _kernel(
        self,
        template: str,
        name: str,
        tensors: dict[str, torch.dtype],
        descriptors: tuple[Descriptor, ...],
        grid: Grid,
        warps: int,
        stages: int,
        **context: Any,
    ) -> Kernel:
        starts_early = self.inline_ptx and self.arithmetic.gpu.overlaps_launches
        weights, inputs = self.arithmetic.spec.scheme
        described = [descriptor.name for descriptor in descriptors]
        source = TEMPLATES.get_template(f"{template}.py.jinja").render(
            name=name,
            parameters=", ".join([*tensors, *described, "M"]),
            descriptors=described,
            starts_early=starts_early,
            arithmetic=self.arithmetic,
            layout=self.arithmetic.layout,
            weights=weights,
            inputs=inputs,
            **context,
        )
        return Kernel(name, source, tuple(tensors.items()), descriptors, grid, warps, stages, starts_early)

    def _view(self, position: int, first_tile: int, end_tile: int, tile: Tile, feeds: bool) -> _OutputView:
        spec = self.arithmetic.spec
        output, name = spec.outputs[position], f"out{position}"
        code = self._code(output.epilogue)
        return _OutputView(
            name,
            spec.width(output),
            output.dtype,
            first_tile,
            end_tile,
            tile.block_n // len(output.weights),
            [str(epilogue.product(index)) for index in output.weights],
            [self.arithmetic.layout.starts[index] for index in output.weights],
            code,
            [*code.operands, *(filter(None, [self.scale_to_feed, "fed"]) if feeds else [name])],
        )

    def _code(self, expression: sympy.Expr) -> _Code:
        spec = self.arithmetic.spec
        constants: list[tuple[str, str]] = []

        def constant(value: float) -> str:
            # A tensor, because a bare literal has no methods and may be taken for an fp64.
            literal = repr(value) if math.isfinite(value) else f'float("{value}")'
            constants.append((f"c{len(constants)}", f"tl.full((1, 1), {literal}, tl.float32)"))
            return constants[-1][0]

        statements, result = epilogue.statements(expression, lambda op: op.triton, constant)
        operands = {f"t{index}": str(spec.operands[index].kind) for index in spec.operands_of(expression)}
        return _Code(operands, constants + statements, result)


def _descriptors(
    arithmetic: Arithmetic, tile: Tile, outputs: list[_OutputView], overruns: bool
) -> tuple[Descriptor, ...]:
    layout, stride, terms = arithmetic.layout, arithmetic.input_stride, arithmetic.terms
    block = terms * tile.block_m, arithmetic.depth
    x_tiles = Descriptor("x_tiles", "x", (terms, stride), (stride, 1), block, per_row=True)
    rows, length, height = layout.slabs * layout.rows, layout.row_length, tile.block_n // tile.halves
    code_tiles = Descriptor("code_tiles", "codes", (rows, length), (length, 1), (height, length))
    is_one_pair = len(outputs) == 1 and outputs[0].is_gated and outputs[0].starts[0] == 0
    is_a_box = arithmetic.depth == layout.slab_depth and (is_one_pair or not any(o.is_gated for o in outputs))
    # A split tile that overruns would store the sums of rows past the last as those of the first.
    if not is_a_box or (overruns and tile.splits > 1):
        return (x_tiles,)[: tile.tma]
    if is_one_pair:
        second = outputs[0].starts[1]
        shape, strides = ((rows - second) // 8, 2, 8, length), (8 * length, second * length, length, 1)
        code_tiles = Descriptor("code_tiles", "codes", shape, strides, (height // 16, 2, 8, length))
    return (x_tiles, code_tiles)[: tile.tma]


@cache
def _execute(source: str) -> dict[str, Any]:
    """Triton reads a function's source through `inspect`, which looks in `linecache` before the disk."""
    module = f"qcompile_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    filename = f"{module}.py"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace: dict[str, Any] = {"__name__": module}
    exec(compile(source, filename, "exec"), namespace)
    return namespace
