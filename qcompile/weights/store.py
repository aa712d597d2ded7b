"""The one packed copy of each group of sibling weights."""

import threading
import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qcompile._torch import dynamo
from qcompile.kernels.target import Target
from qcompile.schemes import Recipe
from qcompile.weights import calibrations, logical, watch
from qcompile.weights.jobs import Job, run_all
from qcompile.weights.logical import Member

lock = threading.RLock()
"""Held while weights are checked in depth or packed. The usual call does not take it."""


class Request(NamedTuple):
    """Sibling weights, and the form that a kernel wants them in."""

    members: list[Member]
    recipe: Recipe
    target: Target

    @property
    def key(self) -> Hashable:
        weights = tuple((id(member.weight), member.transposed) for member in self.members)
        return weights, self.recipe, self.target.name, self.members[0].weight.device


class _Entry:
    """Holds nothing that would keep a float weight alive."""

    def __init__(self, request: Request, versions: Sequence[Hashable], holders: set[int]) -> None:
        self.members = [
            (path, weakref.ref(weight), transposed) for path, weight, transposed in request.members
        ]
        self.recipe, self.target = request.recipe, request.target
        self.versions, self.holders = versions, holders
        self.tensors: list[Tensor] = []
        owners = [owner for _, weight, _ in request.members for owner in (weight, weight.untyped_storage())]
        # A callback's argument becomes the default of `pop`.
        self._lifelines = [weakref.ref(owner, partial(_entries.pop, request.key)) for owner in owners]

    def request(self) -> Request:
        members = [
            Member(path, weight, t)
            for path, reference, t in self.members
            if (weight := reference()) is not None
        ]
        return Request(members, self.recipe, self.target)


_entries: dict[Hashable, _Entry] = {}


def packed(requests: Sequence[Request], holder: int | None) -> list[list[Tensor]]:
    """The packed forms of the weights as they are now. Each lives until they die or its holders `leave`."""
    with lock:
        entries, stale = [], {}
        current = iter(watch.versions([member.weight for request in requests for member in request.members]))
        for request in requests:
            versions = [(next(current), calibrations.of(m.weight, m.transposed)) for m in request.members]
            entry = _entries.get(request.key)
            if entry is None or entry.versions != versions:
                entry = _entries[request.key] = _Entry(request, versions, entry.holders if entry else set())
            if holder is not None:
                entry.holders.add(holder)
            entries.append(entry)
            if not entry.tensors:
                stale[entry] = request
        jobs = [
            Job(partial(_fill, entry, request), [m.weight for m in request.members])
            for entry, request in stale.items()
        ]
        run_all(jobs)
        return [entry.tensors for entry in entries]


def _fill(entry: _Entry, request: Request) -> None:
    with torch.inference_mode(False), torch.no_grad():
        weights = logical.quantize(request.members, request.recipe)
        entry.tensors = request.target.pack(weights, request.recipe.scheme)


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
        requests = [entry.request() for entry in list(_entries.values())]
        packed(
            [request for request in requests if any(id(m.weight) in wanted for m in request.members)], None
        )


def packed_bytes() -> dict[int, int]:
    """By the identity of the float weight. Siblings divide their copy by their sizes."""
    totals: dict[int, int] = {}
    for entry in list(_entries.values()):
        weights = [member.weight for member in entry.request().members]
        size, count = sum(tensor.nbytes for tensor in entry.tensors), sum(map(Tensor.numel, weights))
        for weight in weights:
            totals[id(weight)] = totals.get(id(weight), 0) + size * weight.numel() // count
    return totals
