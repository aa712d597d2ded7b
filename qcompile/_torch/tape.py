"""Runs Inductor's wrappers on stand-ins for tensors and sizes, which shows which kernel gets which buffer."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcompile._torch.shortcut import Shortcut

UNRECORDABLE = (NameError, AttributeError, TypeError)
"""What a wrapper raises here if it does more than allocate, view and call kernels."""

_OUT_KERNELS = ("mm", "bmm", "addmm", "baddbmm")
_DTYPES = SimpleNamespace(
    **{name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
)


class Formula(str):
    """Source that gives an integer. It prints bare, also within a tuple."""

    __repr__ = str.__str__


class Layout(NamedTuple):
    size: tuple[int | Formula, ...]
    stride: tuple[int | Formula, ...]
    dtype: torch.dtype


class View(NamedTuple):
    variable: str
    size: tuple[int | Formula, ...] | None = None
    """None for the variable's tensor itself."""
    stride: tuple[int | Formula, ...] | None = None
    offset: int | Formula = 0


class Call(NamedTuple):
    kernel: Callable[..., Any]
    arguments: list[Any]
    keywords: dict[str, Any]

    @property
    def takes_addresses(self) -> bool:
        return _is_cpp_kernel(self.kernel)


class Allocation(NamedTuple):
    variable: str
    layout: Layout | None
    """None where it is freed."""


def _operator(form: str) -> Callable[..., "_Size"]:
    return lambda *sizes: _Size(form.format(*map(settled, sizes)))


class _Size:
    """An integer that differs from call to call. Anything but arithmetic on it is a TypeError."""

    def __init__(self, source: str) -> None:
        self.formula = Formula(source)

    __add__ = __radd__ = _operator("({0} + {1})")
    __mul__ = __rmul__ = _operator("({0} * {1})")
    __sub__, __rsub__, __neg__ = map(_operator, ("({0} - {1})", "({1} - {0})", "(-{0})"))
    __floordiv__, __rfloordiv__ = map(_operator, ("({0} // {1})", "({1} // {0})"))
    __mod__, __rmod__ = map(_operator, ("({0} % {1})", "({1} % {0})"))
    __eq__ = __bool__ = __hash__ = None  # type: ignore[assignment]


def _on_sizes(builtin: Callable[..., Any], *values: Any) -> Any:
    if any(isinstance(value, _Size) for value in values):
        return _Size(f"{builtin.__name__}{tuple(map(settled, values))}")
    return builtin(*values)


class _Memory:
    """An input, or an allocation that the tape gets back when the wrapper drops it."""

    def __init__(self, variable: str, give_back: Callable[[], None] | None = None) -> None:
        self.variable, self.give_back = variable, give_back

    def __del__(self) -> None:
        if self.give_back:
            self.give_back()


class _StandIn:
    def __init__(self, memory: _Memory, *geometry: Any, offset: Any = 0) -> None:
        self.memory, self.offset = memory, offset
        self.view = View(memory.variable, *map(_numbers, geometry))._replace(offset=settled(offset))  # type: ignore[arg-type]


class _Input(_StandIn):
    """torch 2.11's wrappers read some sizes from their inputs."""

    def __init__(self, variable: str, rank: int) -> None:
        super().__init__(_Memory(variable))
        self.size = lambda: [_Size(f"{variable}.size({axis})") for axis in range(rank)]
        self.stride = lambda: [_Size(f"{variable}.stride({axis})") for axis in range(rank)]


class Tape:
    def __init__(self) -> None:
        self.steps: list[Call | Allocation] = []
        self.buffers: dict[str, Layout] = {}
        """Those of fixed sizes, which serve several allocations in turn. The others are among the steps."""
        self.written: dict[str, None] = {}
        self._free: dict[Layout, list[str]] = defaultdict(list)

    def given(self, variable: str, value: Any, is_fixed: bool) -> Any:
        if isinstance(value, Tensor):
            return _Input(variable, value.dim())
        return value if is_fixed else _Size(variable)

    def recording(self, piece: Shortcut) -> Callable[..., Any]:
        """The piece's wrapper among names that only take notes. Any other name is an error."""
        method: Any = piece.wrapper
        function = getattr(method, "__func__", method)
        names: dict[str, Any] = {
            "__builtins__": {
                builtin.__name__: partial(_on_sizes, builtin) for builtin in (min, max, abs, int)
            },
            "torch": _DTYPES,
            "empty_strided_cpu": self._allocate,
            "reinterpret_tensor": lambda x, size, stride, offset: _StandIn(
                x.memory, size, stride, offset=x.offset + offset
            ),
            "extern_kernels": SimpleNamespace(
                **{name: partial(self._note, getattr(torch, name)) for name in _OUT_KERNELS}
            ),
        }
        for name, value in function.__globals__.items():
            if name.startswith("assert_"):
                names[name] = lambda *_: None
            elif _is_cpp_kernel(value):
                names[name] = partial(self._note, value)
        wrapper = FunctionType(function.__code__, names)

        def run(*arguments: Any) -> Any:
            memories = (arguments[index].memory for index in piece.written)
            self.written |= {memory.variable: None for memory in memories if not memory.give_back}
            return wrapper(*[None] * (function is not method), list(arguments))

        return run

    def _allocate(self, size: Sequence[Any], stride: Sequence[Any], dtype: torch.dtype) -> _StandIn:
        layout = Layout(_numbers(size), _numbers(stride), dtype)
        if varies(*layout.size, *layout.stride):
            variable = f"varying{len(self.steps)}"
            self.steps.append(Allocation(variable, layout))
            return _StandIn(_Memory(variable, partial(self.steps.append, Allocation(variable, None))))
        free = self._free[layout]
        variable = free.pop() if free else f"buffer{len(self.buffers)}"
        self.buffers[variable] = layout
        return _StandIn(_Memory(variable, partial(free.append, variable)))

    def _note(self, kernel: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        named = {name: settled(value) for name, value in keywords.items()}
        self.steps.append(Call(kernel, list(map(settled, arguments)), named))


def settled(value: Any) -> Any:
    """What the tape keeps of a value. Unlike a stand-in it keeps no memory in use."""
    if not isinstance(value, _StandIn | _Size | int | float | None):
        raise TypeError(f"cannot replay a {type(value).__name__}")
    return value.view if isinstance(value, _StandIn) else value.formula if isinstance(value, _Size) else value


def varies(*numbers: int | Formula) -> bool:
    return any(isinstance(number, Formula) for number in numbers)


def _numbers(sizes: Sequence[Any]) -> tuple[int | Formula, ...]:
    return tuple(map(settled, sizes))


def _is_cpp_kernel(value: Any) -> bool:
    return isinstance(value, BuiltinFunctionType) and value.__name__ == "kernel"
