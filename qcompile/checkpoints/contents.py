"""What a checkpoint of any format holds, and how that goes into a model."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor, nn

from qcompile.checkpoints.families import Kin
from qcompile.checkpoints.release import forget_graphs, keep_in_float, put, released
from qcompile.kernels import target_for
from qcompile.numerics import QuantizedWeight, invalidity
from qcompile.plan import layer_path
from qcompile.reading import Reading
from qcompile.weights.held import Place
from qcompile.weights.jobs import Job, run_all
from qcompile.weights.packing import Pack
from qcompile.weights.records import Record

_SHOWN = 3


class Files:
    """Safetensors files as one mapping. They are read, not mapped, so nothing stays resident."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files: dict[str, Any] = {}
        self.metadata: dict[str, str] = {}
        for path in paths:
            try:
                file = safetensors.safe_open(path, "pt", backend="pread")
            except (safetensors.SafetensorError, OSError) as error:
                raise ValueError(
                    f"{path} is missing, truncated or damaged ({error}); copy it again."
                ) from error
            self._files.update(dict.fromkeys(file.keys(), file))
            self.metadata.update(file.metadata() or {})

    @property
    def keys(self) -> list[str]:
        return list(self._files)

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._file(key).get_slice(key).get_shape())

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def __getitem__(self, key: str) -> Tensor:
        with torch.device("cpu"):
            return self._file(key).get_tensor(key)  # type: ignore[no-any-return]

    def get(self, key: str) -> Tensor | None:
        return self[key] if key in self._files else None

    def _file(self, key: str) -> Any:
        if key not in self:
            raise ValueError(f"The checkpoint lacks the tensor {key!r}.")
        return self._files[key]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated, or not valid JSON ({error}).") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object.")
    return content


class Stored(NamedTuple):
    names: list[str]
    n: int
    k: int
    reading: Reading | None = None
    dtype: torch.dtype | None = None
    """None, for these two, leaves it to the model."""
    shape: tuple[int, ...] = ()
    """Of the parameter, if it does not follow from the rest."""


class StoredFamily(NamedTuple):
    members: list[Stored]
    read: Callable[[], list[tuple[QuantizedWeight, Record]]]


class Contents(NamedTuple):
    files: Files
    families: list[StoredFamily]
    floats: dict[str, list[str]]
    """The names of every other tensor, by its key."""
    in_float: Mapping[str, str]
    options: Mapping[str, Any]
    is_foreign: bool


def fill(model: nn.Module, contents: Contents) -> None:
    """Everything is read and checked before the model changes."""
    own: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    own |= model.named_buffers(remove_duplicate=False)
    floats = {
        key: names for key, names in contents.floats.items() if not _is_spare(model, own, contents, key)
    }
    given = [*floats.values(), *(m.names for family in contents.families for m in family.members)]
    aliases = _aliases(model, own, given)

    new = packed_weights(model, contents.families)
    for key, names in floats.items():
        old, values = own[names[0]], contents.files[key]
        _check_shape(names[0], values.shape, old)
        keeps_dtype = contents.is_foreign and old.is_floating_point()
        values = values.to(home_of(old), old.dtype if keeps_dtype else values.dtype)
        if isinstance(old, nn.Parameter):
            twins = (
                t
                for name, t in new.items()
                if own[name] is old and type(t) is nn.Parameter and t.equal(values)
            )
            values = next(twins, nn.Parameter(values, old.requires_grad and values.is_floating_point()))
        new |= dict.fromkeys(names, values)

    forget_graphs(model)
    for name, tensor in (new | {name: new[first] for name, first in aliases.items()}).items():
        put(model, [name], tensor)
    _rebuild_buffers(model)
    in_float = {name: why for name, why in contents.in_float.items() if type(new.get(name)) is nn.Parameter}
    keep_in_float(model, in_float, "loaded")


