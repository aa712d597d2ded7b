"""Inserts quantize and dequantize nodes. The graph that results is the specification of all later ones."""

import operator
from collections.abc import Mapping

from torch.fx import Graph, Node

from qcompile import ir, numerics
from qcompile._torch import dynamo
from qcompile.passes.siblings import sibling_groups
from qcompile.patterns import match_lookup, match_product
from qcompile.reading import Reading, as_argument
from qcompile.schemes import InputFormat, Recipe
from qcompile.weights.logical import quantize_weights


def families(graph: Graph, recipes: Mapping[Node, Recipe]) -> list[dict[Node, ir.Product]]:
    """The products whose weights are quantized and packed together."""
    # A centred weight has column scales of its own, which go into the input.
    kinds = {node: node if recipe.scheme.weights.centred else recipe for node, recipe in recipes.items()}
    return sibling_groups(graph, {node: kind for node, kind in kinds.items() if not match_lookup(node)})


def insert_quantize_dequantize(graph: Graph, recipes: Mapping[Node, Recipe]) -> None:
    replaced = []
    for siblings in families(graph, recipes):
        recipe, products = recipes[next(iter(siblings))], siblings.values()
        weights = _weights(
            list(siblings), [p.weight for p in products], [p.reading for p in products], recipe
        )
        for index, node in enumerate(siblings):
            replaced += _replace(node, weights, index, recipe.scheme.inputs)
    for node, recipe in recipes.items():
        if lookup := match_lookup(node):
            weights = _weights([node], [lookup.table], [False], recipe)
            with graph.inserting_before(node):
                table = ir.call(graph, operator.getitem, weights, 0)
                rows = ir.call(graph, numerics.look_up, table, lookup.ids, ir.value(node).dtype)
            node.replace_all_uses_with(ir.take_over(rows, node))
            replaced.append(node)
    ir.erase_unused(graph, replaced)


def _weights(readers: list[Node], matrices: list[Node], readings: list[Reading], recipe: Recipe) -> Node:
    graph = readers[0].graph
    with graph.inserting_before(readers[0]):
        ways = list(map(as_argument, readings))
        weights = ir.call(graph, quantize_weights, matrices, ways, *recipe.scheme, recipe.algorithm)
    weights.meta.update(recipe=recipe, source_lines=tuple(map(dynamo.source_line, readers)))
    return weights


def _replace(node: Node, weights: Node, index: int, inputs: InputFormat | None) -> list[Node]:
    """Returns the nodes that may now be unused."""
    graph, found = node.graph, match_product(node)  # again, as its input may have been replaced
    assert found is not None
    (x, _, _, bias, ends), views = found
    result = ir.value(node)
    with graph.inserting_before(node):
        if inputs:
            x = ir.call(graph, numerics.quantize_input_for, x, inputs, weights)
            x = ir.call(graph, numerics.dequantize_input, x)
        weight = ir.call(graph, numerics.dequantize_weight, ir.call(graph, operator.getitem, weights, index))
        if ends is None:
            linear = ir.call(graph, numerics.linear, x, weight, bias, result.dtype)
        else:
            linear = ir.call(
                graph, numerics.linear_by_expert, x, weight, ends, int(result.shape[-1]), result.dtype
            )
    node.replace_all_uses_with(ir.take_over(linear, node))
    return [node, *views]
