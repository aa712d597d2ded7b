"""Calls Inductor's code without AOTAutograd's wrappers, where they turn out to do nothing.

They cost about 15 microseconds a call with cold caches, which a graph cut into layers pays at every layer.
"""

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.output_code import CompiledFxGraph

from qcompile._torch import version_counter


@contextmanager
def finished_graphs() -> Iterator[list[Any]]:
    """Collects the graphs that Inductor compiles or loads from a cache."""
    graphs: list[Any] = []
    post_compile = CompiledFxGraph.post_compile

    def noting(graph: Any, *args: Any, **kwargs: Any) -> None:
        graphs.append(graph)
        post_compile(graph, *args, **kwargs)

    with mock.patch.object(CompiledFxGraph, "post_compile", noting):
        yield graphs


def shortcut(wrapped: Callable[..., Any], graph: Any) -> Callable[..., Any]:
    """The first call goes through the wrappers and is watched. Later ones skip them if they only passed the
    arguments in and the results out. Grad mode and autocast must be off, as the wrappers would see to that.
    """
    direct, lock = graph.current_callable, threading.Lock()
    is_transparent: bool | None = None
    written: list[int] = []

    def watch(arguments: tuple[Any, ...]) -> Any:
        nonlocal is_transparent
        seen = []

        def spy(inputs: list[Any]) -> Any:
            seen.append(list(inputs))
            seen.append(direct(inputs))
            return seen[-1]

        before = _versions(arguments)
        with mock.patch.object(graph, "current_callable", spy):
            results = wrapped(*arguments)
        written[:] = [index for index, version in enumerate(_versions(arguments)) if version != before[index]]
        is_transparent = len(seen) == 2 and _identical(seen[0], arguments) and _identical(seen[1], results)
        return results

    def call(*arguments: Any) -> Any:
        if is_transparent:
            if written:
                torch._C._increment_version([arguments[index] for index in written])
            return direct(list(arguments))
        with lock:
            if is_transparent is None:
                return watch(arguments)
        return wrapped(*arguments)

    return call


def _versions(values: Sequence[Any]) -> list[int | None]:
    return [version_counter(value) if isinstance(value, Tensor) else None for value in values]


def _identical(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
