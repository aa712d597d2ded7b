"""`qcompile.release`: puts released weights in the place of float ones."""

import dataclasses
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qcompile import _torch, algorithms, numerics, uses
from qcompile._torch import dynamo
from qcompile.checkpoints import families
from qcompile.checkpoints.families import Family, Kin
from qcompile.weights import calibrations, kinds, logical, records, store
from qcompile.weights.calibrations import Calibration
from qcompile.weights.held import Held, Place
from qcompile.weights.jobs import Job, run_all
from qcompile.weights.mappings import FileMappings
from qcompile.weights.packing import Pack
from qcompile.weights.records import Record
from qcompile.weights.released import parameter_for


def release(model: nn.Module, options: Mapping[str, Any] | None = None, example_inputs: Any = None) -> None:
    """Frees the float copy of every weight that is quantized, and leaves only its packed codes.

    A model that has been compiled and called, or calibrated, keeps its schemes. Any other is traced on
    `example_inputs`: a tensor, a tuple of arguments or a dict of keyword arguments.
    """
    root = dynamo.model_of(model)
    plan = families.find(root, options, example_inputs)
    jobs = [_checked_job(root, family) for family in plan.families]
    forget_graphs(root)
    with store.lock:
        run_all(jobs)
    keep_in_float(root, plan.in_float, "released")
    give_memory_back(root)


def _checked_job(model: nn.Module, family: Family) -> Job:
    """Checks all that could fail halfway, when some float weights are gone already. The job holds none."""
    request = family.request(model)
    for member in request.members:
        if not kinds.has_floats(member.weight):
            continue
        if algorithms.needs_calibration(request.recipe):
            logical.calibrated(member)
        if not numerics.is_finite(member.weight):
            raise records.not_finite(member.path)
    return Job.on(partial(_release, model, family), [member.weight for member in request.members])


def _release(model: nn.Module, family: Family) -> None:
    request = family.request(model)
    pack = store.current(request) or store.pack(request)
    for slot, (kin, (_, weight, _)) in enumerate(zip(family.members, request.members, strict=True)):
        if not kinds.held_by(weight):
            put(model, kin.names, released(kin, Place(pack, slot), weight.dtype, weight.device))


def released(kin: Kin, place: Place, dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    pack: Pack = place.pack
    cohort = records.cohort_of(pack.unpack(place.slot, range(1))) if pack.tensors else None
    held = Held(kin.path, kin.shape, kin.reading, place, dataclasses.replace(kin.record, cohort=cohort))
    return parameter_for(held, dtype, device)


def put(model: nn.Module, names: Iterable[str], tensor: Tensor) -> None:
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)


def forget_graphs(model: nn.Module) -> None:
    """Those for the float weights can never run again, but would count against the recompile limit."""
    known = filter(None, map(uses.use_of, model.parameters()))
    # The packs have to outlive the graphs, so that they need not be made again.
    store.keep_all_of(model)
    for frame in {frame for use in known for frame in use.frames}:
        dynamo.forget(frame)
    uses.forget(model)


def keep_in_float(model: nn.Module, reasons: Mapping[str, str], origin: Any) -> None:
    results = {
        id(model.get_parameter(name)): {calibrations.ANY: Calibration(Record(origin, None, reason))}
        for name, reason in reasons.items()
    }
    calibrations.keep(model, results)


def give_memory_back(model: nn.Module) -> None:
    """One small tensor would keep a whole checkpoint mapped, and the allocator keeps what is freed."""
    mapped = FileMappings()
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (Tensor, nn.Parameter) and tensor.numel() and tensor in mapped:
            _torch.move_to_own_memory(tensor)
    _torch.trim_heap()
