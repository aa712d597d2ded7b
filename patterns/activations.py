"""Pointwise ops that an epilogue can take: one row each, with the signature that torch gives the op.

Activations that a model spells out, such as the tanh form of GELU in transformers, are chains of these.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import sympy
import torch

from qcompile.epilogue import call

type Value = sympy.Expr | float


def _scaled(name: str, input: Value, other: Value, *, alpha: float = 1) -> sympy.Expr:
    return call(name, input, other if alpha == 1 else call("mul", other, alpha))


def _divide(input: Value, other: Value, *, rounding_mode: str | None = None) -> sympy.Expr | None:
    return None if rounding_mode else call("div", input, other)


def _power(input: sympy.Expr, exponent: Value) -> sympy.Expr | None:
    if isinstance(exponent, sympy.Expr) or exponent not in (2, 3, 4):
        return None
    return reduce(partial(call, "mul"), [input] * int(exponent))


def _clamp(input: sympy.Expr, min: Value | None = None, max: Value | None = None) -> sympy.Expr:
    input = input if min is None else call("maximum", input, min)
    return input if max is None else call("minimum", input, max)


def _hardsigmoid(input: sympy.Expr, inplace: bool = False) -> sympy.Expr:
    return call("div", _clamp(call("add", input, 3), 0, 6), 6)


def _cast(input: sympy.Expr, dtype: Any) -> sympy.Expr | None:
    if dtype == torch.float32:
        return input
    name = {torch.bfloat16: "to_bfloat16", torch.float16: "to_float16"}.get(dtype)
    return call(name, input) if name else None


def _unary(name: str) -> Callable[..., sympy.Expr]:
    return lambda input, inplace=False: call(name, input)


def _binary(name: str) -> Callable[..., sympy.Expr]:
    return lambda input, other: call(name, input, other)


POINTWISE: dict[str, Callable[..., sympy.Expr | None]] = {
    **{name: _unary(name) for name in ("neg", "abs", "exp", "erf", "tanh", "sigmoid", "relu", "silu")},
    **{name: _binary(name) for name in ("mul", "maximum", "minimum")},
    "add": partial(_scaled, "add"),
    "sub": partial(_scaled, "sub"),
    "div": _divide,
    "truediv": _divide,
    "pow": _power,
    "square": lambda input: _power(input, 2),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "gelu": lambda input, approximate="none": call("gelu_tanh" if approximate == "tanh" else "gelu", input),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: call("leaky_relu", input, negative_slope),
    "relu6": lambda input, inplace=False: _clamp(input, 0, 6),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0, inplace=False: _clamp(input, min_val, max_val),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda input, inplace=False: call("mul", input, _hardsigmoid(input)),
    "to": _cast,
}
