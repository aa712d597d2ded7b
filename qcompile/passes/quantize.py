"""Inserts quantize and dequantize nodes. The graph that results is the specification of all later ones."""

from collections.abc import Mapping

from torch.fx import Graph, Node

from qcompile import ir, numerics
from qcompile.patterns import match_product
from qcompile.schemes import Scheme


def insert_quantize_dequantize(graph: Graph, schemes: Mapping[Node, Scheme]) -> None:
    replaced = []
    for node, scheme in schemes.items():
        found = match_product(node)
        assert found is not None
        (x, weight, transposed, bias), views = found
        with graph.inserting_before(node):
            if scheme.inputs:
                x = ir.call(graph, numerics.quantize_input, x, scheme.inputs)
                x = ir.call(graph, numerics.dequantize_input, x)
            if transposed:
                weight = ir.call(graph, "t", weight)
            weight = ir.call(graph, numerics.quantize_weight, weight, scheme.weights)
            weight.meta["stack_trace"] = node.meta.get("stack_trace")
            weight = ir.call(graph, numerics.dequantize_weight, weight)
            linear = ir.call(graph, numerics.linear, x, weight, bias, ir.value(node).dtype)
        node.replace_all_uses_with(ir.take_over(linear, node))
        replaced += [node, *views]
    ir.erase_unused(graph, replaced)
