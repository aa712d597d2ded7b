"""What is left of a released weight: its place in a pack, and the scheme that it is bound to."""

import copy
import dataclasses
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from qcompile import algorithms, numerics
from qcompile.kernels import target_for
from qcompile.numerics import QuantizedWeight
from qcompile.reading import Reading, matrix, parameter
from qcompile.weights.packing import Pack
from qcompile.weights.records import Record, checked, cohort_of

_ROWS_AT_A_TIME = 1024

lock = threading.RLock()
by_number: WeakValueDictionary[int, "Held"] = WeakValueDictionary()
_numbers = itertools.count()


class Place(NamedTuple):
    pack: Pack
    slot: int


class Held:
    """Packs never change, so copies of a weight share theirs until one is given new values."""

    def __init__(
        self, path: str, shape: Sequence[int], reading: Reading, place: Place, record: Record
    ) -> None:
        self.path, self.shape, self.reading, self.place = path, shape, reading, place
        self.record = record
        """Replaced whenever the values change."""
        self._arrival: Tensor | None = None
        self._when_done: Callable[[Tensor], None] | None = None
        self.number = next(_numbers)
        by_number[self.number] = self

    def settled(self) -> "Held":
        """With any new values quantized, though those of its siblings may not have come."""
        if self._arrival is not None:
            _requantize(self.place.pack)
        return self

    def logical(self) -> QuantizedWeight:
        pack, slot = self.settled().place
        return pack.unpack(slot)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        pack, slot = self.settled().place
        values = pack.tensors[0].new_empty((pack.widths[slot], pack.k), dtype=dtype)
        for start in range(0, len(values), _ROWS_AT_A_TIME):
            part = values[start : start + _ROWS_AT_A_TIME]
            part.copy_(numerics.dequantize_weight(pack.unpack(slot, range(start, start + len(part)))))
        return parameter(values, self.shape, self.reading)

    def copy_on(self, device: torch.device) -> "Held":
        pack, slot = self.settled().place
        return Held(self.path, self.shape, self.reading, Place(_moved(pack, device), slot), self.record)

    def become(self, other: "Held", device: torch.device) -> None:
        twin = other.copy_on(device)
        self.settled()
        self.reading, self.place, self.record = twin.reading, twin.place, copy.copy(twin.record)

    def requantize(self, values: Tensor, when_done: Callable[[Tensor], None] | None = None) -> None:
        """Takes `values` over. Siblings share their column scales, so it waits for theirs while it can."""
        assert self.record.recipe is not None
        if algorithms.needs_calibration(self.record.recipe):
            raise RuntimeError(
                f"The weight of {self.path!r} was {self.record.origin}, and its codes cannot be worked out "
                "from new values alone; load them into a float model, or with assign=True."
            )
        if not numerics.is_finite(values):
            raise ValueError(f"The new weight of {self.path!r} holds NaN or infinity.")
        with lock:
            pack, slot = self.place
            if pack in _waiting and _waiting[pack].get(slot, self) is not self:
                _requantize(pack)
            self._arrival, self.record = matrix(values, self.reading), copy.copy(self.record)
            self._when_done = when_done
            _waiting.setdefault(pack, WeakValueDictionary())[slot] = self
            if len(_waiting[pack]) == len(pack.widths):
                _requantize(pack)


_waiting: WeakKeyDictionary[Pack, WeakValueDictionary[int, Held]] = WeakKeyDictionary()
_copies: WeakKeyDictionary[Pack, WeakValueDictionary[torch.device, Pack]] = WeakKeyDictionary()


def _requantize(old: Pack) -> None:
    with lock, torch.inference_mode(False), torch.no_grad():
        siblings = [held for _, held in sorted(_waiting.pop(old, {}).items())]
        if siblings and (recipe := siblings[0].record.recipe):
            arrivals = [held._arrival for held in siblings if held._arrival is not None]
            weights = checked(
                [held.path for held in siblings], arrivals, algorithms.quantize(arrivals, recipe)
            )
            for held, values in zip(siblings, arrivals, strict=True):
                if held._when_done:
                    held._when_done(values)
            pack = Pack.of(weights, recipe.scheme, target_for(arrivals[0].device, None))
            for slot, held in enumerate(siblings):
                held.place, held._arrival = Place(pack, slot), None
                held.record = dataclasses.replace(held.record, cohort=cohort_of(weights[0]), error=None)


def _moved(pack: Pack, device: torch.device) -> Pack:
    """Siblings move one by one, and have to find each other again."""
    if pack.tensors[0].device == device:
        return pack
    copies, target = _copies.setdefault(pack, WeakValueDictionary()), target_for(device, None)
    if (moved := copies.get(device)) is None:
        weights = [pack.unpack(slot).to(device) for slot in range(len(pack.widths))]
        moved = copies[device] = Pack.of(weights, pack.scheme, target)
    return moved


def pack_of_all(siblings: Sequence[Held]) -> Pack | None:
    """The pack that holds just these, in this order."""
    pack = siblings[0].settled().place.pack
    is_theirs = [held.settled().place for held in siblings] == [
        (pack, slot) for slot in range(len(pack.widths))
    ]
    return pack if is_theirs else None


def move_in(siblings: Sequence[Held], pack: Pack) -> None:
    """Makes `pack`, which has their values, their only copy, unless that would strand part of another."""
    places = {held.place for held in siblings}
    if all((old, slot) in places for old, _ in places for slot in range(len(old.widths))):
        for slot, held in enumerate(siblings):
            held.place = Place(pack, slot)
