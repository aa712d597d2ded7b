"""Tells which tensors lie in a private file mapping, as those from safetensors do.

Nobody else can write to that, so a copy serves as well. NumPy's and shared memory must stay in place.
"""

from functools import cached_property
from pathlib import Path

from torch import Tensor


class FileMappings:
    """As of the first question. Linux takes a millisecond or two to list them, so one serves many tensors."""

    def __contains__(self, tensor: Tensor) -> bool:
        if not tensor.is_cpu:
            return False
        address = tensor.data_ptr()
        return any(address in span for span in self._spans)

    @cached_property
    def _spans(self) -> list[range]:
        maps = Path("/proc/self/maps")
        spans = []
        for line in maps.read_bytes().splitlines() if maps.exists() else []:
            span, permissions, _, _, inode = line.split()[:5]
            if permissions.endswith(b"p") and inode != b"0":
                spans.append(range(*(int(bound, 16) for bound in span.split(b"-"))))
        return spans
