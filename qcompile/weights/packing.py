"""Sibling weights in the form that a target's kernels read, and the way back to the logical weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qcompile.kernels.target import Target
from qcompile.numerics import QuantizedWeight, dequantize_weight
from qcompile.schemes import Scheme


@dataclass(frozen=True, eq=False)
class Pack:
    tensors: list[Tensor]
    """The target's own, and then the permutation of K if there is one."""
    scheme: Scheme
    target: Target
    k: int
    widths: tuple[int, ...]

    @classmethod
    def of(cls, weights: Sequence[QuantizedWeight], scheme: Scheme, target: Target) -> "Pack":
        with torch.inference_mode(False):
            tensors = target.pack(weights, scheme)
            if (permutation := weights[0].permutation) is not None:
                tensors.append(permutation.clone())
        return cls(tensors, scheme, target, weights[0].codes.shape[1], tuple(len(w.codes) for w in weights))

    def unpack(self, index: int, rows: Tensor | range | None = None) -> QuantizedWeight:
        """Those rows of one of the siblings. A range starts at a multiple of 64."""
        is_permuted = self.scheme.weights.permuted
        own = self.tensors[:-1] if is_permuted else self.tensors
        rows = range(self.widths[index]) if rows is None else rows
        weight = self.target.unpack(own, self.scheme, self.k, self.widths, index, rows)
        return weight._replace(permutation=self.tensors[-1]) if is_permuted else weight

    def look_up(self, index: int, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """As an embedding does. It is written so that Inductor can make one loop of it."""
        # An id among the rows of padding, or a negative one, has to fail like any other that is out of range.
        rows = ids.long().flatten()
        rows = rows.where((rows >= 0) & (rows < self.widths[index]), 1 << 40)
        return dequantize_weight(self.unpack(index, rows)).to(dtype).reshape(*ids.shape, self.k)

    def nbytes(self, index: int) -> int:
        """Siblings divide their copy by their sizes."""
        return sum(tensor.nbytes for tensor in self.tensors) * self.widths[index] // sum(self.widths)
