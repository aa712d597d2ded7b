"""The frozen description of one fused attention, and its definition in plain torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

CODE_DTYPES = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}
"""Keys and values of these dtypes come with a scale for each token and head."""

DEEPEST_HEAD = 512
"""Kernels hold blocks of whole heads in registers or on the stack."""


@dataclass(frozen=True)
class AttentionSpec:
    """Queries [B, H, S, depth] attend to keys [B, H / group, T, depth]. B, H, S and T are left to run time.

    Scales are [B, H / group, T, 1], and a mask is [B or 1, H or 1, S or 1, T].
    """

    depth: int
    value_depth: int
    group: int
    scale: float
    is_causal: bool
    dtypes: tuple[tuple[str, torch.dtype], ...]
    """The tensors in order: queries, keys, values, then any of key_scales, value_scales and mask.

    fp8 codes may come as bytes.
    """
    result_dtype: torch.dtype
    heads_first: bool
    """Whether the result is a contiguous [B, H, S, value_depth], or else [B, S, H, value_depth]."""

    @cached_property
    def key(self) -> str:
        """Tells all specs apart. Graph nodes carry it, and `attention_for` reverses it."""
        key = repr(self).removeprefix(type(self).__name__).replace("torch.", "").replace("'", "")
        _SPECS.setdefault(key, self)
        return key

    @property
    def is_quantized(self) -> bool:
        return "key_scales" in dict(self.dtypes)

    def named(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(dict(self.dtypes), tensors, strict=True))

    def result_shape(self, queries: Sequence[int]) -> tuple[int, ...]:
        batch, heads, tokens, _ = queries
        return (batch, *((heads, tokens) if self.heads_first else (tokens, heads)), self.value_depth)

    def empty_results(self, queries: Tensor) -> list[Tensor]:
        return [queries.new_empty(self.result_shape(queries.shape), dtype=self.result_dtype)]

    def __str__(self) -> str:
        keys = dict(self.dtypes)["keys"]
        stored = CODE_DTYPES.get(keys, str(keys).removeprefix("torch."))
        return f"{stored} keys and values, {self.depth} deep" + f", in groups of {self.group}" * (
            self.group > 1
        )


_SPECS: dict[str, AttentionSpec] = {}


def attention_for(key: str) -> AttentionSpec:
    return _SPECS[key]


def attend(tensors: Sequence[Tensor], key: str) -> list[Tensor]:
    """What a kernel for the spec must compute. A query that may see no key gives zeros."""
    spec = attention_for(key)
    given = spec.named(tensors)
    queries, keys, values = (given[name].view(dtype).float() for name, dtype in spec.dtypes[:3])
    if spec.is_quantized:
        keys, values = keys * given["key_scales"], values * given["value_scales"]
    mask = given.get("mask")
    with torch.autocast(queries.device.type, enabled=False):
        result = torch.nn.functional.scaled_dot_product_attention(
            queries,
            keys,
            values,
            mask if mask is None or mask.dtype == torch.bool else mask.float(),
            is_causal=spec.is_causal,
            scale=spec.scale,
            enable_gqa=True,
        )
    return [(result if spec.heads_first else result.transpose(1, 2)).to(spec.result_dtype).contiguous()]
