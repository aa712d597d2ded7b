"""The `torch.compile` entry point, and the callable that it hands back to Dynamo.

Dynamo reuses a graph for every instance of a class and never looks inside a weight. So on each call the
callable finds the packed copies of the weights that it was given, and checks that they are still current.
"""

import copy
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from qcompile import _torch, ir, pipeline, reporting, uses
from qcompile._torch import dynamo, subclasses
from qcompile.dump import Trace
from qcompile.gradients import refuse_gradients_within, refusing_backward
from qcompile.ir import Launch
from qcompile.kernels.cpp.isa import native_isa
from qcompile.kernels.cpp.launch import warm_up
from qcompile.options import parse
from qcompile.plan import Decision, Paths, plan
from qcompile.weights import kinds, store, watch
from qcompile.weights.logical import Member

# `torch.compile` imports this module and then traces for seconds on one core, so another has time to spare.
if not torch.cuda.is_initialized():
    warm_up(native_isa())


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    dynamo.retrace_with_constant_floats(module.graph)
    refuse_gradients_within(module.graph)
    return refusing_backward(module.graph, inputs, CompiledGraph(module, inputs, options, mode))


class _Binding(NamedTuple):
    """How to run the graph for one set of weights."""

    run: Callable[[tuple[Any, ...]], Any]
    is_current: Callable[[Sequence[Any]], bool]
    lifelines: list[weakref.ref[Any]]


class CompiledGraph:
    def __init__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        options: Mapping[str, Any] | None,
        mode: str | None,
        sources: Sequence[str] | None = None,
    ) -> None:
        """`sources` replaces the weights' paths as Dynamo found them, which is for `_variant`."""
        # Dynamo holds the user's dict by reference, so it cannot see that the dict has changed. We can.
        self._given, self._mode = options, mode
        self._options = parse(options, mode)
        self._seen = copy.deepcopy(options)
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._variants: dict[Hashable, Callable[..., Any]] = {}
        self._template = dynamo.as_module(dynamo.copy_graph(module.graph, keep_values=False), module)
        self._code = dynamo.traced_code()
        weakref.finalize(self, store.leave, id(self)).atexit = False

        def decide(sites: list[ir.Site]) -> list[Decision]:
            if sources is not None:
                sites[:] = [site._replace(source=source) for site, source in zip(sites, sources, strict=True)]
            self._sites = sites
            return self._plan(inputs, Paths(_compiled_module()))

        trace = Trace(self._options, module.graph)
        self._program = pipeline.build(
            module, inputs, self._options, decide, partial(self._pack, inputs), trace
        )
        self._built_for = self._identity(self._program.decisions)

        placeholders = list(module.graph.find_nodes(op="placeholder"))
        tables = (i for i, value in enumerate(inputs) if isinstance(value, nn.Parameter) and value.dim() == 2)
        self._matrices = sorted({*tables, *(site.position for site in self._sites)})
        self._pick_matrices = _picker(self._matrices)
        for position in self._matrices:
            dynamo.guard_dtype(placeholders[position])
        dynamo.unguard_insides([placeholders[at] for at in self._matrices if kinds.held_by(inputs[at])])
        self._bind(inputs)
        trace.finish(
            self._program.launches,
            self._program.attentions,
            self._names(self._program.decisions),
            partial(self._report, inputs),
        )

    def __call__(self, *inputs: Any) -> Any:
        if self._given != self._seen:
            self._options, self._seen = parse(self._given, self._mode), copy.deepcopy(self._given)
            self._bindings.clear()
        binding = self._bindings.get(tuple(map(id, self._pick_matrices(inputs))))
        if binding is None or not binding.is_current(inputs):
            del binding  # lets go of the stale packed weights
            binding = self._bind(inputs)
        return binding.run(inputs)

    def _plan(self, inputs: Sequence[Any], paths: Paths) -> list[Decision]:
        return plan(self._sites, [inputs[site.position] for site in self._sites], paths, self._options)

    def _identity(self, decisions: Sequence[Decision]) -> Hashable:
        """All that the compiled code depends on, of what can differ between calls of one graph."""
        options = self._options
        recipes = tuple(decision.recipe for decision in decisions)
        return recipes, options.emulate, options.cuda_graphs, options.dump, repr(options.inductor)

    def _names(self, decisions: Sequence[Decision]) -> dict[int, str]:
        return {site.position: decision.path for site, decision in zip(self._sites, decisions, strict=True)}

    def _report(self, inputs: Sequence[Any]) -> reporting.Report:
        if (root := _compiled_module()) is not None:
            return reporting.report(root)
        weights = [inputs[position] for position in dict.fromkeys(site.position for site in self._sites)]
        return reporting.Report(
            reporting.describe(weights, Paths(None)), attention={}, other_bytes=0, notes=[]
        )

    def _pack(
        self, inputs: Sequence[Any], launches: list[Launch], paths: dict[int, str]
    ) -> list[list[Tensor]]:
        requests = []
        for launch in launches:
            places = zip(launch.positions, launch.readings, strict=True)
            members = [Member(paths[at], inputs[at], reading) for at, reading in places]
            requests.append(store.Request(members, launch.recipe, launch.target))
        return [pack.tensors for pack in store.packed(requests, id(self))]

    def _bind(self, inputs: Sequence[Any]) -> _Binding:
        matrices = self._pick_matrices(inputs)
        key = tuple(map(id, matrices))
        expire = partial(_discard, weakref.ref(self), key)
        with store.lock:
            self._bindings.pop(key, None)
            paths = Paths(_compiled_module())
            decisions = self._plan(inputs, paths)
            identity = self._identity(decisions)
            if identity == self._built_for:
                run, watched = self._with_weights(inputs, decisions, paths)
            else:
                run, watched = partial(_unpacked, self._variant(identity)), []
            lifelines = [weakref.ref(kinds.anchor(matrix), expire) for matrix in matrices]
            binding = self._bindings[key] = _Binding(run, _unchanged(inputs, watched, expire), lifelines)
        return binding

    def _with_weights(
        self, inputs: Sequence[Any], decisions: Sequence[Decision], paths: Paths
    ) -> tuple[Any, list[int]]:
        """The program with these weights' packed copies filled in, and the positions to watch."""
        program = self._program
        extras = [
            tensor
            for tensors in self._pack(inputs, program.launches, self._names(decisions))
            for tensor in tensors
        ]
        uses.record(
            inputs,
            self._sites,
            decisions,
            zip(program.launches, program.kernels, strict=True),
            program.attentions,
            self._options,
            self._code,
        )
        watched = {position for launch in program.launches for position in launch.positions}

        # Inductor asks for a writable pointer even to read, which would look like a change on every call.
        slots = [*program.kept, *range(len(inputs), len(inputs) + len(extras))]
        storages = {_torch.storage_id(part) for position in watched for part in kinds.parts(inputs[position])}
        for slot, position in enumerate(program.kept):
            tensor = inputs[position]
            if not (
                isinstance(tensor, nn.Parameter)
                and kinds.has_floats(tensor)
                and position in program.only_read
            ):
                continue
            values = subclasses.local(tensor)
            if (_torch.storage_id(values) in storages or paths.is_tied(tensor)) and watch.begin(values):
                watched.add(position)
                slots[slot] = len(inputs) + len(extras)
                extras.append(subclasses.with_local(tensor, _torch.borrow(values)))
        return partial(_with_extras, program.run, _picker(slots), tuple(extras)), sorted(watched)

    def _variant(self, identity: Hashable) -> Callable[..., Any]:
        """The same graph under other schemes. Tracing it again gives it the shape guards that it needs."""
        if identity not in self._variants:
            given, mode, sources = self._seen, self._mode, [site.source for site in self._sites]

            def qcompile(module: GraphModule, inputs: Sequence[Any]) -> CompiledGraph:
                return CompiledGraph(module, inputs, given, mode, sources)

            graph = GraphModule(self._template, dynamo.copy_graph(self._template.graph))
            graph.meta["qcompile_variant"] = True
            for node in list(filter(dynamo.sets_grad_mode, graph.graph.nodes)):
                graph.graph.erase_node(node)
            graph.recompile()
            self._variants[identity] = torch.compile(graph.forward, backend=qcompile, fullgraph=True)
        return self._variants[identity]


