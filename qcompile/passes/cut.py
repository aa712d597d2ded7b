"""Cuts a graph where it repeats itself, so that each distinct piece is compiled once.

Cuts fall just before a matrix product. Its input has to be in memory anyway, so no fusion is lost.
"""

import operator
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from torch import SymInt, Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from qcompile import ir
from qcompile._torch import dynamo
from qcompile._torch.replay import Connect
from qcompile.ir import Piece
from qcompile.patterns.linear import PRODUCTS

_SMALLEST_PIECE = 24
"""In nodes. Below this, calling a piece would cost a noticeable part of running it."""
_SMALLEST_SAVING = 48
"""In nodes: about what one more call of Inductor costs."""
_RESHAPES_IN_PLACE = (
    "t_",
    "transpose_",
    "squeeze_",
    "unsqueeze_",
    "resize_",
    "resize_as_",
    "as_strided_",
    "set_",
)


def cut(graph: Graph) -> list[Piece]:
    """The pieces in order, or none if the graph is better compiled whole."""
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    if (
        len(nodes) < _SMALLEST_SAVING
        or dynamo.symbolic_floats(graph)
        or not all(map(_can_be_cut, graph.nodes))
    ):
        return []
    spans = [nodes[start:end] for start, end in pairwise(_bounds(nodes))]
    structures = [_structure(span) for span in spans]
    first_of_kind: dict[Hashable, list[Node]] = {}
    for span, structure in zip(spans, structures, strict=True):
        _equate_sizes(_inputs(span), first_of_kind.setdefault(structure, _inputs(span)))
    symbols = ir.symbol_inputs(graph)
    pieces = [_piece(span, structure, symbols) for span, structure in zip(spans, structures, strict=True)]
    complete = _with_common_outputs([piece for piece in pieces if piece is not None])
    return complete if len({piece.key for piece in complete}) < len(complete) == len(pieces) else []


def stitch(graph: Graph, pieces: Sequence[Piece]) -> Connect:
    """What computes `graph` from a function for each distinct piece, in the order that they first come."""
    whole = Graph()
    keys = dict.fromkeys(piece.key for piece in pieces)
    functions = {key: whole.placeholder(f"piece_{index}") for index, key in enumerate(keys)}
    values = {node: whole.placeholder(node.name) for node in graph.find_nodes(op="placeholder")}
    for piece in pieces:
        arguments = (functions[piece.key], *(values[node] for node in piece.inputs))
        results = whole.call_function(operator.call, arguments)
        for index, node in enumerate(piece.outputs):
            values[node] = whole.call_function(operator.getitem, (results, index))
    whole.output(map_arg(graph.output_node().args[0], values.__getitem__))
    forward = GraphModule({}, whole).forward
    return lambda compiled: partial(forward, *compiled)


def _can_be_cut(node: Node) -> bool:
    """Traced values show a tensor's last shape only, and data-dependent sizes belong to one graph."""
    plain = all(map(dynamo.is_plain_tensor, ir.tensors(node)))
    return plain and ir.op_name(node) not in _RESHAPES_IN_PLACE and not node.meta.get("unbacked_bindings")


def _bounds(nodes: list[Node]) -> list[int]:
    """Where the pieces start, and where the last one ends."""
    legal = legal_cuts(nodes)
    products = [i for i, node in enumerate(nodes) if "launch" in node.meta or ir.op_name(node) in PRODUCTS]
    starts = sorted({0, len(nodes), *(legal[bisect_right(legal, index) - 1] for index in products)})
    atoms = [nodes[start:end] for start, end in pairwise(starts)]
    kinds: dict[Hashable, int] = {}
    labels = [kinds.setdefault(_structure(atom), len(kinds)) for atom in atoms]
    repeats = _repeats(labels, [len(atom) for atom in atoms], 0, len(atoms))
    bounds = {0, len(nodes), *(starts[atom] for atom in repeats)}

    # The last layer of a stack runs on into what follows, such as a slice before the head.
    for start, end in pairwise(sorted(bounds)):
        further = 2 * end - start
        if (
            further not in bounds
            and further in legal
            and _structure(nodes[start:end]) == _structure(nodes[end:further])
        ):
            bounds.add(further)
    return sorted(bounds)


