"""Memory for packed weights, on huge pages where the system has them.

Decoding streams all the weights at every step, and on ordinary pages a fifth of that time goes to looking
pages up. Most layers are smaller than a huge page, so they lie side by side in long mappings.
"""

import mmap
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

_MAPPING_BYTES = 256 << 20
"""Of addresses. Only what is written to takes memory."""

_lock = threading.Lock()
_latest: Callable[[], mmap.mmap | None] = type(None)
_used = 0


def empty_bytes(size: int) -> Tensor:
    global _latest, _used
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    whole_pages = size + -size % mmap.PAGESIZE
    with _lock:
        mapping = _latest()
        if mapping is None or _used + whole_pages > len(mapping):
            mapping = mmap.mmap(-1, max(whole_pages, _MAPPING_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(OSError):  # a kernel that was built without them
                mapping.madvise(mmap.MADV_HUGEPAGE)
            _latest, _used = weakref.ref(mapping), 0
        start, _used = _used, _used + whole_pages
    part = memoryview(mapping)[start : start + size]
    # Its neighbours may live on, so each tensor gives its own pages back.
    weakref.finalize(part, mapping.madvise, mmap.MADV_DONTNEED, start, whole_pages).atexit = False
    return torch.frombuffer(part, dtype=torch.uint8)
