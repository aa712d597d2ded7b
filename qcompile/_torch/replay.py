"""For a CPU, what CUDA graphs are for a GPU: a call that keeps its sizes becomes a flat list of kernel calls.

Inductor's wrappers allocate, view and check tensors around each kernel, which with cold caches is much of a
decoding step. Running them once on stand-ins for tensors shows which kernel gets which buffer.
"""

import builtins
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu, _reinterpret_tensor  # type: ignore[attr-defined]

from qcompile._torch.shortcut import Shortcut

CALLS_BEFORE_RECORDING = 16
"""With equal sizes in a row. Recording costs about what that many replays save."""
MOST_SCRATCH_BYTES = 4 << 20
"""A replay keeps its buffers. A call that needs more than this is too long to gain from one."""

Connect = Callable[[Sequence[Callable[..., Any]]], Callable[..., Any]]
"""Makes the function for a whole graph from those for its distinct pieces."""

_OUT_KERNELS = ("mm", "bmm", "addmm", "baddbmm")
_DTYPES = SimpleNamespace(
    **{name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
)


def replaying(connect: Connect, pieces: Sequence[Any], examples: Sequence[Any]) -> Callable[..., Any]:
    """The connected pieces. The integers among their inputs settle all sizes and strides."""
    run = connect([piece.call if isinstance(piece, Shortcut) else piece for piece in pieces])
    if not all(isinstance(piece, Shortcut) for piece in pieces):
        return run
    integers = [index for index, value in enumerate(examples) if not isinstance(value, Tensor)]
    lock = threading.Lock()
    sizes: list[Any] | None = None
    replay, calls, is_possible = None, 0, True

    def call(*arguments: Any) -> Any:
        nonlocal sizes, replay, calls, is_possible
        # The buffers serve one thread at a time.
        if is_possible and lock.acquire(blocking=False):
            try:
                if (now := [arguments[index] for index in integers]) != sizes:
                    sizes, replay, calls = now, None, 0
                calls += 1
                if calls == CALLS_BEFORE_RECORDING + 1:
                    try:
                        replay = _record(connect, pieces, arguments)
                    except (NameError, AttributeError, TypeError):  # a wrapper does more than call kernels
                        is_possible = False
                if replay:
                    return replay(*arguments)
            finally:
                lock.release()
        return run(*arguments)

    return call


class _Memory:
    """An input, or an allocation, whose variable becomes free for the next when the wrapper drops it."""

    def __init__(self, tape: "_Tape", layout: "_Layout", name: str | None = None) -> None:
        self.tape, self.layout, self.is_input = tape, layout, name is not None
        self.name = name or tape.take(layout)

    def __del__(self) -> None:
        if not self.is_input:
            self.tape.free[self.layout].append(self.name)


class _Layout(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class _View(NamedTuple):
    variable: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class _StandIn:
    def __init__(self, memory: _Memory, size: Sequence[int], stride: Sequence[int], offset: int = 0) -> None:
        self.memory, self.view = memory, _View(memory.name, tuple(size), tuple(stride), offset)


class _Tape:
    def __init__(self) -> None:
        self.layouts: dict[str, _Layout] = {}
        """Of every variable, and `allocated` names those that are not inputs."""
        self.allocated: list[str] = []
        self.free: dict[_Layout, list[str]] = defaultdict(list)
        self.calls: list[tuple[Callable[..., Any], list[Any], dict[str, Any]]] = []
        self.written: dict[str, None] = {}

    def take(self, layout: _Layout) -> str:
        if self.free[layout]:
            return self.free[layout].pop()
        self.allocated.append(name := f"buffer{len(self.allocated)}")
        self.layouts[name] = layout
        return name

    def given(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        layout = self.layouts[name] = _Layout(tuple(value.shape), value.stride(), value.dtype)
        return _StandIn(_Memory(self, layout, name), layout.size, layout.stride)

    def recording(self, piece: Shortcut) -> Callable[..., Any]:
        """The piece's wrapper among names that only take notes. Any other name is an error."""
        method: Any = piece.wrapper
        function = getattr(method, "__func__", method)
        names: dict[str, Any] = {
            "__builtins__": {name: getattr(builtins, name) for name in ("min", "max", "abs", "int")},
            "torch": _DTYPES,
            "empty_strided_cpu": lambda *layout: _StandIn(_Memory(self, _Layout(*layout)), *layout[:2]),
            "reinterpret_tensor": lambda x, size, stride, offset: _StandIn(
                x.memory, size, stride, x.view.offset + offset
            ),
            "extern_kernels": SimpleNamespace(
                **{n: partial(self._note, getattr(torch, n)) for n in _OUT_KERNELS}
            ),
        }
        for name, value in function.__globals__.items():
            if name.startswith("assert_"):
                names[name] = lambda *_: None
            elif _is_cpp_kernel(value):
                names[name] = partial(self._note, value)
        wrapper = FunctionType(function.__code__, names)

        def run(*arguments: Any) -> Any:
            self.written |= {
                arguments[i].memory.name: None for i in piece.written if arguments[i].memory.is_input
            }
            return wrapper(*[None] * (function is not method), list(arguments))

        return run

    def _note(self, kernel: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        self.calls.append(
            (kernel, list(map(_settled, arguments)), {k: _settled(v) for k, v in keywords.items()})
        )


def _is_cpp_kernel(value: Any) -> bool:
    return isinstance(value, BuiltinFunctionType) and value.__name__ == "kernel"


def _settled(value: Any) -> Any:
    if not isinstance(value, _StandIn | int | float | None):
        raise TypeError(f"cannot replay a {type(value).__name__}")
    return value.view if isinstance(value, _StandIn) else value


def _record(
    connect: Connect, pieces: Sequence[Shortcut], arguments: Sequence[Any]
) -> Callable[..., Any] | None:
    tape, inputs = _Tape(), [f"input{index}" for index in range(len(arguments))]
    results = list(
        map(_settled, connect(list(map(tape.recording, pieces)))(*map(tape.given, inputs, arguments)))
    )

    # What the caller gets has to be new each time.
    fresh = [
        name for name in tape.allocated if any(isinstance(r, _View) and r.variable == name for r in results)
    ]
    with torch.inference_mode(False):
        scratch = {
            name: _empty_strided_cpu(*tape.layouts[name]) for name in tape.allocated if name not in fresh
        }
    if sum(buffer.untyped_storage().nbytes() for buffer in scratch.values()) > MOST_SCRATCH_BYTES:
        return None
    names: dict[str, Any] = {"allocate": _empty_strided_cpu, "view": _reinterpret_tensor}
    names["note_writes"] = torch._C._increment_version
    constants: dict[Any, str] = {}
    numbers = count()

    def constant(key: Any, make: Callable[[], Any]) -> str:
        if key not in constants:
            constants[key] = f"constant{next(numbers)}"
            names[constants[key]] = make()
        return constants[key]

    def source(value: Any, is_address: bool = False) -> str:
        if not isinstance(value, _View):
            return repr(value)
        variable, *view = value
        if variable in scratch:
            with torch.inference_mode(False):
                return constant(value, lambda: _reinterpret_tensor(scratch[variable], *view))
        is_whole = not value.offset and (is_address or value[1:3] == tape.layouts[variable][:2])
        return variable if is_whole else f"view({variable}, {', '.join(map(repr, view))})"

    lines = [f"{name} = allocate(*{constant(name, partial(tape.layouts.get, name))})" for name in fresh]
    lines += [f"note_writes([{', '.join(tape.written)}])"] * bool(tape.written)
    for kernel, values, keywords in tape.calls:
        texts = [source(value, _is_cpp_kernel(kernel)) for value in values]
        texts += [f"{key}={source(value)}" for key, value in keywords.items()]
        lines.append(f"{constant(id(kernel), partial(lambda same: same, kernel))}({', '.join(texts)})")
    lines.append(f"return [{', '.join(map(source, results))}]")
    exec("\n    ".join([f"def replay({', '.join(inputs)}):", *lines]), names)
    return names["replay"]  # type: ignore[no-any-return]
