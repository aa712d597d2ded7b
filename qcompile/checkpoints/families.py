"""Finds which of a model's weights are quantized, how, and with which siblings."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from qcompile import algorithms, ir, uses
from qcompile._torch import dynamo, subclasses
from qcompile.calibration.batches import as_call, evaluating
from qcompile.kernels import target_for
from qcompile.options import Options, parse
from qcompile.passes.match import match
from qcompile.passes.normalize import normalize
from qcompile.passes.quantize import families as families_in
from qcompile.plan import Paths, plan
from qcompile.reading import Reading, is_whole
from qcompile.schemes import Recipe
from qcompile.weights import calibrations, kinds, store
from qcompile.weights.logical import Member
from qcompile.weights.records import Record


class Untraced(ValueError):
    """There are no inputs to trace the model with."""


class Kin(NamedTuple):
    """A weight by its names, which do not keep it alive."""

    names: list[str]
    path: str
    shape: tuple[int, ...]
    reading: Reading
    record: Record


class Family(NamedTuple):
    members: list[Kin]
    recipe: Recipe

    def request(self, model: nn.Module) -> store.Request:
        members = [Member(kin.path, model.get_parameter(kin.names[0]), kin.reading) for kin in self.members]
        return store.Request(members, self.recipe, target_for(members[0].weight.device, None))


class Plan(NamedTuple):
    families: list[Family]
    in_float: dict[str, str]
    """By a weight's name, why it is to stay in float whatever later options say."""


class _Sighting(NamedTuple):
    weights: list[tuple[Tensor, Reading]]
    recipe: Recipe
    reasons: list[str | None]
    options: Mapping[str, Any]


def names_by_weight(model: nn.Module) -> dict[int, list[str]]:
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[id(weight)].append(name)
    return names


def find(
    model: nn.Module,
    options: Mapping[str, Any] | None,
    example: Any,
    may_trace: bool = True,
) -> Plan:
    """From a trace of `example` if there is one, or else from what compiling, calibrating or loading left."""
    calibrations.follow_replaced_parameters()
    weights, parsed = list(model.parameters()), parse(options)
    for name, weight in model.named_parameters():
        if subclasses.is_distributed(weight):
            raise ValueError(
                f"{name!r} is sharded; a sharded model can be compiled, but not released or saved."
            )
    known = [use for weight in weights if (use := uses.use_of(weight))]
    sightings = [] if example is not None else [*_compiled(weights), *_recorded(weights)]
    if not sightings and not may_trace:
        raise ValueError(
            "Nothing in the model is quantized yet; release it, calibrate it, or compile and call it first."
        )
    if (
        example is not None
        or not sightings
        or (options and any(s.options != parsed.portable() for s in sightings))
    ):
        example = example_for(model) if example is None else example
        sightings = _traced(model, parsed, example) + _recorded(weights)
    elif known and not options:
        parsed = known[0].options
    found = _families(model, sightings)
    return Plan(found, _in_float(model, parsed, found))


def example_for(model: Any) -> dict[str, Tensor]:
    """A transformers model tells what it takes."""
    config, name = getattr(model, "config", None), getattr(model, "main_input_name", None)
    shapes: dict[str | None, Callable[[Any], tuple[int, ...]]] = {
        "input_ids": lambda config: (1, 2),
        "input_values": lambda config: (1, 16000),
        "input_features": lambda config: (1, config.num_mel_bins, 2 * config.max_source_positions),
        "pixel_values": lambda config: (
            1,
            config.num_channels,
            *torch.tensor(config.image_size, device="cpu").expand(2).tolist(),
        ),
    }
    try:
        shape = shapes[name](config)
    except (KeyError, AttributeError):
        raise Untraced(
            "qcompile has to see the model run to find its layers; compile it with these options and call it "
            "first, or give qcompile.release some example_inputs."
        ) from None
    example = {
        str(name): torch.ones(
            shape, dtype=torch.long if name == "input_ids" else model.dtype, device=model.device
        )
    }
    if getattr(config, "is_encoder_decoder", False):
        example["decoder_input_ids"] = torch.ones((1, 2), dtype=torch.long, device=model.device)
    return example


