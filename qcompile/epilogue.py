"""Epilogues: the pointwise work that a kernel does on its sums before it stores them.

An epilogue is a SymPy tree of opaque functions, one per row of `OPS`, so nothing ever simplifies it.
Its leaves are constants, `product(i)` and `operand(i)`. Every value is fp32; only the `to_*` ops round.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.nn import functional


class Op(NamedTuple):
    """One operation: its definition, and its source for each target with `{0}`, `{1}` for the arguments."""

    torch: Callable[..., Tensor]
    cpp: str
    triton: str


def _rounded(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda x: x.to(dtype).float()


# Maxima and minima pass a NaN on, as torch's do.
OPS = {
    "add": Op(torch.add, "{0} + {1}", "{0} + {1}"),
    "sub": Op(torch.sub, "{0} - {1}", "{0} - {1}"),
    "mul": Op(torch.mul, "{0} * {1}", "{0} * {1}"),
    "div": Op(torch.div, "{0} / {1}", "{0} / {1}"),
    "neg": Op(torch.neg, "-{0}", "-{0}"),
    "abs": Op(torch.abs, "magnitude({0})", "tl.abs({0})"),
    "maximum": Op(torch.maximum, "maximum({0}, {1})", "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})"),
    "minimum": Op(torch.minimum, "minimum({0}, {1})", "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})"),
    "exp": Op(torch.exp, "exp({0})", "tl.exp({0})"),
    "erf": Op(torch.erf, "erf({0})", "tl.erf({0})"),
    "tanh": Op(torch.tanh, "tanh({0})", "tanh({0})"),
    "sigmoid": Op(torch.sigmoid, "sigmoid({0})", "tl.sigmoid({0})"),
    "relu": Op(torch.relu, "{0} < 0.0f ? Floats() : {0}", "tl.where({0} < 0.0, 0.0, {0})"),
    "leaky_relu": Op(
        lambda x, slope: torch.where(x < 0, x * slope, x),
        "{0} < 0.0f ? {0} * {1} : {0}",
        "tl.where({0} < 0.0, {0} * {1}, {0})",
    ),
    "silu": Op(functional.silu, "{0} * sigmoid({0})", "{0} * tl.sigmoid({0})"),
    "gelu": Op(
        functional.gelu,
        "0.5f * {0} * (1.0f + erf({0} * 0.7071067811865476f))",
        "0.5 * {0} * (1.0 + tl.erf({0} * 0.7071067811865476))",
    ),
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    "gelu_tanh": Op(
        partial(functional.gelu, approximate="tanh"),
        "{0} * sigmoid({0} * (1.5957691216057308f + 0.07135481627260025f * {0} * {0}))",
        "{0} * tl.sigmoid({0} * (1.5957691216057308 + 0.07135481627260025 * {0} * {0}))",
    ),
    "to_bfloat16": Op(
        _rounded(torch.bfloat16), "rounded<BFloat16>({0})", "{0}.to(tl.bfloat16).to(tl.float32)"
    ),
    "to_float16": Op(_rounded(torch.float16), "rounded<Float16>({0})", "{0}.to(tl.float16).to(tl.float32)"),
}

NORM_OPS = {
    "mean": Op(partial(torch.mean, dim=-1, keepdim=True), "", "mean({0})"),
    "sqrt": Op(torch.sqrt, "sqrt({0})", "tl.sqrt_rn({0})"),
    "rsqrt": Op(torch.rsqrt, "1.0f / sqrt({0})", "tl.rsqrt({0})"),
}
"""Only for the norm of a GEMM's input, which is a tree of the same kind over `ROW`.

In C++ a mean is a loop of its own: see `in_passes`.
"""

ROW = sympy.Symbol("x")

_ALL_OPS = OPS | NORM_OPS


def product(index: int) -> sympy.Expr:
    """The input times the GEMM's weight number `index`, scaled and without bias."""
    return sympy.Symbol(f"y{index}")


def operand(index: int) -> sympy.Expr:
    """The GEMM's extra tensor number `index`, such as a bias or a residual."""
    return sympy.Symbol(f"t{index}")


def call(name: str, *arguments: sympy.Expr | float) -> sympy.Expr:
    assert name in _ALL_OPS, name
    return sympy.Function(name)(
        *(a if isinstance(a, sympy.Expr) else sympy.Float(float(a)) for a in arguments)
    )


def fold[T](
    expression: sympy.Expr,
    leaves: Mapping[sympy.Expr, T],
    constant: Callable[[float], T],
    apply: Callable[[str, list[T]], T],
) -> T:
    """Computes a value for each distinct node, arguments first, and returns the root's."""
    values = dict(leaves)

    def visit(node: Any) -> T:
        if node not in values:
            if node.is_Number:
                values[node] = constant(float(node))
            else:
                values[node] = apply(node.func.__name__, [visit(argument) for argument in node.args])
        return values[node]

    return visit(expression)


def evaluate(expression: sympy.Expr, leaves: Mapping[sympy.Expr, Tensor]) -> Tensor:
    device = next(iter(leaves.values())).device
    return fold(
        expression,
        leaves,
        lambda value: torch.tensor(value, dtype=torch.float32, device=device),
        lambda name, arguments: _ALL_OPS[name].torch(*arguments),
    )


def statements(
    expression: sympy.Expr, source: Callable[[Op], str], constant: Callable[[float], str]
) -> tuple[list[tuple[str, str]], str]:
    """Straight-line code as (variable, source) pairs, and the variable with the result.

    The code reads variables that are named as the leaves print: `y0`, `t1` and so on.
    """
    lines: list[tuple[str, str]] = []

    def assign(name: str, arguments: list[str]) -> str:
        lines.append((f"v{len(lines)}", source(_ALL_OPS[name]).format(*arguments)))
        return lines[-1][0]

    return lines, fold(expression, {leaf: str(leaf) for leaf in expression.free_symbols}, constant, assign)


class Pass(NamedTuple):
    """A value that holds for a whole row: the mean of `expression`, or else just that."""

    name: str
    expression: sympy.Expr
    is_mean: bool


def in_passes(norm: sympy.Expr) -> tuple[list[Pass], sympy.Expr]:
    """Takes out what does not change along a row, and leaves the passes' names in its place."""
    passes: list[Pass] = []
    along_row = norm.free_symbols

    def visit(name: str, arguments: list[sympy.Expr]) -> sympy.Expr:
        is_mean = name == "mean"
        expression = arguments[0] if is_mean else call(name, *arguments)
        if not is_mean and expression.free_symbols & along_row:
            return expression
        passes.append(Pass(f"u{len(passes)}", expression, is_mean))
        return sympy.Symbol(passes[-1].name)

    return passes, fold(norm, {leaf: leaf for leaf in along_row}, sympy.Float, visit)


def describe(expression: sympy.Expr) -> str:
    """Like `str`, but with every digit of the constants, so that it can serve as a key."""
    leaves = {leaf: str(leaf) for leaf in expression.free_symbols}
    return fold(expression, leaves, repr, lambda name, arguments: f"{name}({', '.join(arguments)})")
