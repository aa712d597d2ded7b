"""A `torch.compile` backend that runs graphs in float, and gathers statistics of what the layers read.

Statistics can be as large as the weights. So each pass over the batches gathers them for the next few layers
only, and after the first, a call ends as soon as those have seen it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from qcompile import ir
from qcompile._torch import dynamo
from qcompile.algorithms import ALGORITHMS
from qcompile.algorithms.statistics import Statistics
from qcompile.options import Options
from qcompile.passes.cut import legal_cuts
from qcompile.passes.decompose import settle
from qcompile.passes.match import match
from qcompile.passes.normalize import normalize
from qcompile.passes.siblings import sibling_groups
from qcompile.plan import Decision, Paths, decide
from qcompile.reading import Reading
from qcompile.schemes import Recipe
from qcompile.weights.logical import Member

SMALLEST_BUDGET = 1 << 29
_LARGEST_IN_BUDGET = 4
"""A pass holds this many times the largest layer's statistics, or the bytes above if that is more."""

_Key = tuple[int, Reading]
"""A weight's identity, and how it is read."""


class Layer(NamedTuple):
    member: Member
    recipe: Recipe
    reason: str | None


@dataclass(eq=False)
class Group:
    """Layers that read one input, in some graph or other."""

    layers: dict[_Key, Layer]
    last_sights: dict[int, int] = field(default_factory=dict)
    """For each call, how many inputs it had shown when it last showed this one."""
    last_pass: int = 0
    statistics: Statistics | None = None
    is_done: bool = False

    @property
    def needs_gram(self) -> bool:
        return any(ALGORITHMS[layer.recipe.algorithm].feeds_errors_back for layer in self.layers.values())

    @property
    def device(self) -> torch.device:
        return next(iter(self.layers.values())).member.weight.device

    def take_statistics(self) -> Statistics:
        statistics, self.statistics, self.is_done = self.statistics, None, True
        assert statistics is not None
        return statistics


class _SeenEnough(BaseException):
    """Not an `Exception`, which the model might catch."""


class Observer:
    def __init__(self, model: nn.Module, options: Options) -> None:
        self._paths, self._options = Paths(model), options
        self._decisions: dict[tuple[int, ir.Site], tuple[Member, Decision]] = {}
        self._groups: dict[_Key, Group] = {}
        self._budget = SMALLEST_BUDGET
        self.passes = 0
        # Of this pass:
        self._collecting: list[Group] = []
        self._held, self._is_full, self._has_changed = 0, False, True
        # Of this call:
        self._call = self._sights = 0

    def backend(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        graph = normalize(module)
        sites, decompositions = match(graph, inputs)
        settle(decompositions, sites)
        # Ending a call within an autocast region, say, would leave that mode switched on.
        body = [node for node in graph.nodes if node.op != "placeholder"]
        exits = {body[index] for index in legal_cuts(body)}
        for siblings in sibling_groups(graph, dict.fromkeys(sites)):
            first = next(iter(siblings))
            observe = self._observing([sites[node] for node in siblings], may_stop=first in exits)
            with graph.inserting_before(first):
                graph.call_function(observe, (siblings[first].x, [p.weight for p in siblings.values()]))
        return dynamo.as_module(graph, module).forward

    def start_pass(self) -> bool:
        """Whether there is anything left that another pass can find."""
        is_needed = self.passes == 0 or not all(group.is_done for group in self._groups.values())
        is_hopeful, self.passes = self._has_changed, self.passes + 1
        self._collecting, self._held, self._is_full, self._has_changed = [], 0, False, False
        return is_needed and is_hopeful

    @contextmanager
    def during_call(self, index: int) -> Iterator[None]:
        self._call, self._sights = index, 0
        with suppress(_SeenEnough):
            yield

    def collected(self) -> list[Group]:
        return self._collecting

    def excluded(self) -> Iterator[tuple[Member, str | None]]:
        for member, decision in self._decisions.values():
            if self._options.excluding(self._paths.of(member.weight)):
                yield member, decision.reason

    def _observing(self, sites: list[ir.Site], may_stop: bool) -> Callable[[Tensor, list[Tensor]], None]:
        def observe(x: Tensor, weights: list[Tensor]) -> None:
            self._see(sites, x, weights)
            if may_stop and self._has_seen_enough():
                raise _SeenEnough

        return observe

    def _see(self, sites: list[ir.Site], x: Tensor, weights: list[Tensor]) -> None:
        layers = {}
        for site, weight in zip(sites, weights, strict=True):
            if (id(weight), site) not in self._decisions:
                decision = decide(site, weight, self._paths, self._options, has_data=True)
                self._decisions[id(weight), site] = Member(decision.path, weight, site.reading), decision
            member, (_, recipe, reason) = self._decisions[id(weight), site]
            if recipe and type(weight) is nn.Parameter and id(weight) in self._paths.matrices:
                layers[id(weight), site.reading] = Layer(member, recipe, reason)
        if not layers or not x.numel():
            return

        group = self._group_of(layers)
        if group.last_pass < self.passes and not group.is_done:
            self._admit(group, x)
        if group.statistics:
            group.statistics.add(x.reshape(-1, x.shape[-1]))
        self._sights += 1
        if self.passes == 1:
            group.last_sights[self._call] = self._sights

    def _has_seen_enough(self) -> bool:
        sights = (group.last_sights.get(self._call, 0) for group in self._collecting)
        return self.passes > 1 and self._is_full and max(sights, default=0) <= self._sights

    def _group_of(self, layers: dict[_Key, Layer]) -> Group:
        """A weight has one set of codes, so groups that share a weight become one."""
        known = list(dict.fromkeys(self._groups[key] for key in layers if key in self._groups))
        if len(known) == 1 and layers.keys() <= known[0].layers.keys():
            return known[0]
        # What the parts have seen is dropped, and the whole starts afresh in the next pass.
        group = Group(layers, last_pass=self.passes if known else 0)
        for part in known:
            group.layers = part.layers | group.layers
            for call, sights in part.last_sights.items():
                group.last_sights[call] = max(sights, group.last_sights.get(call, 0))
        self._collecting = [other for other in self._collecting if other not in known]
        self._groups.update(dict.fromkeys(group.layers, group))
        self._has_changed = True
        return group

    def _admit(self, group: Group, x: Tensor) -> None:
        size = Statistics.size(x.shape[-1], group.needs_gram)
        self._budget = max(self._budget, _LARGEST_IN_BUDGET * size)
        self._is_full = self._is_full or self._held + size > self._budget
        group.last_pass = self.passes
        if not self._is_full:
            group.statistics = Statistics(x.shape[-1], x.device, group.needs_gram)
            self._collecting.append(group)
            self._held, self._has_changed = self._held + size, True
