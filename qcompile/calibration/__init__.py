"""`qcompile.calibrate`: runs the float model on some batches, and quantizes from what each layer saw."""

import copy
import logging
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from qcompile import algorithms, reporting
from qcompile._torch import dynamo
from qcompile.calibration.batches import unpadded_calls
from qcompile.calibration.observer import Group, Observer
from qcompile.options import parse
from qcompile.schemes import Recipe
from qcompile.weights import calibrations, logical, store
from qcompile.weights.calibrations import Calibration, Codes

T = TypeVar("T")

log = logging.getLogger("qcompile")


def calibrate(
    model: nn.Module, batches: Iterable[Any], options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Quantizes the model's weights for inputs like `batches`, and returns the options to compile with.

    A batch is a tensor, a tuple of arguments or a dict of keyword arguments. The model's own weights do not
    change, and if this raises, neither does an earlier calibration.
    """
    root = dynamo.model_of(model)
    observer = Observer(root, parse(options))
    calls = unpadded_calls(root, batches)
    results: dict[int, dict[bool, Calibration]] = defaultdict(dict)
    with torch.inference_mode(False), torch.no_grad(), _evaluating(root), dynamo.borrowed(observer.backend):
        run = torch.compile(root, backend=observer.backend)
        while observer.start_pass():
            stage = f"qcompile: calibrating, pass {observer.passes}"
            for index, call in enumerate(_shown(calls, f"{stage}, running batches")):
                with observer.during_call(index):
                    call.make(run)
            for group in _shown(observer.collected(), f"{stage}, quantizing layers"):
                with torch.autocast(group.device.type, enabled=False):
                    for member, calibration in _quantize(group):
                        results[id(member.weight)][member.transposed] = calibration
    if not results:
        raise ValueError(
            "The batches reached no layer that these options quantize; compile without calibrating, "
            "and qcompile.report(model) gives the reason for each layer."
        )
    for member, reason in observer.excluded():
        results[id(member.weight)].setdefault(member.transposed, Calibration(None, reason))
    with store.lock:
        calibrations.keep(root, results)
        reporting.forget(root)
    return copy.deepcopy(dict(options or {}))


def _quantize(group: Group) -> Iterator[tuple[logical.Member, Calibration]]:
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
        weights = logical.checked(members, algorithms.quantize([m.matrix for m in members], recipe, inputs))
        for (member, reason), weight in zip(layers, weights, strict=True):
            error, total = inputs.squared_error(member.matrix, weight, recipe.scheme.inputs)
            codes = Codes(member.weight, weight) if algorithms.needs_calibration(recipe) else None
            yield (
                member,
                Calibration(recipe, reason, float(error / total) ** 0.5 if total else 0.0, codes, cohort),
            )


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """In training mode, dropout would distort the inputs and batch norms would learn from them."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _shown(steps: Sequence[T], description: str) -> Iterable[T]:
    log.info("%s: %d", description, len(steps))
    return track(
        steps, description, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    )
