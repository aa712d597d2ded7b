"""Ops that hide products against a weight, each written out in torch with those products in the open.

A row has the op's signature, and raises `Declined` for arguments that it cannot write out. An argument that
is a weight comes as a `Weight`, and `stack[ids]` as a `Chosen`.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from torch import Tensor
from torch.nn import functional

from qcompile.patterns.contraction import Declined, Weight, einsum, matmul
from qcompile.patterns.weights import Chosen


def _plain(value: Any) -> Any:
    if isinstance(value, Chosen):
        raise Declined
    return value.tensor if isinstance(value, Weight) else value


def _on_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a row that knows which of its arguments are weights."""

    @wraps(function)
    def row(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_plain, args), **{name: _plain(value) for name, value in kwargs.items()})

    return row


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    product = einsum("...k,nk->...n", input, weight)
    return product if bias is None else product + _plain(bias).to(product.dtype)


def _baddbmm(input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if (beta, alpha) != (1, 1):
        raise Declined
    product = matmul(batch1, batch2)
    return product + _plain(input).to(product.dtype)


def _grouped_mm(x: Any, stack: Any, /, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    if offs is not None or bias is not None:
        raise Declined
    return matmul(x, stack)


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """If its patches do not overlap, as with a 1x1 kernel or in a patch embedding."""
    kernel = weight.shape[2:]
    rank = len(kernel)
    padding = 0 if isinstance(padding, str) else padding  # "same" needs a stride of 1, and so a kernel of 1
    strides, paddings, dilations = (_each(numbers, rank) for numbers in (stride, padding, dilation))
    is_dense = all(size == 1 or gap == 1 for size, gap in zip(kernel, dilations, strict=True))
    if groups != 1 or not is_dense or any(size > step for size, step in zip(kernel, strides, strict=True)):
        raise Declined
    if any(paddings):
        input = functional.pad(input, [width for width in reversed(paddings) for _ in range(2)])
    channels = input.dim() - rank - 1
    for axis, (size, step) in enumerate(zip(kernel, strides, strict=True), channels + 1):
        input = input.unfold(axis, size, step)
    patches = input.movedim(channels, channels + rank).flatten(channels + rank)
    return functional.linear(patches, weight.flatten(1), bias).movedim(-1, channels)


def _each(numbers: int | Sequence[int], rank: int) -> Sequence[int]:
    numbers = numbers if isinstance(numbers, Sequence) else [numbers]
    return [*numbers] * (rank // len(numbers))


def _encoder_layer(x: Tensor, width: int, heads: int, *weights_and_settings: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`. Like that op, it hides where the mask is not zero."""
    qkv, qkv_bias, out, out_bias, is_gelu, is_norm_first, eps, *pairs, mask, mask_type = weights_and_settings
    first_norm, second_norm, up, down = (pairs[start : start + 2] for start in range(0, 8, 2))
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == 1 else mask) == 0

    def attend(x: Tensor) -> Tensor:
        parts = functional.linear(x, qkv, qkv_bias).unflatten(-1, (3, heads, width // heads))
        queries, keys, values = parts.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, mask)
        return functional.linear(mixed.transpose(1, 2).flatten(2), out, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        activation: Any = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *up)), *down)

    for block, (scale, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        if is_norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, eps)
    return x


INDIRECT: dict[str, Callable[..., Any]] = {
    "einsum": einsum,
    "matmul": lambda input, other: matmul(input, other),
    "bmm": lambda input, mat2: matmul(input, mat2),
    "mm": lambda input, mat2: matmul(input, mat2),
    **dict.fromkeys(("grouped_mm", "_grouped_mm"), _grouped_mm),
    "baddbmm": _baddbmm,
    "linear": _linear,
    **{f"conv{rank}d": _on_tensors(_convolution) for rank in (1, 2, 3)},
    "multi_head_attention_forward": _on_tensors(functional.multi_head_attention_forward),
    "_transformer_encoder_layer_fwd": _on_tensors(_encoder_layer),
}
