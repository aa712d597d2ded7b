"""Traces a function of the fake tensors in Dynamo's graph, so that its ops can join that graph."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.amp.autocast_mode import _enter_autocast
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx


def autocasts(graph: Graph) -> dict[Node, list[Any]]:
    """For each node, the arguments of the graph's own autocast regions around it."""
    around: dict[Node, list[Any]] = {}
    entries: list[Node] = []
    for node in graph.nodes:
        entries = [entry for entry in entries if entry not in node.all_input_nodes]
        entries += [node] * (node.target is _enter_autocast)
        around[node] = [entry.args for entry in entries]
    return around


def trace(function: Callable[..., Any], values: Sequence[Any], autocasts: Sequence[Any]) -> Graph:
    """As ATen ops that are not decomposed, such as `aten.linear`. Each node has its result as `val`."""
    with ExitStack() as modes:
        modes.enter_context(
            next(
                value.fake_mode
                for value in values
                if isinstance(value, Tensor) and hasattr(value, "fake_mode")
            )
        )
        modes.enter_context(enable_python_dispatcher())
        modes.enter_context(torch.no_grad())
        for arguments in autocasts:
            modes.enter_context(torch.autocast(*arguments))
        return make_fx(function, pre_dispatch=True)(*values).graph  # type: ignore[no-any-return]


untraced = disable_proxy_modes_tracing
keeping_symbols = enable_python_dispatcher
"""Outside it, an op on fake tensors may fix their symbolic sizes at the traced values."""
