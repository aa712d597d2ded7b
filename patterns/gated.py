"""Two projections of one input that meet in a pointwise op: SwiGLU, GeGLU, ReGLU and the like."""

from collections.abc import Sequence

from torch.fx import Node

from qcompile import ir
from qcompile.patterns.chain import Chain, Region, chain_from


def gated_pair(product: Node, siblings: Sequence[Node], region: Region) -> Chain | None:
    """`siblings` are the later products of the same input that no chain has taken yet."""
    for other in siblings:
        if ir.same_shape(ir.value(product), ir.value(other)) and (
            chain := chain_from((product, other), region)
        ):
            return chain
    return None
