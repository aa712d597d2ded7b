"""What the passes know about nodes of Dynamo's graph: their names, values, aliases and side effects."""

import inspect
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qcompile import _torch
from qcompile._torch import dynamo
from qcompile.gemm import GemmSpec
from qcompile.kernels.target import Target
from qcompile.reading import Reading
from qcompile.schemes import Recipe


class Product(NamedTuple):
    """`x @ weight.T + bias`, where `weight` is a graph input that `reading` makes a matrix of."""

    x: Node
    weight: Node
    reading: Reading
    bias: Node | None
    ends: Node | None
    """For a stack of experts: where each one's rows of `x` end."""


class Site(NamedTuple):
    """What the graph says about one product. It holds for every module instance that runs the graph."""

    position: int
    """Of the weight among the graph's inputs."""
    source: str
    """The weight's path as Dynamo reached it, from the traced frame's variables."""
    n: int
    k: int
    reading: Reading
    is_last: bool
    is_embedded: bool
    obstacle: str | None


class Launch(NamedTuple):
    """One kernel call, and where its float weights are among the inputs of Dynamo's graph."""

    spec: GemmSpec | None
    """None for a lookup in a table, which needs only the pack."""
    recipe: Recipe
    target: Target
    rows: int | None
    """M in the call that was traced, unless it depends on the data."""
    positions: tuple[int, ...]
    readings: tuple[Reading, ...]
    source_lines: tuple[dynamo.SourceLine | None, ...]


class Piece(NamedTuple):
    """Consecutive nodes. Pieces with equal keys compute the same function of their inputs."""

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    key: Hashable

    def graph(self) -> Graph:
        graph = Graph()
        copies = {
            node: take_over(graph.placeholder(f"arg{index}"), node) for index, node in enumerate(self.inputs)
        }
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self.outputs))
        return graph


def value(node: Any) -> Any:
    """The fake tensor or symbol that Dynamo traced the node with, if there is one."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def constant(node: Node) -> int | None:
    """The integer that the node always is."""
    number = value(node)
    if isinstance(number, torch.SymInt):
        return int(number.node.expr) if number.node.expr.is_number else None
    return number if isinstance(number, int) else None


def tensors(node: Node) -> Iterator[Tensor]:
    results = value(node)
    for result in results if isinstance(results, list | tuple) else [results]:
        if isinstance(result, Tensor) and result.layout == torch.strided:
            yield result


def storages(node: Node) -> set[int]:
    """Nodes that share one of these may be views of each other."""
    return {_torch.storage_id(torch.func.debug_unwrap(tensor)) for tensor in tensors(node)}


def same_shape(a: Tensor, b: Tensor) -> bool:
    return same_sizes(a.shape, b.shape)


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """For every input size that the graph serves. It adds no guard."""
    return len(a) == len(b) and all(statically_known_true(i == j) for i, j in zip(a, b, strict=True))


def is_contiguous(tensor: Tensor) -> bool:
    """For every input size that the graph serves. It adds no guard."""
    expected = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not (statically_known_true(size <= 1) or statically_known_true(stride == expected)):
            return False
        expected = expected * size
    return True


def op_name(node: Node) -> str:
    """One name for the method, function, operator and ATen op; empty for anything that is not torch's."""
    if node.op == "call_method":
        return str(node.target)
    return _function_name(node.target) if node.op == "call_function" else ""


_NAMESAKES = {("transformers", "grouped_mm_fallback"): "grouped_mm", ("qcompile", "grouped_mm"): "grouped_mm"}
"""Other libraries' ops that do what one of torch's does."""


@cache
def _function_name(target: Any) -> str:
    if _torch.is_registered_op(target):
        namespace, _, name = str(target).partition(".")
        name = name.partition(".")[0]
        return name if namespace == "aten" else _NAMESAKES.get((namespace, name), "")
    package = (getattr(target, "__module__", None) or "").partition(".")[0]
    return getattr(target, "__name__", "") if package in ("torch", "_operator", "builtins", "math") else ""


