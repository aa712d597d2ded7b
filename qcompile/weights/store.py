"""The one packed copy of each group of sibling weights."""

import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qcompile._torch import dynamo
from qcompile.kernels.target import Target
from qcompile.numerics import QuantizedWeight, quantize_weight
from qcompile.schemes import Scheme
from qcompile.weights import watch

lock = threading.RLock()
"""Held while weights are checked in depth or packed. The usual call does not take it."""


class Member(NamedTuple):
    path: str
    weight: Tensor
    transposed: bool


@dataclass
class _Entry:
    members: list[tuple[str, weakref.ref[Tensor], bool]]
    scheme: Scheme
    target: Target
    versions: list[Hashable]
    tensors: list[Tensor]
    holders: set[int]
    lifelines: list[weakref.ref[Any]] = field(default_factory=list)


_entries: dict[Hashable, _Entry] = {}


def packed(members: Sequence[Member], scheme: Scheme, target: Target, holder: int) -> list[Tensor]:
    """The packed form of the weights as they are now. It lives until they die, or all its holders `leave`."""
    key = tuple((id(m.weight), m.transposed) for m in members), scheme, target.name, members[0].weight.device
    with lock, torch.inference_mode(False), torch.no_grad():
        versions = [watch.version(member.weight) for member in members]
        entry = _entries.get(key)
        if entry is None or entry.versions != versions:
            holders = entry.holders if entry else set()
            _entries.pop(key, None)
            del entry  # the stale copy goes before the new one comes
            tensors = target.pack([_quantize(member, scheme) for member in members], scheme)
            weak = [(path, weakref.ref(weight), transposed) for path, weight, transposed in members]
            entry = _entries[key] = _Entry(weak, scheme, target, versions, tensors, holders)
            for member in members:
                for owner in (member.weight, member.weight.untyped_storage()):
                    entry.lifelines.append(weakref.ref(owner, lambda _, drop=_entries.pop: drop(key, None)))  # type: ignore[misc]
        entry.holders.add(holder)
        return entry.tensors


def leave(holder: int) -> None:
    for key, entry in list(_entries.items()):
        entry.holders.discard(holder)
        if not entry.holders:
            _entries.pop(key, None)


def refresh(model: nn.Module) -> None:
    """Reads the model's weights again, and repacks those that differ from their packed copy.

    Only writes that bypass torch need this, such as those through a NumPy view or a raw pointer.
    """
    weights = [weight for weight in dynamo.model_of(model).parameters() if type(weight) is nn.Parameter]
    wanted = set(map(id, weights))
    with lock:
        for weight in weights:
            watch.distrust(weight)
        for entry in list(_entries.values()):
            members = [Member(path, weight(), transposed) for path, weight, transposed in entry.members]  # type: ignore[arg-type]
            if any(id(member.weight) in wanted for member in members):
                for holder in list(entry.holders):
                    packed(members, entry.scheme, entry.target, holder)


def packed_bytes() -> dict[int, int]:
    """By the identity of the float weight. Siblings divide their copy by their sizes."""
    totals: dict[int, int] = {}
    for entry in list(_entries.values()):
        weights = [weight for _, reference, _ in entry.members if (weight := reference()) is not None]
        size, count = sum(tensor.nbytes for tensor in entry.tensors), sum(map(Tensor.numel, weights))
        for weight in weights:
            totals[id(weight)] = totals.get(id(weight), 0) + size * weight.numel() // count
    return totals


def _quantize(member: Member, scheme: Scheme) -> QuantizedWeight:
    quantized = quantize_weight(member.weight.t() if member.transposed else member.weight, scheme.weights)
    if not quantized.scale.isfinite().all():
        raise ValueError(
            f"The weight of {member.path!r} holds NaN or infinity; mend it, or exclude the layer."
        )
    return quantized