def packed_weights(model: nn.Module, families: Iterable[StoredFamily]) -> dict[str, Tensor]:
    """By name. A family at a time is in memory in any other form."""
    new: dict[str, Tensor] = {}

    def build(members: list[Stored], read: Callable[[], Any], device: torch.device) -> None:
        try:
            weights, records = zip(*read(), strict=True)
            for member, weight, record in zip(members, weights, records, strict=True):
                if fault := invalidity(weight, member.n, member.k, record.recipe.scheme.inputs):
                    raise ValueError(fault)
        except (ValueError, RuntimeError, IndexError) as error:
            raise ValueError(f"Cannot load {members[0].names[0]!r}: {str(error).rstrip('.')}.") from error
        pack = Pack.of([w.to(device) for w in weights], records[0].recipe.scheme, target_for(device, None))
        for slot, ((names, _, _, reading, dtype, shape), record) in enumerate(
            zip(members, records, strict=True)
        ):
            kin = Kin(names, layer_path(names[-1]), shape, reading or False, record)
            dtype = dtype or model.get_parameter(names[0]).dtype
            new.update(dict.fromkeys(names, released(kin, Place(pack, slot), dtype, device)))

    jobs = []
    for stored, read in families:
        members = [_oriented(model, member) for member in stored]
        device = home_of(model.get_parameter(members[0].names[0]))
        jobs.append(
            Job(partial(build, members, read, device), sum(m.n * m.k for m in members), device.type == "cpu")
        )
    # The largest needs the most room on the way, so it goes while there is little else.
    run_all(sorted(jobs, key=lambda job: -job.size))
    return new


def home_of(tensor: Tensor) -> torch.device:
    device = torch.get_default_device() if tensor.is_meta else tensor.device
    return torch.device("cpu") if device.type == "meta" else device


def _oriented(model: nn.Module, member: Stored) -> Stored:
    names, n, k, reading, _, shape = member
    if reading is None:
        reading = type(model.get_submodule(names[0].rpartition(".")[0])).__name__ == "Conv1D"
    shape = shape or ((k, n) if reading else (n, k))
    for name in names:
        _check_shape(name, shape, model.get_parameter(name))
    return member._replace(reading=reading, shape=shape)


def _check_shape(name: str, shape: Iterable[int], own: Tensor) -> None:
    if tuple(shape) != own.shape:
        raise ValueError(
            f"{name!r} is {list(shape)} in the checkpoint and {list(own.shape)} in the model; "
            "build the model with the configuration that was saved."
        )


def _is_spare(model: nn.Module, own: Mapping[str, Tensor], contents: Contents, key: str) -> bool:
    """Other tools save stale buffers, and a bias of zeros for layers that have none."""
    if not contents.is_foreign or key in own:
        return False
    patterns = [r"\.inv_freq$", *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    return any(re.search(p, key) for p in patterns) or (
        key.endswith(".bias") and not contents.files[key].any()
    )


def _aliases(model: nn.Module, own: Mapping[str, Tensor], given: list[list[str]]) -> dict[str, str]:
    """For each name that the checkpoint lacks, one that it has for the same tensor."""
    names = [name for group in given for name in group]
    first = {id(own[name]): name for name in reversed(names) if name in own}
    absent = own.keys() - names
    state = model.state_dict(keep_vars=True)
    can_rebuild = hasattr(model, "_init_weights")
    missing = [
        name
        for name, tensor in own.items()
        if name in absent
        and id(tensor) not in first
        and (name in state or (tensor.is_meta and not can_rebuild))
    ]
    faults = {
        "lacks the model's": missing,
        "has, unlike the model,": [name for name in names if name not in own],
    }
    if any(faults.values()):
        described = [
            f"{verb} {', '.join(map(repr, found[:_SHOWN]))}"
            + f" and {len(found) - _SHOWN} more" * (len(found) > _SHOWN)
            for verb, found in faults.items()
            if found
        ]
        raise ValueError(f"The checkpoint is for another architecture: it {' and '.join(described)}.")
    return {name: first[id(own[name])] for name in absent if id(own[name]) in first}


def _rebuild_buffers(model: Any) -> None:
    """transformers saves no buffer that follows from the configuration, but works it out anew."""
    for module in model.modules():
        if empty := [name for name, buffer in module.named_buffers(recurse=False) if buffer.is_meta]:
            for name in empty:
                setattr(
                    module,
                    name,
                    torch.zeros_like(getattr(module, name), device=home_of(getattr(module, name))),
                )
            for parameter in module.parameters():
                parameter._is_hf_initialized = True
            model._init_weights(module)
