"""What calibration found for each weight. It lives as long as the weight or its module does."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qcompile import numerics
from qcompile.numerics import QuantizedWeight
from qcompile.reading import Part, Reading
from qcompile.weights.records import Record


class Codes:
    """A logical weight, kept in host memory for any device to pack, and the float values that it is for."""

    def __init__(self, weight: Tensor, quantized: QuantizedWeight) -> None:
        self._fingerprint, self._k = _fingerprint(weight), quantized.codes.shape[1]
        if quantized.format.bits == 4:
            quantized = quantized._replace(codes=numerics.to_nibbles(quantized.codes))
        self._kept = quantized.to(torch.device("cpu"))

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self._kept if isinstance(field, Tensor))

    def are_for(self, weight: Tensor) -> bool:
        return _fingerprint(weight) == self._fingerprint

    def on(self, device: torch.device) -> QuantizedWeight:
        kept = self._kept.to(device)
        if kept.format.bits == 4:
            return kept._replace(codes=numerics.from_nibbles(kept.codes)[:, : self._k].contiguous())
        return kept


class Calibration(NamedTuple):
    record: Record
    codes: Codes | None = None
    """If they cannot be had from the weights alone."""


ByReading = Mapping[Reading, Calibration]
ANY: Reading = Part(())
"""Under this stands what holds however the weight is read."""

_by_weight = WeakIdKeyDictionary()
_by_module: WeakKeyDictionary[nn.Module, dict[str, ByReading]] = WeakKeyDictionary()


def keep(model: nn.Module, results: Mapping[int, ByReading]) -> None:
    """Replaces all that is known of the model's weights. `results` goes by their identities."""
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        _by_module[module] = {
            name: results[id(weight)] for name, weight in own.items() if id(weight) in results
        }
        for weight in own.values():
            _by_weight.pop(weight, None)
    follow_replaced_parameters()


def follow_replaced_parameters() -> None:
    """A new parameter inherits the calibration of its place, so that other values cannot go unnoticed."""
    for module, places in list(_by_module.items()):
        for name, calibrations in places.items():
            if type(weight := getattr(module, name, None)) is nn.Parameter:
                _by_weight.setdefault(weight, calibrations)


def all_of(weight: Tensor) -> ByReading:
    return _by_weight.get(weight, {})  # type: ignore[no-any-return]


def of(weight: Tensor, reading: Reading) -> Record | None:
    calibration = all_of(weight).get(reading) or all_of(weight).get(ANY)
    return calibration.record if calibration else None


def codes_of(weight: Tensor, reading: Reading) -> Codes | None:
    calibration = all_of(weight).get(reading)
    return calibration.codes if calibration else None


def _fingerprint(weight: Tensor) -> tuple[torch.Size, int]:
    """Of the values, whatever their device, dtype and strides. Only a number for each row leaves a GPU."""
    # Squares, so that no pattern of changes along a row cancels as it would against an even slope.
    weight = weight.detach().flatten(1)
    factors = 2 * torch.arange(weight.shape[1], device=weight.device).square() + 1
    rows = [(chunk.float().view(torch.int32) * factors).sum(1) for chunk in numerics.row_chunks(weight)]
    return weight.shape, zlib.crc32(torch.cat(rows).cpu().numpy().tobytes())
