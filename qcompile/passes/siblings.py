"""Finds the products that read one input, and so can share its scales, its codes and a launch."""

from collections.abc import Hashable, Mapping
from typing import Any

from torch.fx import Graph, Node

from qcompile import ir
from qcompile.patterns import match_product

_MOST_SIBLINGS = 8
"""A kernel has code for each of its outputs, so one per expert of a dense mixture would build slowly."""


def sibling_groups(graph: Graph, kinds: Mapping[Node, Hashable]) -> list[dict[Node, ir.Product]]:
    """Groups the matched nodes in `kinds`, in graph order. Siblings are of one kind."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    epochs = ir.epochs(graph)
    groups: list[dict[Node, ir.Product]] = []
    open_groups: dict[Hashable, dict[Node, ir.Product]] = {}
    for node, kind in kinds.items():
        found = match_product(node)
        assert found is not None
        product = found[0]
        rows: Any = product.x
        while ir.keeps_rows(rows) and epochs[rows] == epochs[node]:
            rows = rows.args[0]
        key = rows, product.ends, kind, epochs[node]
        group = open_groups.get(key)
        if (
            group is None
            or len(group) == _MOST_SIBLINGS
            or (product.bias is not None and order[product.bias] >= order[next(iter(group))])
        ):
            group = open_groups[key] = {}
            groups.append(group)
        group[node] = product
    return groups
