"""Scaled dot-product attention, and how its keys and values come out of a cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from qcompile import ir
from qcompile._torch import dynamo
from qcompile.attention import CODE_DTYPES, DEEPEST_HEAD, AttentionSpec
from qcompile.gemm import FLOAT_DTYPES

_ALL = slice(None)


class Attention(NamedTuple):
    spec: AttentionSpec
    tensors: list[Node]
    tokens: slice | None
    """Of the keys, the values and their scales, if not all are read."""
    reads: list[Node]
    """The ops between those tensors and the attention, which the kernel stands for."""


class _Stored(NamedTuple):
    """Keys or values, as far back as they have been followed."""

    data: Node
    dtype: torch.dtype
    scales: Node | None = None
    tokens: slice | None = None
    reads: tuple[Node, ...] = ()

    def behind(self, data: Any, *reads: Any, **found: Any) -> "_Stored":
        changes = {"data": data, "dtype": ir.value(data).dtype, "reads": (*self.reads, self.data, *reads)}
        return self._replace(**changes | found)


def _arguments(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> tuple[Any, ...] | None:
    is_constant = isinstance(is_causal, bool) and isinstance(scale, float | int | None)
    return (query, key, value, attn_mask, is_causal, scale) if is_constant and dropout_p == 0 else None


def match_attention(node: Node, may_skip: Callable[[Node], bool]) -> Attention | None:
    """`may_skip(op)` tells whether the op's input is unchanged by the time that `node` runs."""
    found = ir.apply({"scaled_dot_product_attention": _arguments}, node, *node.args)
    if found is None:
        return None
    query, key, value, mask, is_causal, scale = found
    q, k, v, result = map(ir.value, (query, key, value, node))
    if not all(
        dynamo.is_plain_tensor(t) and t.dim() == 4 and t.dtype in FLOAT_DTYPES for t in (q, k, v, result)
    ):
        return None
    if not (_is_fixed(q.shape[1], k.shape[1]) and _is_fixed(q.shape[3], v.shape[3], most=DEEPEST_HEAD)):
        return None
    is_broadcast = not (ir.same_sizes(q.shape[:1], k.shape[:1]) and ir.same_sizes(k.shape[:2], v.shape[:2]))
    if is_broadcast or q.shape[1] % k.shape[1] or not _is_mask(mask, is_causal, k):
        return None
    # Later views may rely on the strides that eager mode gave.
    heads_first = not ir.is_contiguous(result.transpose(1, 2))
    if heads_first and not ir.is_contiguous(result):
        return None

    keys, values = _Stored(key, k.dtype), _Stored(value, v.dtype)
    for step in _READS:
        further = [may_skip(stored.data) and step(stored) for stored in (keys, values)]
        if further[0] and further[1] and _are_alike(further[0], further[1], may_skip):
            keys, values = further[0], further[1]
    tensors = {"queries": query, "keys": keys.data, "values": values.data}
    tensors |= {"key_scales": keys.scales, "value_scales": values.scales, "mask": mask}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    dtypes = {name: ir.value(tensor).dtype for name, tensor in tensors.items()}
    spec = AttentionSpec(
        depth=q.shape[3],
        value_depth=v.shape[3],
        group=q.shape[1] // ir.value(keys.data).shape[1],
        scale=q.shape[3] ** -0.5 if scale is None else float(scale),
        is_causal=is_causal,
        dtypes=tuple((dtypes | {"keys": keys.dtype, "values": values.dtype}).items()),
        result_dtype=result.dtype,
        heads_first=heads_first,
    )
    return Attention(spec, list(tensors.values()), keys.tokens, [*keys.reads, *values.reads])


def _is_fixed(*sizes: Any, most: float = float("inf")) -> bool:
    """Under `dynamic=True` a weight pins a head's sizes, but they may still be written as symbols."""
    return all(isinstance(size, int) and 0 < size <= most for size in sizes)


def _is_mask(mask: Node | None, is_causal: bool, keys: Tensor) -> bool:
    if mask is None:
        return True
    value = ir.value(mask)
    is_plain = dynamo.is_plain_tensor(value) and value.dtype in (torch.bool, *FLOAT_DTYPES)
    return is_plain and not is_causal and ir.same_sizes(value.shape[-1:], keys.shape[2:3])