def legal_cuts(nodes: list[Node]) -> list[int]:
    """The places that only tensors and sizes cross."""
    order = {node: index for index, node in enumerate(nodes)}
    places, blocked_until = [], -1
    for index, node in enumerate(nodes):
        if index > blocked_until:
            places.append(index)
        # This keeps an autocast region whole too, as its exit reads its entry.
        if not isinstance(ir.value(node), Tensor | SymInt):
            blocked_until = max(blocked_until, *(order.get(user, len(nodes)) for user in node.users), -1)
        if dynamo.switches_mode_for_good(node):
            break
    return places


def _repeats(labels: list[int], sizes: list[int], low: int, high: int) -> list[int]:
    """The bounds of the periods of the longest repetition in `labels[low:high]`, and so on either side."""
    best = (_SMALLEST_SAVING - 1, 0, 0, 0)
    for period in range(1, (high - low) // 2 + 1):
        start = low
        for index in range(low, high - period + 1):
            if index == high - period or labels[index] != labels[index + period]:
                if index - start >= period:
                    size, more = sum(sizes[start : start + period]), (index - start) // period
                    if size >= _SMALLEST_PIECE and size * more > best[0]:
                        best = (size * more, start, period, more + 1)
                start = index + 1
    _, start, period, count = best
    if not count:
        return []
    end = start + period * count
    return [
        *_repeats(labels, sizes, low, start),
        *range(start, end + 1, period),
        *_repeats(labels, sizes, end, high),
    ]


def _with_common_outputs(pieces: list[Piece]) -> list[Piece]:
    """Nothing reads the last layer's residual, say. Returning it anyway lets that layer share the code."""
    needed: dict[Hashable, set[int]] = {}
    for piece in pieces:
        needed.setdefault(piece.key, set()).update(map(piece.nodes.index, piece.outputs))
    return [piece._replace(outputs=[piece.nodes[i] for i in sorted(needed[piece.key])]) for piece in pieces]


def _inputs(nodes: list[Node]) -> list[Node]:
    inside = set(nodes)
    return list(
        dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
    )


def _structure(nodes: list[Node]) -> Hashable:
    """The ops and their wiring, and the inputs' types and fixed sizes, with no names."""
    inputs = _inputs(nodes)
    slots = {node: _Slot(index) for index, node in enumerate([*inputs, *nodes])}
    ops = tuple((node.target, repr(map_arg((node.args, node.kwargs), slots.__getitem__))) for node in nodes)
    kinds = tuple(
        (tensor.dtype, tensor.device, tuple(size if isinstance(size, int) else None for size in tensor.shape))
        for node in inputs
        for tensor in ir.tensors(node)
    )
    return ops, kinds


class _Slot(int):
    def __repr__(self) -> str:
        return f"%{int(self)}"


def _sizes(node: Node) -> list[Any]:
    value = ir.value(node)
    return [*value.shape, *value.stride()] if isinstance(value, Tensor) else [value]


def _equate_sizes(inputs: list[Node], model: list[Node]) -> None:
    """Each layer's cache has a length symbol of its own. A guard that they agree lets layers share code."""
    for node, other in zip(inputs, model, strict=True):
        for size, other_size in zip(_sizes(node), _sizes(other), strict=False):
            dynamo.guard_equal_if_so(size, other_size)


def _piece(nodes: list[Node], structure: Hashable, symbols: dict[Any, Node]) -> Piece | None:
    inputs, inside = _inputs(nodes), set(nodes)
    if not all(isinstance(ir.value(node), Tensor | SymInt) for node in inputs):
        return None
    # Compiled apart from its caller, a piece could not see a write through one input in another.
    readers = Counter(storage for node in inputs for storage in ir.storages(node))
    if any(readers[storage] > 1 for storage in ir.written_storages(nodes)):
        return None

    sizes = [size.node.expr if isinstance(size, SymInt) else size for node in inputs for size in _sizes(node)]
    free = sorted({symbol for size in sizes for symbol in getattr(size, "free_symbols", ())}, key=str)
    if not symbols.keys() >= set(free):
        return None
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    key = structure, tuple(sizes)
    given = {ir.value(node).node.expr for node in inputs if isinstance(ir.value(node), SymInt)}
    # Inductor learns a symbol from an input that equals it, not from a size such as `s0 + 1`.
    return Piece(nodes, [*inputs, *(symbols[symbol] for symbol in free if symbol not in given)], outputs, key)
