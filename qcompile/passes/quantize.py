"""Inserts quantize and dequantize nodes. The graph that results is the specification of all later ones."""

import operator
from collections.abc import Mapping

from torch.fx import Graph, Node

from qcompile import ir, numerics
from qcompile._torch import dynamo
from qcompile.passes.siblings import sibling_groups
from qcompile.patterns import match_product
from qcompile.schemes import InputFormat, Recipe
from qcompile.weights.logical import quantize_weights


def insert_quantize_dequantize(graph: Graph, recipes: Mapping[Node, Recipe]) -> None:
    # A centred weight has column scales of its own, which go into the input.
    kinds = {node: node if recipe.scheme.weights.centred else recipe for node, recipe in recipes.items()}
    replaced = []
    for siblings in sibling_groups(graph, kinds):
        first, products = next(iter(siblings)), siblings.values()
        matrices, transposed = [p.weight for p in products], [p.transposed for p in products]
        recipe = recipes[first]
        with graph.inserting_before(first):
            weights = ir.call(graph, quantize_weights, matrices, transposed, *recipe.scheme, recipe.algorithm)
        weights.meta.update(recipe=recipe, source_lines=tuple(map(dynamo.source_line, siblings)))
        for index, node in enumerate(siblings):
            replaced += _replace(node, weights, index, recipe.scheme.inputs)
    ir.erase_unused(graph, replaced)


def _replace(node: Node, weights: Node, index: int, inputs: InputFormat | None) -> list[Node]:
    """Returns the nodes that may now be unused."""
    graph, found = node.graph, match_product(node)  # again, as its input may have been replaced
    assert found is not None
    (x, _, _, bias), views = found
    with graph.inserting_before(node):
        if inputs:
            x = ir.call(graph, numerics.quantize_input_for, x, inputs, weights)
            x = ir.call(graph, numerics.dequantize_input, x)
        weight = ir.call(graph, numerics.dequantize_weight, ir.call(graph, operator.getitem, weights, index))
        linear = ir.call(graph, numerics.linear, x, weight, bias, ir.value(node).dtype)
    node.replace_all_uses_with(ir.take_over(linear, node))
    return [node, *views]