def _traced(model: nn.Module, options: Options, example: Any) -> list[_Sighting]:
    paths, sightings = Paths(model), []

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        graph = normalize(module)
        sites, _ = match(graph, inputs)
        weights = [inputs[site.position] for site in sites.values()]
        decisions = dict(zip(sites, plan(list(sites.values()), weights, paths, options), strict=True))
        for family in families_in(graph, {node: d.recipe for node, d in decisions.items() if d.recipe}):
            members = [(inputs[sites[node].position], sites[node].reading) for node in family]
            recipe: Any = decisions[next(iter(family))].recipe
            sightings.append(
                _Sighting(members, recipe, [decisions[n].reason for n in family], options.portable())
            )
        # Nothing is computed. After a graph break the model goes on with zeros.
        results: Any = map_aggregate(module.graph.output_node().args[0], lambda node: _zeros(ir.value(node)))
        return lambda *_: results

    with torch.no_grad(), evaluating(model), dynamo.borrowed(backend):
        as_call(model, example, "example_inputs").make(torch.compile(model, backend=backend, dynamic=False))
    return sightings


def _zeros(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    with dynamo.real_tensors():
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device)


def _compiled(weights: list[nn.Parameter]) -> list[_Sighting]:
    by_anchor = {id(kinds.anchor(weight)): weight for weight in weights}
    sightings = {}
    for use in filter(None, map(uses.use_of, weights)):
        for family, recipe in use.families.items():
            members: Any = [(by_anchor.get(anchor), reading) for anchor, reading in family]
            others: Any = [weight is not None and uses.use_of(weight) for weight, _ in members]
            if all(other and family in other.families for other in others):
                reasons = [other.decision.reason for other in others]
                sightings[family] = _Sighting(members, recipe, reasons, use.options.portable())
    return sorted(sightings.values(), key=lambda sighting: -len(sighting.weights))


def _recorded(weights: list[nn.Parameter]) -> list[_Sighting]:
    sightings: dict[Hashable, _Sighting] = {}
    for weight, reading, record in (
        (w, *pair) for w in weights if w.dim() >= 2 for pair in kinds.records_of(w).items()
    ):
        if record.recipe:
            held = kinds.held_by(weight)
            key = held.place.pack if held else record.cohort if kinds.has_floats(weight) else id(weight)
            sighting = sightings.setdefault(
                (key, record.recipe), _Sighting([], record.recipe, [], record.options)
            )
            sighting.weights.append((weight, reading))
            sighting.reasons.append(record.reason)
    return list(sightings.values())


def _families(model: nn.Module, sightings: list[_Sighting]) -> list[Family]:
    """A weight has one set of codes. One that is read in two ways, or only in part, keeps its floats."""
    names, paths, families = names_by_weight(model), Paths(model), []
    ways = defaultdict(set)
    for weight, reading in (member for sighting in sightings for member in sighting.weights):
        ways[id(weight)].add(reading)
    for weights, recipe, reasons, options in sightings:
        members = []
        for (weight, reading), reason in zip(weights, reasons, strict=True):
            if id(weight) in names and len(ways.pop(id(weight), ())) == 1 and is_whole(weight.shape, reading):
                old = kinds.record_of(weight, reading)
                record = Record(
                    "released",
                    recipe._replace(cohort=None),
                    reason,
                    old.error if old else None,
                    None,
                    options or (old.options if old else {}),
                )
                members.append(
                    Kin(names[id(weight)], paths.of(weight)[0], tuple(weight.shape), reading, record)
                )
        families += [Family(members, recipe._replace(cohort=None))] * bool(members)
    return families


def _in_float(model: nn.Module, options: Options, families: list[Family]) -> dict[str, str]:
    paths, reasons = Paths(model), {}
    with_codes = {kin.names[0] for family in families for kin in family.members}
    for name, weight in model.named_parameters():
        records = [calibration.record for calibration in calibrations.all_of(weight).values()]
        if record := next((record for record in records if not record.recipe), None):
            reasons[name] = str(record.reason)
        elif glob := options.excluding(paths.of(weight)):
            reasons[name] = f"excluded by {glob!r}"
        elif name not in with_codes and any(
            r.recipe and algorithms.needs_calibration(r.recipe) for r in records
        ):
            reasons[name] = "its calibration, being for several matrices, could not be kept"
    return reasons
