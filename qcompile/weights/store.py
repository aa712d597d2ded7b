"""The one packed copy of each group of sibling weights."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from qcompile._torch import dynamo
from qcompile.kernels import target_for
from qcompile.kernels.target import Target
from qcompile.schemes import Recipe
from qcompile.weights import held, kinds, logical, watch
from qcompile.weights.held import Place
from qcompile.weights.jobs import Job, run_all
from qcompile.weights.logical import Member
from qcompile.weights.packing import Pack

lock = held.lock
"""Held while weights are checked in depth or packed. The usual call does not take it."""


class Request(NamedTuple):
    """Sibling weights, and the form that a kernel wants them in."""

    members: list[Member]
    recipe: Recipe
    target: Target

    @property
    def key(self) -> Hashable:
        weights = tuple((id(kinds.anchor(member.weight)), member.reading) for member in self.members)
        return weights, self.recipe._replace(cohort=None), self.target.name, self.members[0].weight.device


class _Entry:
    """Holds nothing that would keep a float weight alive."""

    def __init__(self, request: Request, versions: Sequence[Hashable], holders: set[int]) -> None:
        self.members = [
            (path, id(kinds.anchor(weight)), reading) for path, weight, reading in request.members
        ]
        self.recipe, self.target = request.recipe, request.target
        self.versions, self.holders = versions, holders
        self.pack: Pack | None = None
        weights = [member.weight for member in request.members]
        owners = [
            *map(kinds.anchor, weights),
            *(p.untyped_storage() for w in weights for p in kinds.parts(w)),
        ]
        # A callback's argument becomes the default of `pop`.
        self._lifelines = [weakref.ref(owner, partial(_entries.pop, request.key)) for owner in owners]


_entries: dict[Hashable, _Entry] = {}


def packed(requests: Sequence[Request], holder: int | None) -> list[Pack]:
    """The packed forms of the weights as they are now. Each lives until they die or its holders `leave`."""
    with lock:
        entries, stale = [], {}
        watch.read([part for request in requests for m in request.members for part in kinds.parts(m.weight)])
        for request in requests:
            versions = _versions(request, watch.version)
            entry = _entries.get(request.key)
            if entry is None or entry.versions != versions:
                entry = _entries[request.key] = _Entry(request, versions, entry.holders if entry else set())
            if holder is not None:
                entry.holders.add(holder)
            entries.append(entry)
            if entry.pack is None:
                stale[entry] = request
        run_all(
            [
                Job.on(partial(_fill, entry, request), [m.weight for m in request.members])
                for entry, request in stale.items()
            ]
        )
        return [cast(Pack, entry.pack) for entry in entries]


def current(request: Request) -> Pack | None:
    """The packed form, if there is one that is known to be up to date. It reads no weight."""
    entry = _entries.get(request.key)
    return entry.pack if entry and entry.versions == _versions(request, watch.known_version) else None


def _versions(request: Request, version: Callable[[Tensor], Hashable]) -> list[Hashable]:
    return [
        (kinds.record_of(weight, t), *map(version, kinds.parts(weight))) for _, weight, t in request.members
    ]


def keep_all_of(model: nn.Module) -> None:
    """Until the weights die, whether or not a graph uses them."""
    anchors = {id(kinds.anchor(weight)) for weight in model.parameters()}
    for entry in list(_entries.values()):
        if entry.members[0][1] in anchors:
            entry.holders.add(0)


def pack(request: Request) -> Pack:
    """Anew, unless the weights are released and in that very form."""
    members, (scheme, *_), target = request
    released = [found for member in members if (found := kinds.held_by(member.weight))]
    own = held.pack_of_all(released) if released else None
    if own and (own.scheme, own.target.name) == (scheme, target.name):
        return own
    with torch.inference_mode(False), torch.no_grad():
        new = Pack.of(logical.quantize(members, request.recipe), scheme, target)
    if released and target.name == target_for(members[0].weight.device, None).name:
        held.move_in(released, new)
    return new


def _fill(entry: _Entry, request: Request) -> None:
    entry.pack = pack(request)


def leave(holder: int) -> None:
    for key, entry in list(_entries.items()):
        entry.holders.discard(holder)
        if not entry.holders:
            _entries.pop(key, None)


def refresh(model: nn.Module) -> None:
    """Reads the model's weights again, and repacks those that differ from their packed copy.

    Only writes that bypass torch need this, such as those through a NumPy view or a raw pointer.
    """
    weights = {id(kinds.anchor(weight)): weight for weight in dynamo.model_of(model).parameters()}
    with lock:
        for part in (part for weight in weights.values() for part in kinds.parts(weight)):
            watch.distrust(part)
        requests = [
            Request(
                [Member(path, weights[anchor], t) for path, anchor, t in entry.members],
                entry.recipe,
                entry.target,
            )
            for entry in list(_entries.values())
            if all(anchor in weights for _, anchor, _ in entry.members)
        ]
        packed(requests, None)


def places() -> dict[int, set[Place]]:
    """Where each weight is packed, by the identity of its anchor."""
    found = defaultdict(set)
    for entry in list(_entries.values()):
        for slot, (_, anchor, _) in enumerate(entry.members if entry.pack else ()):
            found[anchor].add(Place(cast(Pack, entry.pack), slot))
    return found