def _compiled_module() -> nn.Module | None:
    """The module that the user gave to `torch.compile`, also after a graph break; None for a function."""
    for function in dynamo.compiled_callables():
        module = dynamo.module_behind(function)
        if not (isinstance(module, GraphModule) and "qcompile_variant" in module.meta):
            return module
    return None


def _unchanged(
    inputs: Sequence[Any], watched: list[int], expire: Callable[[], object]
) -> Callable[[Sequence[Any]], bool]:
    """The check that runs on every call: whether the weights at those positions still have their values."""
    plain = _picker([at for at in watched if type(inputs[at]) is nn.Parameter])
    released = _picker([at for at in watched if kinds.held_by(inputs[at])])
    others = _picker(
        [at for at in watched if type(inputs[at]) is not nn.Parameter and not kinds.held_by(inputs[at])]
    )
    record = attrgetter("held.record")

    def parts(given: Sequence[Any]) -> list[Tensor]:
        return [*plain(given), *(part for weight in others(given) for part in kinds.parts(weight))]

    snapshot, records = watch.Snapshot(parts(inputs), expire), list(map(record, released(inputs)))
    return lambda given: snapshot.holds(parts(given)) and list(map(record, released(given))) == records


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Like `itemgetter`, which is the fastest way there is, but it always gives a sequence."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _with_extras(
    run: Callable[..., Any], pick: Any, extras: tuple[Tensor, ...], inputs: tuple[Any, ...]
) -> Any:
    return run(*pick(inputs + extras))


def _unpacked(run: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    return run(*inputs)


def _discard(graph: weakref.ref[CompiledGraph], key: tuple[int, ...], *_: Any) -> None:
    if (alive := graph()) is not None:
        alive._bindings.pop(key, None)
