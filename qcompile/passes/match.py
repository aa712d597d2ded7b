"""Finds the products against a weight and the lookups in a released one, and what the graph says of each."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, Node

from qcompile import ir
from qcompile._torch import dynamo, subclasses
from qcompile.gemm import FLOAT_DTYPES
from qcompile.patterns import match_lookup, match_product
from qcompile.patterns.chain import operand_kind
from qcompile.weights.released import Released


def match(graph: Graph, inputs: Sequence[Any]) -> dict[Node, ir.Site]:
    """Changes no node."""
    positions = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    written = ir.written_storages(graph.nodes)
    sites = {}
    feeds_a_product: set[Node] = set()
    for node in reversed(graph.nodes):
        found = match_product(node)
        if found and isinstance(weight := inputs[positions[found[0].weight]], nn.Parameter):
            product = found[0]
            n, k = reversed(weight.shape) if product.transposed else weight.shape
            sites[node] = ir.Site(
                position=positions[product.weight],
                source=dynamo.source_path(product.weight),
                n=n,
                k=k,
                transposed=product.transposed,
                is_last=node not in feeds_a_product,
                is_embedded=any(ir.op_name(user) == "embedding" for user in product.weight.users),
                obstacle=_obstacle(node, product, weight, written),
            )
        elif (lookup := match_lookup(node)) and isinstance(
            weight := inputs[positions[lookup.table]], Released
        ):
            n, k = weight.shape
            sites[node] = ir.Site(
                positions[lookup.table], dynamo.source_path(lookup.table), n, k, False, False, True, None
            )
        if node in sites or node in feeds_a_product:
            feeds_a_product.update(node.all_input_nodes)
    return dict(reversed(sites.items()))


def _obstacle(node: Node, product: ir.Product, weight: Tensor, written: set[int]) -> str | None:
    x, result = ir.value(product.x), ir.value(node)
    if not dynamo.is_plain_tensor(x):
        return "its input is a sparse, nested or subclassed tensor"
    if weight.device.type not in ("cpu", "cuda"):
        return f"there are no kernels for {weight.device.type} tensors"
    if unsupported := {weight.dtype, x.dtype, result.dtype} - FLOAT_DTYPES.keys():
        return f"there are no kernels for {unsupported.pop()}"
    if subclasses.local(weight).numel() == 0:
        return "the weight is empty"
    if not all(isinstance(size, int) for size in ir.value(product.weight).shape):
        return "the weight's shape is dynamic"
    if ir.storages(product.weight) & written:
        return "the model writes to the weight as it runs"
    if product.bias is not None and not operand_kind(ir.value(product.bias), result):
        return "its bias is neither one row nor a whole matrix"
    return None
