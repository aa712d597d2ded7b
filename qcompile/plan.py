"""Decides each layer's recipe from its path, its shape, the options and its record."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from qcompile import algorithms, ir
from qcompile.kernels import target_for
from qcompile.kernels.target import Target
from qcompile.options import INPUT_OPTIONS, Choices, Options, covers
from qcompile.reading import experts
from qcompile.recipes import choices_of, resolve
from qcompile.schemes import HEAD, Recipe, Scheme
from qcompile.weights import calibrations, kinds
from qcompile.weights.foreign import IMPORTED
from qcompile.weights.records import Record

_NARROWEST, _FEWEST_WEIGHTS = 128, 65536
"""Routers, LoRA branches and classifiers fall below these: they save little and break easily."""
_HEAD_RATIO = 8
_OVERRIDE = "a rule that names it without a wildcard overrides this"
_TABLES = (nn.Embedding, nn.EmbeddingBag)


class Decision(NamedTuple):
    path: str
    recipe: Recipe | None
    reason: str | None = None

    @property
    def scheme(self) -> Scheme | None:
        return self.recipe.scheme if self.recipe else None


class Paths:
    """The paths of a module's matrices, by identity. A weight that modules share has several."""

    def __init__(self, root: nn.Module | None) -> None:
        self.matrices: dict[int, Tensor] = {}
        self._as_layer: dict[int, list[str]] = defaultdict(list)
        self._as_table: dict[int, list[str]] = defaultdict(list)
        # A part that `qcompile.hf` compiles by itself goes by its path in the whole model.
        start = getattr(root, "qcompile_path", "")
        for prefix, module in (
            root.named_modules(prefix=start, remove_duplicate=False) if root is not None else ()
        ):
            for name, weight in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
                if not nn.parameter.is_lazy(weight) and weight.dim() >= 2:
                    self.matrices[id(weight)] = weight
                    paths = self._as_table if isinstance(module, _TABLES) else self._as_layer
                    paths[id(weight)].append(layer_path(name))

    def of(self, weight: Tensor) -> list[str]:
        """A tied head goes by its own name, not by the embedding's."""
        return self._as_layer.get(id(weight)) or self._as_table.get(id(weight), [])

    def is_table(self, weight: Tensor) -> bool:
        return id(weight) in self._as_table

    def is_tied(self, weight: Tensor) -> bool:
        return self.is_table(weight) and id(weight) in self._as_layer


def layer_path(parameter: str) -> str:
    """A weight goes by its module's path, and a matrix under any other name by its own."""
    # A block that was compiled by itself sits inside a wrapper that users do not think of.
    return parameter.replace("_orig_mod.", "").removesuffix(".weight")


def plan(
    sites: Sequence[ir.Site],
    weights: Sequence[Tensor],
    paths: Paths,
    options: Options,
) -> list[Decision]:
    calibrations.follow_replaced_parameters()
    cohorts: dict[object, int] = {}
    decisions = []
    for site, weight in zip(sites, weights, strict=True):
        record = kinds.record_of(weight, site.reading)
        path, recipe, reason = decide(site, weight, paths, options, record)
        if recipe and (algorithms.needs_calibration(recipe) or not kinds.has_floats(weight)):
            if record is None:
                raise ValueError(
                    f"{path!r} is not calibrated, as mode='static' and the algorithms awq, gptq and "
                    "smoothquant need; call qcompile.calibrate(model, batches, options) with batches that "
                    "reach it, or exclude it."
                )
            recipe = recipe._replace(cohort=cohorts.setdefault(record.cohort, len(cohorts)))
        decisions.append(Decision(path, recipe, reason))
    return decisions


def decide(
    site: ir.Site,
    weight: Tensor,
    paths: Paths,
    options: Options,
    record: Record | None = None,
    has_data: bool = False,
) -> Decision:
    names = paths.of(weight) or [layer_path(site.source)]
    path = names[0]
    if glob := options.excluding(names):
        if kinds.held_by(weight):
            raise ValueError(
                f"{path!r} is excluded by {glob!r}, but was released and has no float weight; drop that glob."
            )
        return Decision(path, None, f"excluded by {glob!r}")
    if obstacle := site.obstacle or kinds.obstacle(weight, site.reading):
        return Decision(path, None, obstacle)

    rule = next((rule for rule in options.rules if any(covers(rule.glob, name) for name in names)), None)
    choices = rule.choices if rule else options.choices
    target = target_for(weight.device, options.emulate)
    if target.is_gpu and experts(site.reading):
        return Decision(path, None, "there are no GPU kernels for a stack of experts")
    is_singled_out = rule is not None and any(map(rule.singles_out, names))
    if record and (record.was_chosen or is_singled_out):
        decision = _as_recorded(path, record, choices, is_singled_out, target)
    elif record and not kinds.has_floats(weight):
        return Decision(path, record.recipe, record.reason)
    elif not is_singled_out and (min(site.n, site.k) < _NARROWEST or site.n * site.k < _FEWEST_WEIGHTS):
        return Decision(path, None, f"too small to be worth the error; {_OVERRIDE}")
    elif not is_singled_out and _is_head(site, weight, paths):
        return Decision(path, Recipe(HEAD), f"an output head, which needs a finer scheme; {_OVERRIDE}")
    else:
        recipe = resolve(choices, is_gpu=target.is_gpu, has_fp8=target.has_fp8, has_data=has_data)
        decision = Decision(path, recipe, f"by the rule for {rule.glob!r}" if rule else None)

    for option, format in zip(("weights", "activations"), decision.scheme or (), strict=False):
        if format and format.dtype == "fp8" and not target.has_fp8:
            raise ValueError(
                f"This GPU has no fp8 units (they come with sm_89); use {option}='int8' instead."
            )
    return decision


def _is_head(site: ir.Site, weight: Tensor, paths: Paths) -> bool:
    is_wide_and_last = site.is_last and site.n >= _HEAD_RATIO * site.k and not experts(site.reading)
    return site.is_embedded or paths.is_table(weight) or is_wide_and_last


def _as_recorded(
    path: str, record: Record, choices: Choices, is_singled_out: bool, target: Target
) -> Decision:
    recipe = record.recipe
    if recipe is None and not is_singled_out:
        return Decision(path, None, f"{record.reason} when it was {record.origin}")
    # Another tool's codes do not depend on how the inputs are rounded at run time.
    wants_inputs = choices.get("mode") == "dynamic" or any(key in choices for key in INPUT_OPTIONS)
    if (
        recipe
        and recipe.algorithm == IMPORTED
        and not recipe.scheme.inputs
        and wants_inputs
        and choices.get("mode") != "static"
    ):
        weights = recipe.scheme.weights
        inputs = resolve(
            {**choices, "weights": weights.dtype}, is_gpu=target.is_gpu, has_fp8=target.has_fp8
        ).scheme.inputs
        if inputs and weights.dtype in ("int4", inputs.dtype):
            recipe = recipe._replace(scheme=Scheme(weights, inputs))
    kept = choices_of(recipe) if recipe else {}
    for key, value in choices.items():
        if value != "auto" and (key not in kept or kept[key] != value):
            state = f"as {recipe.scheme} by {recipe.algorithm}" if recipe else "to stay in float"
            again = (
                "call qcompile.calibrate again"
                if record.origin == "calibrated"
                else "start from the float model"
            )
            raise ValueError(
                f"{path!r} was {record.origin} {state}, which {key}={value!r} contradicts; "
                f"drop that option, or {again} with it."
            )
    return Decision(path, recipe, record.reason)