def _are_alike(keys: _Stored, values: _Stored, may_skip: Callable[[Node], bool]) -> bool:
    heads = [ir.value(stored.data).shape[1] for stored in (keys, values)]
    is_current = all(map(may_skip, keys.reads + values.reads))
    return is_current and _is_fixed(*heads) and heads[0] == heads[1] and keys.tokens == values.tokens


def _source(node: Any, *names: str) -> Any:
    """The tensor that the node reads, if it is one of these ops."""
    is_one = isinstance(node, Node) and ir.op_name(node) in names and node.args
    return node.args[0] if is_one and dynamo.is_plain_tensor(ir.value(node.args[0])) else None


def _some_tokens(stored: _Stored) -> _Stored | None:
    """`cache[:, :, start:end]`."""
    whole = _source(stored.data, "getitem")
    index: Any = whole and stored.data.args[1]
    if not isinstance(index, tuple) or ir.value(whole).dim() != 4 or stored.tokens:
        return None
    index = (_ALL, _ALL, *index[1:]) if index[:1] == (...,) and len(index) == 3 else index
    is_tokens = index[:2] == (_ALL, _ALL) and index[3:] in ((), (_ALL,))
    return (
        stored.behind(whole, tokens=index[2])
        if is_tokens and isinstance(index[2:3] and index[2], slice)
        else None
    )


def _repeated_heads(stored: _Stored) -> _Stored | None:
    """`repeat_interleave` over heads, or the same by a new axis that is expanded and merged."""
    between: list[Any] = []
    if heads := _source(stored.data, "repeat_interleave"):
        repeats = (*stored.data.args[1:2], stored.data.kwargs.get("repeats"))[0]
        is_repeat = isinstance(repeats, int)
    else:
        between = [
            expanded := _source(stored.data, "reshape", "flatten"),
            spread := _source(expanded, "expand"),
        ]
        heads = _source(spread, "getitem", "unsqueeze")
        is_repeat = bool(heads) and _adds_third_axis(spread) and ir.value(expanded).dim() == 5
        is_repeat = is_repeat and ir.same_sizes(ir.value(expanded).shape[:2], ir.value(heads).shape[:2])
    if not is_repeat or ir.value(heads).dim() != 4:
        return None
    before, after = ir.value(heads).shape, ir.value(stored.data).shape
    keeps_the_rest = ir.same_sizes((before[0], *before[2:]), (after[0], *after[2:]))
    return stored.behind(heads, *between) if keeps_the_rest else None


def _adds_third_axis(node: Node) -> bool:
    where = (*node.args[1:], *node.kwargs.values())[0]
    return where in (2, -3) if ir.op_name(node) == "unsqueeze" else where in _NEW_THIRD_AXIS


_NEW_THIRD_AXIS = [(_ALL, _ALL, None, *[_ALL] * rest) for rest in range(3)]


def _cast(stored: _Stored) -> _Stored | None:
    """The kernel works in fp32, so it has no use for a rounding on the way."""
    before = _source(stored.data, "to")
    is_cast = before and len(stored.data.args) == 2 and isinstance(stored.data.args[1], torch.dtype)
    return stored.behind(before) if is_cast and ir.value(before).dtype in FLOAT_DTYPES else None


def _dequantized(stored: _Stored) -> _Stored | None:
    """Codes, cast to float, times a scale for each token and head."""
    if ir.op_name(stored.data) != "mul" or len(stored.data.args) != 2:
        return None
    for floats, scales in (stored.data.args, reversed(stored.data.args)):
        codes, scale = _source(floats, "to"), ir.value(scales)
        if not (codes and ir.value(codes).dtype in CODE_DTYPES and dynamo.is_plain_tensor(scale)):
            continue
        is_per_token = ir.same_sizes(scale.shape, (*ir.value(codes).shape[:3], 1))
        if is_per_token and ir.value(codes).dim() == 4 and scale.dtype in FLOAT_DTYPES:
            reads, dtype = [floats], ir.value(codes).dtype
            if (raw := _source(codes, "view")) and ir.value(raw).dtype == torch.uint8:
                reads, codes = [floats, codes], raw
            return stored.behind(codes, *reads, dtype=dtype, scales=scales)
    return None


_READS = (_some_tokens, _repeated_heads, _some_tokens, _cast, _dequantized)
"""What may lie between a cache and its attention, from the attention backwards."""
