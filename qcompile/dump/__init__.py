"""Shows the stages of a compile: in the log, in `TORCH_TRACE`, and as files if `dump` is set."""

import itertools
import json
import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from torch.fx import Graph, Node

from qcompile import _torch, ir
from qcompile._torch import inductor
from qcompile.dump import page
from qcompile.kernels.target import AttentionKernel
from qcompile.options import Options
from qcompile.plan import Decision
from qcompile.reporting import Report

log = logging.getLogger("qcompile")


class Trace:
    """Collects one graph's stages. With no dump and no `TORCH_TRACE` it only reads the clock."""

    def __init__(self, options: Options, graph: Graph) -> None:
        self._options = options
        self._seconds: dict[str, float] = {}
        self._listings: dict[str, str] = {}
        self._inductor_code: list[str] = []
        self._pieces: Sequence[ir.Piece] = ()
        self._boxes: list[page.Step] = []
        self._show("dynamo", graph)
        self._clock = time.perf_counter()

    def stage(
        self, name: str, graph: Graph | None = None, decisions: Mapping[Node, Decision] | None = None
    ) -> None:
        """Ends the stage `name`, which left `graph` behind."""
        self._seconds[name] = time.perf_counter() - self._clock
        log.debug("%s took %.3f s", name, self._seconds[name], extra={"stage": (name, self._seconds[name])})
        if graph is not None:
            self._show(name, graph, decisions)
        self._clock = time.perf_counter()

    def _show(self, name: str, graph: Graph, decisions: Mapping[Node, Decision] | None = None) -> None:
        _torch.trace_artifact(f"qcompile_{name}", lambda: listing(graph, decisions))
        if self._options.dump:
            self._listings[name] = listing(graph, decisions)

    def cut(self, graph: Graph, pieces: Sequence[ir.Piece]) -> None:
        self._pieces = pieces
        if self._options.dump:
            self._boxes = page.steps(graph, pieces)
        self.stage("cut")

    def inductor_output(self) -> AbstractContextManager[None]:
        return inductor.capturing_output_code(self._inductor_code) if self._options.dump else nullcontext()

    def finish(
        self,
        launches: Sequence[ir.Launch],
        attentions: Sequence[AttentionKernel],
        paths: Mapping[int, str],
        describe: Callable[[], Report],
    ) -> None:
        quantized = len({position for launch in launches for position in launch.positions})
        seconds = sum(self._seconds.values())
        log.info("compiled a graph in %.1f s: %d of %d weights quantized", seconds, quantized, len(paths))
        if self._options.dump is None:
            return
        report = describe()
        stages = {f"{index}_{name}.py": text for index, (name, text) in enumerate(self._listings.items())}
        files = {}
        distinct = {piece.key: piece for piece in reversed(self._pieces)}
        for index, key in enumerate(dict.fromkeys(piece.key for piece in self._pieces)):
            files[f"piece_{index}.py"] = listing(distinct[key].graph())
        sources = {
            key: key[0].sources(key[1]) if key[1] else {}
            for key in {(launch.target, launch.spec): None for launch in launches}
        }
        for generated in (*sources.values(), *(attention.sources() for attention in attentions)):
            files.update(generated)
        files.update({f"inductor_{index}.py": code for index, code in enumerate(self._inductor_code)})
        tables = {"options": self._options.to_dict(), "report": report.to_dict(), "seconds": self._seconds}
        files.update(
            {f"{name}.json": json.dumps(table, indent=2, default=repr) for name, table in tables.items()}
        )

        folder = _numbered_folder(self._options.dump)
        calls = [
            page.Call(
                launch,
                [paths[position] for position in launch.positions],
                list(sources[launch.target, launch.spec]),
            )
            for launch in launches
        ]
        html = page.render(folder.name, self._listings, self._seconds, self._boxes, calls, report, files)
        for name, text in {**stages, **files, "index.html": html}.items():
            (folder / name).write_text(text, encoding="utf-8")
        log.info("dumped it to %s", folder / "index.html")


def listing(graph: Graph, decisions: Mapping[Node, Decision] | None = None) -> str:
    """The graph's code without the clutter, one input to a line so that stages compare well."""
    comments = {
        node.name: f"  # {decision.path!r}: {decision.scheme or 'float'}"
        for node, decision in (decisions or {}).items()
    }
    inputs = [f"    {node.name}," for node in graph.find_nodes(op="placeholder")]
    lines = ["def forward(", *inputs, "):"]
    renamed = {f"    {node.name} = {node.target}" for node in graph.find_nodes(op="placeholder")}
    for line in graph.python_code("self").src.partition("def forward(")[2].splitlines()[1:]:
        line = re.sub(r";  \w+( = \w+)* = None$", "", line.rstrip())
        if line and line not in renamed:
            line = re.sub(
                r"\bqcompile_(?:weights_)?(numerics|gemm|logical|attention)_", r"\1.", line
            ).replace("qcompile_schemes_", "")
            lines.append(line + comments.get(line.split()[0], ""))
    return "\n".join(lines) + "\n"


def _numbered_folder(parent: Path) -> Path:
    """Creating the folder claims its number, so processes can share a directory."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        try:
            (parent / f"{number:03}").mkdir()
        except FileExistsError:
            continue
        break
    return parent / f"{number:03}"
