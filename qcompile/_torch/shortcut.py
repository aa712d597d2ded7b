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


class Shortcut:
    """The first call goes through the wrappers and is watched. Later ones skip them if they only passed the
    arguments in and the results out. Grad mode and autocast must be off, as the wrappers would see to that.
    """

    def __init__(self, wrapped: Callable[..., Any], graph: Any) -> None:
        self._wrapped, self._graph, self._lock = wrapped, graph, threading.Lock()
        self._is_watched = False
        self.wrapper: Callable[[list[Any]], Any] | None = None
        """Inductor's own, once it is known to be enough."""
        self.written: list[int] = []

    def call(self, *arguments: Any) -> Any:
        if self.wrapper:
            if self.written:
                torch._C._increment_version([arguments[index] for index in self.written])
            return self.wrapper(list(arguments))
        with self._lock:
            if not self._is_watched:
                return self._watch(arguments)
        return self._wrapped(*arguments)

    def _watch(self, arguments: tuple[Any, ...]) -> Any:
        direct, seen = self._graph.current_callable, []

        def spy(inputs: list[Any]) -> Any:
            seen.append(list(inputs))
            seen.append(direct(inputs))
            return seen[-1]

        before = _versions(arguments)
        with mock.patch.object(self._graph, "current_callable", spy):
            results = self._wrapped(*arguments)
        self.written = [
            index for index, version in enumerate(_versions(arguments)) if version != before[index]
        ]
        self._is_watched = True
        if len(seen) == 2 and _identical(seen[0], arguments) and _identical(seen[1], results):
            self.wrapper = direct
        return results


def _versions(values: Sequence[Any]) -> list[int | None]:
    return [version_counter(value) if isinstance(value, Tensor) else None for value in values]


def _identical(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
