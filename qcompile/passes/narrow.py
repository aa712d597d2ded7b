"""Leaves out the rows that nothing reads.

A language model takes a prompt's last token, and a classifier its first. After the last attention, tokens no
longer meet, so the projection and the MLP that follow need to run on that one alone.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qcompile import ir
from qcompile._torch import dynamo
from qcompile.patterns.activations import POINTWISE

_ALL = slice(None)
_ELEMENTWISE = (*POINTWISE, "sqrt", "rsqrt")


def _linear(input: Node, weight: Node, bias: Node | None = None) -> bool:
    return bool(ir.value(weight).dim() == 2 and (bias is None or ir.value(bias).dim() == 1))


def _norm(input: Node, normalized_shape: Any, *_: Any, **__: Any) -> bool:
    return len(normalized_shape) == 1


# Whether the op keeps its first argument's rows apart. A mean does, along an axis that has kept its length.
_BY_ROW: dict[str, Callable[..., bool]] = {
    "linear": _linear,
    "layer_norm": _norm,
    "rms_norm": _norm,
    "mean": lambda *_, **__: True,
}


class _Pick(NamedTuple):
    """Indexing that takes `kept` of the `length` places along one axis, and all of the others."""

    axis: int
    """Counted from the end, as broadcasting does."""
    place: int | slice
    kept: int
    length: Any

    def taking(self, place: int | slice) -> tuple[Any, ...]:
        return ..., place, *[_ALL] * (-1 - self.axis)

    @property
    def span(self) -> slice:
        return self.place if isinstance(self.place, slice) else slice(self.place, self.place + 1 or None)

    def cuts(self, tensor: Any) -> bool:
        if not dynamo.is_plain_tensor(tensor) or dynamo.is_transformed(tensor) or self.broadcasts(tensor):
            return False
        return statically_known_true(tensor.shape[self.axis] == self.length)

    def broadcasts(self, tensor: Tensor) -> bool:
        return tensor.dim() < -self.axis or statically_known_true(tensor.shape[self.axis] == 1)


def narrow(graph: Graph) -> None:
    written = ir.written_storages(graph.nodes)
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        if (pick := _pick(node)) and _is_worthwhile(region := _region(node, pick, written)):
            _move(node, pick, region)


def _pick(node: Node) -> _Pick | None:
    source, index = ir.value(node.args[0]), node.args[1]
    if not dynamo.is_plain_tensor(source):
        return None
    places: list[Any] = list(index) if isinstance(index, tuple) else [index]
    first_axis = -len(places) if places[:1] == [...] else -source.dim()
    taken = [(axis, place) for axis, place in enumerate(places, first_axis) if place != _ALL]
    taken = taken[places[:1] == [...] :]
    if len(taken) != 1 or taken[0][0] == -1:
        return None
    axis, place = taken[0]
    if type(place) is int:
        count = 1
    elif isinstance(place, slice) and not node.all_input_nodes[1:]:
        count = ir.value(node).shape[axis]
    else:
        return None
    # The result gets other strides, which the traced values of its views would not show.
    has_views = any(ir.storages(user) & ir.storages(node) for user in node.users)
    is_fewer = isinstance(count, int) and count > 0 and statically_known_true(count < source.shape[axis])
    return _Pick(axis, place, count, source.shape[axis]) if is_fewer and not has_views else None


def _region(last: Node, pick: _Pick, written: set[int]) -> dict[Node, list[Node]]:
    """The row-wise nodes that serve only `last`, latest first, each with the inputs that bring its rows."""
    region = {last: last.all_input_nodes}
    pending = set(last.all_input_nodes)
    while pending:
        pending.remove(node := max(pending))  # Nodes compare by their place in the graph.
        is_private = all(node in region.get(user, ()) for user in node.users)
        if is_private and (sources := _rows_of(node, pick, written)):
            region[node] = sources
            pending.update(sources)
    return region


def _rows_of(node: Node, pick: _Pick, written: set[int]) -> list[Node]:
    """Empty unless each row of the result comes from the same row of those inputs."""
    result, name = ir.value(node), ir.op_name(node)
    if not pick.cuts(result) or ir.is_barrier(node) or not ir.is_contiguous(result):
        return []
    tensors = [source for source in node.all_input_nodes if isinstance(ir.value(source), Tensor)]
    is_by_row: bool | None = ir.apply(_BY_ROW, node, *node.args)
    if name in _ELEMENTWISE:
        sources = [source for source in tensors if not pick.broadcasts(ir.value(source))]
    elif is_by_row and node.args and node.args[0] not in node.args[1:]:
        sources = tensors[:1] if ir.value(tensors[0]).dim() == result.dim() else []
    else:
        return []
    are_settled = all(pick.cuts(ir.value(each)) and not ir.storages(each) & written for each in sources)
    return sources if are_settled else []


def _is_worthwhile(region: dict[Node, list[Node]]) -> bool:
    """It has a product, and parts none from siblings with which it may have been calibrated or packed."""
    inputs = [sources[0] for node, sources in region.items() if ir.op_name(node) == "linear"]
    return bool(inputs) and all(user in region for source in inputs for user in source.users)


def _move(last: Node, pick: _Pick, region: dict[Node, list[Node]]) -> None:
    index, narrowed = pick.taking(pick.span), {}
    for node, sources in reversed(region.items()):
        for source in (source for source in sources if source not in region):
            if source not in narrowed:
                with node.graph.inserting_before(node):
                    narrowed[source] = ir.call(node.graph, operator.getitem, source, index)
                narrowed[source].meta["example_value"] = ir.value(source)[index]
            node.replace_input_with(source, narrowed[source])
        if node is not last:
            shape = list(ir.value(node).shape)
            shape[pick.axis] = pick.kept
            node.meta["example_value"] = ir.value(node).new_empty(shape)
    (source,) = last.all_input_nodes
    if isinstance(pick.place, slice):
        last.replace_all_uses_with(source)
        last.graph.erase_node(last)
    else:
        last.args = source, pick.taking(0)
        last.meta["example_value"] = ir.value(source)[pick.taking(0)]
