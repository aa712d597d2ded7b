"""`einsum` and `matmul` against a weight, written as one `linear`, or as one `grouped_mm` for experts."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qcompile import ir, numerics
from qcompile.patterns.weights import Chosen

Labels = list[Hashable]
"""One for each axis."""


class Declined(Exception):
    """These arguments cannot be written as a product against a weight."""


class Weight(NamedTuple):
    tensor: Tensor


def einsum(equation: Any, *operands: Any) -> Tensor:
    operands = tuple(operands[0]) if len(operands) == 1 and not _is_weight(operands[0]) else operands
    if not isinstance(equation, str) or len(operands) != 2:
        raise Declined
    terms, arrow, result = equation.replace(" ", "").partition("->")
    labels = [_labels(term, len(_shape(x))) for term, x in zip(terms.split(","), operands, strict=True)]
    hidden = max(sum(isinstance(label, int) for label in own) for own in labels)
    if not arrow:
        result = "..." + "".join(
            sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1)
        )
    return _contract(operands, labels, _labels(result, hidden + len(result.replace("...", ""))))


def matmul(left: Any, right: Any) -> Tensor:
    m, n = "m" * (len(_shape(left)) > 1), "n" * (len(_shape(right)) > 1)
    return einsum(f"...{m}k,...k{n}->...{m}{n}", left, right)


def _labels(term: str, rank: int) -> Labels:
    """The axes that an ellipsis stands for are numbered from its end, as broadcasting aligns them."""
    before, ellipsis, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank if ellipsis else 0, 0), *after]


def _is_weight(operand: Any) -> bool:
    return isinstance(operand, Weight | Chosen)


def _shape(operand: Any) -> Sequence[Any]:
    if isinstance(operand, Chosen):
        return [*getattr(operand.ids, "shape", ()), *_stack(operand).shape[1:]]
    return (operand.tensor if isinstance(operand, Weight) else operand).shape


def _stack(chosen: Chosen) -> Tensor:
    return chosen.stack.mT if chosen.is_transposed else chosen.stack  # type: ignore[no-any-return]


def _contract(operands: Sequence[Any], labels: list[Labels], result: Labels) -> Tensor:
    side = int(_is_weight(operands[1]))
    weight, x = operands[side], operands[1 - side]
    if not _is_weight(weight) or _is_weight(x) or any(len(set(own)) < len(own) for own in labels):
        raise Declined
    if [len(own) for own in labels] != [len(_shape(operand)) for operand in operands]:
        raise Declined
    # An axis of one element is no axis at all, which also settles broadcasting.
    x_sizes, weight_sizes = (
        {
            label: size
            for label, size in zip(labels[at], _shape(operands[at]), strict=True)
            if not _is_one(size)
        }
        for at in (1 - side, side)
    )
    sizes = weight_sizes | x_sizes
    kept = [label for label in result if label in sizes]
    k = [label for label in weight_sizes if label not in result]
    if not k or set(k) != x_sizes.keys() - set(result):
        raise Declined
    shared = [label for label in weight_sizes if label in x_sizes and label in result]
    batch = (
        [label for label in labels[side][:-2] if label in weight_sizes]
        if isinstance(weight, Chosen)
        else shared
    )
    if not set(shared) <= set(batch) <= set(result):
        raise Declined
    m = [label for label in kept if label not in weight_sizes]
    n = [label for label in weight_sizes if label not in (*batch, *k)]

    def total(group: Labels) -> Any:
        return math.prod(sizes[label] for label in group)

    x = _arranged(x, labels[1 - side], [*batch, *m, *k])
    if isinstance(weight, Chosen):
        stack = _arranged(_stack(weight), [None, *labels[side][-2:]], [None, *n, *k])
        x = x.expand([sizes[label] for label in (*batch, *m, *k)]).reshape(total(batch), total(m), total(k))
        y = _by_chosen(x, stack.reshape(len(stack), total(n), total(k)), weight.ids)
    elif batch:
        stack = _arranged(weight.tensor, labels[side], [*batch, *n, *k]).reshape(-1, total(n), total(k))
        ends = torch.arange(1, len(stack) + 1, device=x.device) * total(m)
        y = numerics.grouped_mm(*_cast_alike(x.reshape(-1, total(k)), stack.mT), ends)
    else:
        matrix = _arranged(weight.tensor, labels[side], [*n, *k]).reshape(total(n), total(k))
        y = functional.linear(x.flatten(len(m)) if len(k) > 1 else x, matrix)
    shape = [sizes[label] for label in (*batch, *m, *n)]
    return _arranged(y if ir.same_sizes(y.shape, shape) else y.reshape(shape), [*batch, *m, *n], result)


def _by_chosen(x: Tensor, stack: Tensor, ids: Any) -> Tensor:
    """`x[i] @ stack[ids[i]].T`. Sorted by expert, the rows need each one's weights only once."""
    experts = torch.arange(len(stack), device=x.device)
    # Indexing counts from the end where the original does, and fails where it fails.
    ids = experts[ids.reshape(-1) if isinstance(ids, Tensor) else experts.new_full([1], ids)]
    ends = (ids <= experts[:, None]).sum(1) * x.shape[1]
    if _is_one(ids.shape[0]):
        return numerics.grouped_mm(*_cast_alike(x[0], stack.mT), ends)
    order = ids.argsort()
    y = numerics.grouped_mm(*_cast_alike(x[order].flatten(0, 1), stack.mT), ends).unflatten(0, x.shape[:2])
    return torch.empty_like(y).index_copy(0, order, y)


def _cast_alike(*tensors: Tensor) -> Sequence[Tensor]:
    """As autocast would for the op that is being replaced."""
    device = tensors[0].device.type
    return (
        [t.to(torch.get_autocast_dtype(device)) for t in tensors]
        if torch.is_autocast_enabled(device)
        else tensors
    )


def _is_one(size: Any) -> bool:
    return ir.same_sizes([size], [1])


def _arranged(tensor: Tensor, labels: Labels, wanted: Labels) -> Tensor:
    """With the wanted axes in their order. Those that are dropped or added have one element."""
    for axis in reversed(range(len(labels))):
        tensor = tensor if labels[axis] in wanted else tensor.squeeze(axis)
    present = [label for label in labels if label in wanted]
    order = [present.index(label) for label in wanted if label in present]
    tensor = tensor if order == sorted(order) else tensor.permute(order)
    for axis, label in enumerate(wanted):
        tensor = tensor if label in present else tensor.unsqueeze(axis)
    return tensor
