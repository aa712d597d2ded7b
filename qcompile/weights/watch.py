"""Notices that a weight has changed, on every call and without reading it.

Version counters miss writes through `.data`. So each storage is marked copy-on-write with no other owner:
any write through torch first clears that mark, and copies nothing. Some reads clear it too, so a lost mark
leads to a checksum before it leads to repacking. Memory that torch does not own cannot be marked.
"""

import ctypes
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from torch import Tensor

from qcompile import _torch
from qcompile.weights.mappings import FileMappings

_watches: dict[int, "Watch"] = {}


class Watch:
    """What is known of one storage."""

    def __init__(self, weight: Tensor) -> None:
        self.checksums: dict[Hashable, Hashable] = {}
        self.snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()
        weakref.finalize(weight.untyped_storage(), self._end, _torch.storage_id(weight)).atexit = False

    def forget(self) -> None:
        self.checksums.clear()
        for snapshot in list(self.snapshots):
            snapshot.expire()

    def _end(self, storage: int) -> None:
        _watches.pop(storage, None)
        self.forget()


def read(weights: Sequence[Tensor]) -> None:
    """Starts to watch the weights, and takes the checksum of those that may have changed."""
    mapped = FileMappings()
    watches = [_watch(weight, mapped) for weight in weights]
    views = list(map(_view, weights))
    unread = {
        (watch, view): w
        for watch, view, w in zip(watches, views, weights, strict=True)
        if view not in watch.checksums
    }
    if unread:
        # Taking an address clears the mark, which is not safe in two threads at once.
        for weight in unread.values():
            weight.data_ptr()
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for (watch, view), checksum in zip(unread, pool.map(_checksum, unread.values()), strict=True):
                watch.checksums[view] = checksum
        for weight in unread.values():
            _torch.mark_copy_on_write(weight)


def version(weight: Tensor) -> Hashable:
    """A value that changes whenever the weight does, as of the last `read`."""
    watch = _watches.get(_torch.storage_id(weight))
    return watch and (watch, _view(weight), watch.checksums.get(_view(weight)))


def known_version(weight: Tensor) -> Hashable:
    """None if the weight may have changed since then."""
    return version(weight) if _torch.is_copy_on_write(weight) else None


def _view(weight: Tensor) -> Hashable:
    return weight.dtype, weight.shape, weight.stride(), weight.storage_offset()


def begin(tensor: Tensor) -> bool:
    """Starts to watch the tensor, and tells whether its storage could be marked."""
    _watch(tensor, FileMappings())
    return _torch.is_copy_on_write(tensor)


def distrust(weight: Tensor) -> None:
    """Makes the next `read` read the weight again."""
    if watch := _watches.get(_torch.storage_id(weight)):
        watch.forget()


class Snapshot:
    """The state of some weights, made for a check that is fast enough to run on every call."""

    def __init__(self, weights: Sequence[Tensor], on_expiry: Callable[[], object]) -> None:
        self.expire = on_expiry
        self._marks = list(map(_torch.is_copy_on_write, weights))
        self._storages = list(map(_torch.storage_id, weights))
        self._offsets = list(map(Tensor.storage_offset, weights))
        self._samples = [(i, _Sample(weight)) for i, weight in enumerate(weights) if not self._marks[i]]
        for storage in self._storages:
            _watches[storage].snapshots.add(self)

    def holds(self, weights: Sequence[Tensor]) -> bool:
        return (
            list(map(_torch.is_copy_on_write, weights)) == self._marks
            and list(map(_torch.storage_id, weights)) == self._storages
            and list(map(Tensor.storage_offset, weights)) == self._offsets
            and all(sample.holds(weights[index]) for index, sample in self._samples)
        )


class _Sample:
    """For memory that cannot be marked: the version counter, and a value from every row and every column."""

    def __init__(self, weight: Tensor) -> None:
        rows = len(weight) if weight.dim() else 1
        columns = weight.numel() // rows
        diagonal = torch.arange(max(rows, columns), device=weight.device)
        self._places = diagonal % rows * columns + diagonal % columns
        self._values = self._taken(weight)
        self._counter = _torch.version_counter(weight)

    def holds(self, weight: Tensor) -> bool:
        return _torch.version_counter(weight) == self._counter and self._taken(weight).equal(self._values)

    def _taken(self, weight: Tensor) -> Tensor:
        return (weight.view(torch.uint8) if weight.itemsize == 1 else weight.detach()).take(self._places)


def _watch(weight: Tensor, mapped: FileMappings) -> Watch:
    """The storage's watch, with all that it knew dropped if a write may have happened."""
    if not _torch.is_copy_on_write(weight):
        distrust(weight)
        if not _torch.mark_copy_on_write(weight) and weight in mapped:
            _torch.move_to_own_memory(weight)
            _torch.mark_copy_on_write(weight)
    storage = _torch.storage_id(weight)
    if storage not in _watches:
        _watches[storage] = Watch(weight)
    return _watches[storage]


def _checksum(weight: Tensor) -> Hashable:
    if weight.device.type != "cpu":
        return object()  # repacking on a GPU is faster than bringing the weight here
    dense = (weight.t() if weight.dim() == 2 and weight.t().is_contiguous() else weight).detach().contiguous()
    return xxhash.xxh3_64_intdigest((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
