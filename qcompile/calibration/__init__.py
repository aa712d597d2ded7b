"""`qcompile.calibrate`: runs the float model on some batches, and quantizes from what each layer saw."""

import copy
import logging
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from qcompile import algorithms, uses
from qcompile._torch import dynamo, subclasses
from qcompile.calibration.batches import evaluating, unpadded_calls
from qcompile.calibration.observer import Group, Observer
from qcompile.options import Options, parse
from qcompile.reading import Reading
from qcompile.schemes import Recipe
from qcompile.weights import calibrations, kinds, logical, store
from qcompile.weights.calibrations import Calibration, Codes
from qcompile.weights.records import Record

log = logging.getLogger("qcompile")


def calibrate(
    model: nn.Module, batches: Iterable[Any], options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Quantizes the model's weights for inputs like `batches`, and returns the options to compile with.

    A batch is a tensor, a tuple of arguments or a dict of keyword arguments. The model's own weights do not
    change, and if this raises, neither does an earlier calibration.
    """
    root = dynamo.model_of(model)
    for name, weight in root.named_parameters():
        if type(weight) is not nn.Parameter and (kinds.held_by(weight) or subclasses.is_distributed(weight)):
            raise ValueError(
                f"{name!r} is released or sharded; calibrate the whole model while it is in float."
            )
    parsed = parse(options)
    observer = Observer(root, parsed)
    calls = unpadded_calls(root, batches)
    results: dict[int, dict[Reading, Calibration]] = defaultdict(dict)
    with torch.inference_mode(False), torch.no_grad(), evaluating(root), dynamo.borrowed(observer.backend):
        run = torch.compile(root, backend=observer.backend)
        while observer.start_pass():
            stage = f"qcompile: calibrating, pass {observer.passes}"
            for index, call in enumerate(_shown(calls, f"{stage}, running batches")):
                with observer.during_call(index):
                    call.make(run)
            for group in _shown(observer.collected(), f"{stage}, quantizing layers"):
                with torch.autocast(group.device.type, enabled=False):
                    for member, calibration in _quantize(group, parsed):
                        results[id(member.weight)][member.reading] = calibration
    if not results:
        raise ValueError(
            "The batches reached no layer that these options quantize; compile without calibrating, "
            "and qcompile.report(model) gives the reason for each layer."
        )
    for member, reason in observer.excluded():
        results[id(member.weight)].setdefault(member.reading, Calibration(Record("calibrated", None, reason)))
    with store.lock:
        calibrations.keep(root, results)
        uses.forget(root)
    return copy.deepcopy(dict(options or {}))


def _quantize(group: Group, options: Options) -> Iterator[tuple[logical.Member, Calibration]]:
    inputs = group.take_statistics()
    cohorts: dict[Recipe, list[tuple[logical.Member, str | None]]] = defaultdict(list)
    for member, recipe, reason in group.layers.values():
        cohorts[recipe].append((member, reason))
    for recipe, layers in cohorts.items():
        members, cohort = [member for member, _ in layers], object()
        if not inputs.mean_squares.isfinite().all():
            raise ValueError(
                f"The inputs of {members[0].path!r} hold NaN or infinity during calibration; "
                "check the batches and the layers before it."
            )
        weights = logical.worked_out(members, recipe, inputs)
        for (member, reason), weight in zip(layers, weights, strict=True):
            error, total = inputs.squared_error(member.matrix, weight, recipe.scheme.inputs)
            codes = Codes(member.weight, weight) if algorithms.needs_calibration(recipe) else None
            relative = float(error / total) ** 0.5 if total else 0.0
            yield (
                member,
                Calibration(
                    Record("calibrated", recipe, reason, relative, cohort, options.portable()), codes
                ),
            )


def _shown[T](steps: Sequence[T], description: str) -> Iterable[T]:
    log.info("%s: %d", description, len(steps))
    return track(
        steps, description, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    )
