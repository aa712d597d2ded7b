"""For a CPU, what CUDA graphs are for a GPU: a graph that runs often becomes a flat list of kernel calls.

Inductor's wrappers allocate, view and check tensors around each kernel, which with cold caches is much of a
decoding step. Sizes that have been steady become constants, and the buffers of such sizes are kept.
"""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu, _reinterpret_tensor  # type: ignore[attr-defined]

from qcompile._torch.shortcut import Shortcut
from qcompile._torch.tape import UNRECORDABLE, Allocation, Call, Tape, View, settled, varies

CALLS_BEFORE_RECORDING = 16
"""Recording costs about what that many replays save."""
MOST_SCRATCH_BYTES = 4 << 20
"""A replay keeps its buffers. A call that needs more than this is too long to gain from one."""

Connect = Callable[[Sequence[Callable[..., Any]]], Callable[..., Any]]
"""Makes the function for a whole graph from those for its distinct pieces."""


def replaying(connect: Connect, pieces: Sequence[Any], examples: Sequence[Any]) -> Callable[..., Any]:
    """The connected pieces. The integers among their inputs settle all sizes and strides."""
    run = connect([piece.call if isinstance(piece, Shortcut) else piece for piece in pieces])
    if not all(isinstance(piece, Shortcut) for piece in pieces):
        return run
    integers = [index for index, value in enumerate(examples) if not isinstance(value, Tensor)]
    lock, is_possible = threading.Lock(), True
    replay: Callable[..., Any] | None = None
    fixed: dict[int, Any] = {}
    recent: list[list[Any]] = []

    def best_for(arguments: Sequence[Any]) -> Callable[..., Any] | None:
        nonlocal replay, fixed, is_possible
        if any(arguments[index] != value for index, value in fixed.items()):
            replay, fixed = None, {}
            recent.clear()
        recent.append([arguments[index] for index in integers])
        if len(recent) > CALLS_BEFORE_RECORDING:
            steady = [index for index, *seen in zip(integers, *recent, strict=True) if len(set(seen)) == 1]
            recent.clear()
            if replay is None or len(steady) > len(fixed):
                fixed = {index: arguments[index] for index in steady}
                try:
                    replay = _record(connect, pieces, arguments, fixed) or run
                except UNRECORDABLE:
                    # With all sizes known, it may yet work.
                    replay, is_possible = run, len(steady) < len(integers)
        return replay

    def call(*arguments: Any) -> Any:
        # The buffers serve one thread at a time.
        if is_possible and lock.acquire(blocking=False):
            try:
                if (best := best_for(arguments)) and best is not run:
                    return best(*arguments)
            finally:
                lock.release()
        return run(*arguments)

    return call


def _record(
    connect: Connect, pieces: Sequence[Shortcut], arguments: Sequence[Any], fixed: Collection[int]
) -> Callable[..., Any] | None:
    tape, inputs = Tape(), [f"input{index}" for index in range(len(arguments))]
    given = [tape.given(inputs[index], value, index in fixed) for index, value in enumerate(arguments)]
    outputs = connect(list(map(tape.recording, pieces)))(*given)
    results = list(map(settled, outputs))

    # What the caller gets has to be new each time.
    returned = {result.variable for result in results if isinstance(result, View)}
    with torch.inference_mode(False):
        scratch = {
            variable: _empty_strided_cpu(*layout)
            for variable, layout in tape.buffers.items()
            if variable not in returned
        }
    if sum(buffer.untyped_storage().nbytes() for buffer in scratch.values()) > MOST_SCRATCH_BYTES:
        return None
    writer = _Writer(scratch)
    fresh = [Allocation(*buffer) for buffer in tape.buffers.items() if buffer[0] in returned]
    lines = [f"note_writes([{', '.join(tape.written)}])"] * bool(tape.written)
    lines += map(writer.statement, [*fresh, *tape.steps])
    lines.append(f"return [{', '.join(map(writer.expression, results))}]")
    exec("\n    ".join([f"def replay({', '.join(inputs)}):", *lines]), writer.names)
    return writer.names["replay"]  # type: ignore[no-any-return]


class _Writer:
    """Gives the source for the steps of a tape, and collects the names that it uses."""

    def __init__(self, scratch: dict[str, Tensor]) -> None:
        self.names: dict[str, Any] = {
            **scratch,
            "torch": torch,
            "allocate": _empty_strided_cpu,
            "view": _reinterpret_tensor,
            "note_writes": torch._C._increment_version,
        }
        self._scratch = scratch
        self._constants: dict[Any, str] = {}

    def statement(self, step: Call | Allocation) -> str:
        if isinstance(step, Allocation):
            layout = step.layout
            return f"{step.variable} = allocate{tuple(layout)}" if layout else f"del {step.variable}"
        texts = [self.expression(value, step.takes_addresses) for value in step.arguments]
        texts += [f"{key}={self.expression(value)}" for key, value in step.keywords.items()]
        return f"{self._constant(id(step.kernel), lambda: step.kernel)}({', '.join(texts)})"

    def expression(self, value: Any, is_address: bool = False) -> str:
        if not isinstance(value, View):
            return repr(value)
        variable, size, stride, offset = value
        if size is None or stride is None or (is_address and offset == 0):
            return variable
        if variable in self._scratch and not varies(*size, *stride, offset):
            with torch.inference_mode(False):
                return self._constant(value, lambda: _reinterpret_tensor(self._scratch[variable], *value[1:]))
        return f"view({variable}, {size}, {stride}, {offset})"

    def _constant(self, key: Any, make: Callable[[], Any]) -> str:
        if key not in self._constants:
            self._constants[key] = f"constant{len(self._constants)}"
            self.names[self._constants[key]] = make()
        return self._constants[key]
