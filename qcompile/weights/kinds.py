"""How the kinds of weight differ: a plain parameter, a shard of one, a released one, and torchao's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qcompile._torch import subclasses
from qcompile.reading import Part, Reading
from qcompile.weights import calibrations, torchao
from qcompile.weights.foreign import Unsupported
from qcompile.weights.held import Held
from qcompile.weights.records import Record, cohort_of
from qcompile.weights.released import Released

_imported = WeakIdKeyDictionary()


def held_by(weight: Tensor) -> Held | None:
    return weight.held if isinstance(weight, Released) else None


def has_floats(weight: Tensor) -> bool:
    """Whether it is free to take any scheme."""
    return type(subclasses.local(weight)) in (Tensor, nn.Parameter)


def parts(weight: Any) -> list[Tensor]:
    """The plain tensors that hold its values, and that may be written to."""
    if has_floats(weight):
        return [subclasses.local(weight)]
    inner = (
        [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
        if torchao.is_torchao(weight)
        else []
    )
    return [part for part in inner if type(part) in (Tensor, nn.Parameter)]


def anchor(weight: Tensor) -> Any:
    """What lives as long as its values do. A weak reference to a subclass would make `Module.to` fail."""
    return held_by(weight) or next(iter(parts(weight)), weight)


def obstacle(weight: Tensor, reading: Reading) -> str | None:
    if has_floats(weight):
        is_part_of_shard = isinstance(reading, Part) and subclasses.is_distributed(weight)
        return "it is sharded, and not used as one whole matrix" if is_part_of_shard else None
    if held := held_by(weight):
        return None if held.reading == reading else "it was released for products that read it otherwise"
    if not torchao.is_torchao(weight) or reading:
        return f"the weight is a {type(weight).__name__}, not a plain parameter"
    found = _import(weight)
    return f"qcompile cannot represent {found}" if isinstance(found, str) else None


def record_of(weight: Tensor, reading: Reading) -> Record | None:
    if has_floats(weight):
        return calibrations.of(anchor(weight), reading)
    if obstacle(weight, reading):
        return None
    return held.settled().record if (held := held_by(weight)) else _import(weight)  # type: ignore[return-value]


def records_of(weight: Tensor) -> dict[Reading, Record]:
    held = held_by(weight)
    readings = (
        calibrations.all_of(anchor(weight)) if has_floats(weight) else [held.reading if held else False]
    )
    return {reading: record for reading in readings if (record := record_of(weight, reading))}


def _import(weight: Tensor) -> Record | str:
    if anchor(weight) not in _imported:
        try:
            with torch.no_grad():
                logical, recipe = torchao.read(type(weight).__name__, weight)
            reason = f"as its {type(weight).__name__} has it"
            _imported[anchor(weight)] = Record("imported", recipe, reason, cohort=cohort_of(logical))
        except Unsupported as what:
            _imported[anchor(weight)] = str(what)
    return _imported[anchor(weight)]  # type: ignore[no-any-return]
