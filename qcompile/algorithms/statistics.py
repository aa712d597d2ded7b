"""What calibration keeps of the rows that reach a layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qcompile import numerics
from qcompile.numerics import QuantizedWeight
from qcompile.schemes import InputFormat

SAMPLED_ROWS = 256
_OUTPUTS_AT_A_TIME = 2048
_HEADROOM = {"int8": 1, "fp8": 4}
"""For larger inputs than were seen. A float gives it for nothing, short of its subnormals."""


class Statistics:
    def __init__(self, k: int, device: torch.device, with_gram: bool) -> None:
        self.count = 0
        self.largest = torch.zeros(k, dtype=torch.float32, device=device)
        """The magnitude, by column."""
        self.gram = self.largest.new_zeros(k, k) if with_gram else None
        """The sum of the rows' outer products."""
        self.sample = self.largest.new_empty(0, k)
        """Rows drawn evenly from all, by keeping those with the lowest random tickets."""
        self._squares = torch.zeros_like(self.largest)
        self._tickets = torch.empty(0, device="cpu")
        self._lottery = torch.Generator().manual_seed(0)

    @staticmethod
    def size(k: int, with_gram: bool) -> int:
        """In bytes."""
        return 4 * k * (SAMPLED_ROWS + k * with_gram)

    def add(self, rows: Tensor) -> None:
        rows = rows.float()
        self.count += len(rows)
        torch.maximum(self.largest, rows.abs().amax(0), out=self.largest)
        self._squares += rows.square().sum(0)
        if self.gram is not None:
            self.gram.addmm_(rows.T, rows)
        tickets = torch.cat([self._tickets, torch.rand(len(rows), generator=self._lottery, device="cpu")])
        self._tickets, kept = tickets.topk(min(SAMPLED_ROWS, len(tickets)), largest=False)
        self.sample = torch.cat([self.sample, rows])[kept]

    @property
    def mean_squares(self) -> Tensor:
        return self._squares / self.count

    def static_scale(self, format: InputFormat | None, column_scale: Tensor | None) -> Tensor | None:
        """One that covers all that was seen, if the format is static."""
        if format is None or not format.is_static:
            return None
        largest = self.largest if column_scale is None else self.largest * column_scale
        return largest.amax(0, keepdim=True) * (_HEADROOM[format.dtype] / format.largest)

    def squared_error(
        self, weight: Tensor, quantized: QuantizedWeight, format: InputFormat | None
    ) -> tuple[Tensor, Tensor]:
        """Of the layer's products with the sample, inputs quantized too; and their own sum of squares."""
        x = self.sample
        if format is not None:
            x = numerics.dequantize_input(numerics.quantize_input_for(x, format, [quantized]))
        error, total = x.new_zeros(2)
        for start in range(0, len(weight), _OUTPUTS_AT_A_TIME):
            rows = slice(start, start + _OUTPUTS_AT_A_TIME)
            exact = self.sample @ weight[rows].float().T
            error = error + (x @ numerics.dequantize_weight(quantized.rows(rows)).T - exact).square().sum()
            total = total + exact.square().sum()
        return error, total


def some_rows(weights: Sequence[Tensor], count: int) -> Tensor:
    """About that many rows in fp32, evenly spaced through all the weights."""
    step = max(1, sum(map(len, weights)) // count)
    return torch.cat([weight.detach()[::step].float() for weight in weights])
