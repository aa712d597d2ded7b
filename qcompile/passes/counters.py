"""Takes the Python integers that a model only counts with, such as a cache's length, out of the graph.

They differ on every call. Without them, the steps of decoding are all alike, as replays and CUDA graphs need.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import SymInt
from torch.fx import Graph, GraphModule, Node

from qcompile import ir


class Counters(NamedTuple):
    kept: list[int]
    """The positions of the inputs that the graph still has."""
    around: Callable[[Callable[..., Any]], Callable[..., Any]]
    """Makes a function for the whole graph from one for what is left of it."""


def split_off_counters(graph: Graph) -> Counters:
    inputs, output = list(graph.find_nodes(op="placeholder")), graph.output_node()
    counters = _counters(graph)
    kept = [position for position, node in enumerate(inputs) if node not in counters]
    if len(kept) == len(inputs):
        return Counters(kept, lambda run: run)

    outputs: Any = output.args[0]
    rest = [node for node in outputs if node not in counters]
    whole = Graph()
    run = whole.placeholder("run")
    values = {node: whole.placeholder(node.name) for node in inputs}
    results = whole.call_function(operator.call, (run, *(values[inputs[position]] for position in kept)))
    for node in counters:
        if node not in values:
            values[node] = whole.node_copy(node, values.__getitem__)
    values |= {node: whole.call_function(operator.getitem, (results, i)) for i, node in enumerate(rest)}
    whole.output(tuple(values[node] for node in outputs))

    output.args = (tuple(rest),)
    ir.erase_unused(graph, counters)
    return Counters(kept, partial(partial, GraphModule({}, whole).forward))


def _counters(graph: Graph) -> dict[Node, None]:
    """The integer inputs that no tensor depends on, and the arithmetic on them, in graph order."""
    integers: dict[Node, None] = {}
    for node in graph.nodes:
        if isinstance(ir.value(node), SymInt) and all(source in integers for source in node.all_input_nodes):
            integers[node] = None
    needed = {
        size
        for node in graph.nodes
        for tensor in ir.tensors(node)
        for size in _symbols(*tensor.shape, *tensor.stride(), tensor.storage_offset())
    }
    is_read = [node for node in integers if any(u not in integers and u.op != "output" for u in node.users)]
    needed |= _symbols(*map(ir.value, is_read))
    counters = {node: None for node in integers if not _symbols(ir.value(node)) & needed}
    is_closed = all(
        counters.keys() >= set(node.all_input_nodes)
        and all(u in counters or u.op == "output" for u in node.users)
        for node in counters
    )
    return counters if is_closed else {}


def _symbols(*sizes: Any) -> set[Any]:
    return {symbol for size in sizes if isinstance(size, SymInt) for symbol in size.node.expr.free_symbols}