def apply[T](table: Mapping[str, Callable[..., T]], node: Node, *args: Any, **kwargs: Any) -> T | None:
    """Calls the table's row for the node. A row declines arguments that its signature does not take."""
    row = table.get(op_name(node))
    if row is None:
        return None
    try:
        return row(*args, **{**node.kwargs, **kwargs})
    except TypeError:
        return None


def keeps_rows(node: Node) -> bool:
    """Whether the node only regroups the leading dimensions of its first argument."""
    if op_name(node) not in ("view", "reshape") or not node.args:
        return False
    before, after = value(node.args[0]), value(node)
    if not (isinstance(before, Tensor) and isinstance(after, Tensor) and before.dim() and after.dim()):
        return False
    return before.dtype == after.dtype and statically_known_true(before.shape[-1] == after.shape[-1])


_AUGMENTED = {
    getattr(operator, f"i{name}")
    for name in (
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "matmul",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    )
}


def arguments(node: Node) -> dict[str, Any]:
    """By name, as far as the function is written in Python; otherwise the keyword arguments alone."""
    return {**dict(zip(_parameter_names(node.target), node.args, strict=False)), **node.kwargs}


@cache
def _parameter_names(target: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(target).parameters) if inspect.isfunction(target) else ()


def written_by(node: Node) -> list[Node]:
    """The arguments that the node is known to change."""
    name, named = op_name(node), arguments(node)
    if node.op not in ("call_function", "call_method"):
        return []
    if _torch.writes_arguments(node.target) or named.get("max_norm") is not None:
        written: Any = node.all_input_nodes
    elif named.get("out") is not None:
        written = named["out"]
    elif name.startswith("__"):
        written = node.args[0] if name == "__setitem__" or getattr(operator, name, None) in _AUGMENTED else []
    elif node.target in (operator.and_, operator.or_, operator.not_, operator.is_):
        written = []
    elif name.endswith("_") or name == "setitem" or node.target in _AUGMENTED or named.get("inplace"):
        written = node.args[0] if node.args else node.all_input_nodes
    else:
        written = []
    candidates = written if isinstance(written, list | tuple) else [written]
    return [argument for argument in candidates if isinstance(argument, Node) and storages(argument)]


def written_storages(nodes: Iterable[Node]) -> set[int]:
    return {storage for node in nodes for target in written_by(node) for storage in storages(target)}


def is_barrier(node: Node) -> bool:
    """Whether work must not move across the node: it writes, switches a mode, or may do either."""
    if node.op in ("placeholder", "get_attr", "output") or "pure" in node.meta:
        return False
    opaque = not op_name(node) or _torch.is_higher_order(node.target)
    return opaque or value(node) is None or bool(written_by(node))


def epochs(graph: Graph) -> dict[Node, int]:
    """Counts the barriers up to each node. Between two of them every op is pure, and work may move freely."""
    return dict(zip(graph.nodes, accumulate(int(is_barrier(node)) for node in graph.nodes), strict=True))


def symbol_inputs(graph: Graph) -> dict[Any, Node]:
    """The inputs that hold symbolic sizes, by their expressions."""
    inputs = graph.find_nodes(op="placeholder")
    return {value(node).node.expr: node for node in inputs if isinstance(value(node), torch.SymInt)}


def call(graph: Graph, target: Callable[..., Any] | str, *args: Any) -> Node:
    """Adds a call that has no side effects."""
    node = graph.call_method(target, args) if isinstance(target, str) else graph.call_function(target, args)
    node.meta["pure"] = True
    return node


def take_over(node: Node, old: Node) -> Node:
    """Gives `node` the traced value and the source line of the node that it replaces."""
    node.meta.update({key: old.meta[key] for key in ("example_value", "stack_trace") if key in old.meta})
    return node


def erase_unused(graph: Graph, nodes: Iterable[Node]) -> None:
    """Erases those of `nodes` that nothing reads. Unlike dead code elimination it cannot drop a write."""
    doomed = set(nodes)
    for node in reversed(graph.nodes):
        if node in doomed and not node.users:
            graph.erase_node(node)
