"""The subgraphs that qcompile recognizes. Patterns read a graph and never change it."""

from qcompile.patterns.attention import Attention, match_attention
from qcompile.patterns.chain import Chain, Region, longest_chain
from qcompile.patterns.gated import gated_pair
from qcompile.patterns.linear import match_lookup, match_product
from qcompile.patterns.norm import Norm, norm_before

CHAINS = (gated_pair, longest_chain)
"""Ways to capture the work that follows a product, most specific first."""

__all__ = [
    "CHAINS",
    "Attention",
    "Chain",
    "Norm",
    "Region",
    "match_attention",
    "match_lookup",
    "match_product",
    "norm_before",
]
