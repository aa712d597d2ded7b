"""Finds the products against a weight and the lookups in a released one, and what the graph says of each."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, Node

from qcompile import ir, reading
from qcompile._torch import dynamo, subclasses
from qcompile.gemm import FLOAT_DTYPES
from qcompile.passes.decompose import Decomposition, decompose
from qcompile.patterns import match_lookup, match_product
from qcompile.patterns.chain import operand_kind
from qcompile.weights.released import Released


def match(graph: Graph, inputs: Sequence[Any]) -> tuple[dict[Node, ir.Site], list[Decomposition]]:
    """The only change to the graph is the decompositions, which are for the caller to `settle`."""
    weights = _weights_among(graph, inputs)
    decompositions = decompose(graph, weights)
    return _sites(graph, weights), decompositions


def _weights_among(graph: Graph, inputs: Sequence[Any]) -> dict[Node, Tensor]:
    """Parameters, and the matrices that a compiled function closes over."""
    enclosed = {id(value) for value in dynamo.closed_over() if type(value) is Tensor and value.dim() == 2}
    return {
        node: value
        for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
        if isinstance(value, nn.Parameter) or id(value) in enclosed
    }


def _sites(graph: Graph, weights: Mapping[Node, Tensor]) -> dict[Node, ir.Site]:
    positions = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    written = ir.written_storages(graph.nodes)
    sites = {}
    feeds_a_product: set[Node] = set()
    for node in reversed(graph.nodes):
        found = match_product(node)
        if found and (weight := weights.get(found[0].weight)) is not None:
            product = found[0]
            n, k = reading.sizes(weight.shape, product.reading)
            sites[node] = ir.Site(
                position=positions[product.weight],
                source=dynamo.source_path(product.weight),
                n=n,
                k=k,
                reading=product.reading,
                is_last=node not in feeds_a_product,
                is_embedded=any(ir.op_name(user) == "embedding" for user in product.weight.users),
                obstacle=_obstacle(node, product, weight, written),
            )
        elif (lookup := match_lookup(node)) and isinstance(weight := weights.get(lookup.table), Released):
            n, k = weight.shape
            sites[node] = ir.Site(
                positions[lookup.table], dynamo.source_path(lookup.table), n, k, False, False, True, None
            )
        if node in sites or node in feeds_a_product:
            feeds_a_product.update(node.all_input_nodes)
    return dict(reversed(sites.items()))


def _obstacle(node: Node, product: ir.Product, weight: Tensor, written: set[int]) -> str | None:
    x, result = ir.value(product.x), ir.value(node)
    if dynamo.is_transformed(result):
        return "it runs within torch.vmap or another of torch.func's transforms"
    if not dynamo.is_plain_tensor(x):
        return "its input is a sparse, nested or subclassed tensor"
    if weight.device.type not in ("cpu", "cuda"):
        return f"there are no kernels for {weight.device.type} tensors"
    if unsupported := {weight.dtype, x.dtype, result.dtype} - FLOAT_DTYPES.keys():
        return f"there are no kernels for {unsupported.pop()}"
    if subclasses.local(weight).numel() == 0 or 0 in reading.sizes(weight.shape, product.reading):
        return "the weight is empty"
    if not all(isinstance(size, int) for size in ir.value(product.weight).shape):
        return "the weight's shape is dynamic"
    if ir.storages(product.weight) & written:
        return "the model writes to the weight as it runs"
    if product.bias is not None and not operand_kind(ir.value(product.bias), result):
        return "its bias is neither one row nor a whole matrix"
    return None
