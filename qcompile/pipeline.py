"""From Dynamo's graph to compiled code: the passes, in order."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, GraphModule

from qcompile import ir, patterns
from qcompile._torch import dynamo, inductor
from qcompile._torch.replay import replaying
from qcompile.dump import Trace
from qcompile.gemm import GemmSpec
from qcompile.ir import Launch
from qcompile.kernels import target_for
from qcompile.kernels.target import AttentionKernel, Target
from qcompile.options import Options
from qcompile.passes.attention import fuse_attention
from qcompile.passes.counters import split_off_counters
from qcompile.passes.cut import cut, stitch
from qcompile.passes.decompose import settle
from qcompile.passes.fuse import fuse
from qcompile.passes.lower import find_attentions, find_launches, lower
from qcompile.passes.match import match
from qcompile.passes.narrow import narrow
from qcompile.passes.normalize import normalize
from qcompile.passes.producers import fuse_producers
from qcompile.passes.quantize import insert_quantize_dequantize
from qcompile.passes.widen import widen
from qcompile.plan import Decision


class Program(NamedTuple):
    """`run` takes Dynamo's inputs at the positions `kept`, then each launch's packed tensors."""

    run: Callable[..., Any]
    kept: list[int]
    launches: list[Launch]
    kernels: list[list[str]]
    attentions: list[AttentionKernel]
    decisions: list[Decision]
    only_read: set[int]
    """Positions of the kept inputs that the program neither writes to nor hands back a view of."""


def build(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    decide: Callable[[list[ir.Site]], list[Decision]],
    pack: Callable[[list[Launch], dict[int, str]], list[list[Tensor]]],
    trace: Trace,
) -> Program:
    graph = normalize(module)
    narrow(graph)
    trace.stage("normalize", graph)

    sites, decompositions = match(graph, inputs)
    decisions = dict(zip(sites, decide(list(sites.values())), strict=True))
    recipes = {node: decision.recipe for node, decision in decisions.items() if decision.recipe}
    settle(decompositions, recipes)
    only_read = _only_read(graph)
    trace.stage("match", graph, decisions)

    insert_quantize_dequantize(graph, recipes)
    trace.stage("quantize", graph)

    targets = partial(target_for, emulate=options.emulate)
    fuse(graph)
    fuse_producers(graph, targets)
    fuse_attention(graph, targets)
    widen(graph)
    trace.stage("fuse", graph)

    launches = find_launches(graph, targets)
    paths = {sites[node].position: decision.path for node, decision in decisions.items()}
    packed = pack(list(launches.values()), paths)
    trace.stage("pack")

    # Kernels build in the background from here on. Any earlier, they would stall the threads that pack.
    kernels = _prepare(list(launches.values()))
    attentions = list(dict.fromkeys(find_attentions(graph).values()))
    for attention in attentions:
        attention.start_building()
    trace.stage("generate")

    kept = lower(graph, launches, packed)
    trace.stage("lower", graph)

    examples = [
        *(inputs[position] for position in kept),
        *(tensor for tensors in packed for tensor in tensors),
    ]
    counters = split_off_counters(graph)
    examples = [examples[position] for position in counters.kept]
    run = counters.around(_compile(graph, module, examples, options, list(launches.values()), trace))
    trace.stage("inductor")
    return Program(
        run, kept, list(launches.values()), kernels, attentions, list(decisions.values()), only_read
    )


def _prepare(launches: list[Launch]) -> list[list[str]]:
    """Returns the names of each launch's kernels."""
    together: dict[tuple[Target, int | None], list[GemmSpec]] = defaultdict(list)
    for launch in launches:
        together[launch.target, launch.rows] += [launch.spec] if launch.spec else []
    for (target, rows), specs in together.items():
        target.prepare(specs, rows)
    return [launch.target.kernel_names(launch.spec) if launch.spec else [] for launch in launches]


def _compile(
    graph: Graph,
    like: GraphModule,
    examples: list[Any],
    options: Options,
    launches: list[Launch],
    trace: Trace,
) -> Callable[..., Any]:
    tag = " ".join([_source_digest(), *sorted({launch.target.name for launch in launches})])
    settings = {**options.inductor, "triton.cudagraphs": options.cuda_graphs}

    # A CUDA graph is tied to addresses, so layers could not share one.
    pieces = [] if options.cuda_graphs else cut(graph)
    trace.cut(graph, pieces)
    if not pieces:
        with trace.inductor_output():
            whole = inductor.compile_module(
                dynamo.as_module(graph, like, with_sources=True), examples, settings, tag
            )
        return replaying(itemgetter(0), [whole], examples)

    compiled: dict[Hashable, Any] = {}
    for piece in pieces:
        if piece.key not in compiled:
            inputs = [dynamo.example_input(ir.value(node)) for node in piece.inputs]
            with trace.inductor_output():
                compiled[piece.key] = inductor.compile_module(
                    dynamo.as_module(piece.graph(), like), inputs, settings, tag
                )
    return replaying(stitch(graph, pieces), list(compiled.values()), examples)


def _only_read(graph: Graph) -> set[int]:
    storages = ir.written_storages(graph.nodes).union(*map(ir.storages, graph.output_node().all_input_nodes))
    return {
        i for i, node in enumerate(graph.find_nodes(op="placeholder")) if not ir.storages(node) & storages
    }


@cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    roots = Path(__file__).parent, Path(patterns.__file__).parent  # one within the other, but for a checkout
    for path in sorted({path for root in roots for path in root.rglob("*")}):
        if path.suffix in (".py", ".jinja", ".h", ".json"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
