"""The dump's `index.html`: one file with no script and no outside resource."""

import difflib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import NamedTuple

import jinja2
from torch.fx import Graph, Node

from qcompile import ir
from qcompile.reporting import Report
from qcompile.uses import fused_into

_CONTEXT_LINES = 2


class Call(NamedTuple):
    launch: ir.Launch
    layers: list[str]
    files: list[str]

    @property
    def title(self) -> str:
        """The layers, with the path that siblings share written once."""
        parent = self.layers[0].rpartition(".")[0] + "."
        return ", ".join([self.layers[0], *(layer.removeprefix(parent) for layer in self.layers[1:])])

    @property
    def fused(self) -> list[str]:
        names = (name for index in range(len(self.layers)) for name in fused_into(self.launch.spec, index))
        return list(dict.fromkeys(names))


@dataclass
class Step:
    """A box of the picture: one kernel call, or the run of ops that Inductor gets between two."""

    piece: int
    repeats: int
    launch: int | None
    ops: Counter[str] = field(default_factory=Counter)
    reads: set[int] = field(default_factory=set)


def steps(graph: Graph, pieces: Sequence[ir.Piece]) -> list[Step]:
    """The lowered graph with each run of equal pieces folded into its first."""
    body = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    runs: list[list[ir.Piece]] = []
    for piece in pieces or [ir.Piece(body, [], [], None)]:
        if runs and runs[-1][0].key == piece.key:
            runs[-1].append(piece)
        else:
            runs.append([piece])

    boxes: list[Step] = []
    box_of: dict[Node, int] = {}
    for number, run in enumerate(runs):
        for node in run[0].nodes:
            sources = {box_of[source] for source in node.all_input_nodes if source in box_of}
            name, launch = ir.op_name(node) or node.name, node.meta.get("launch")
            if "kernel" in node.meta:
                name = "qcompile attention"
            elif launch is None and "pure" in node.meta:  # the glue around a kernel call
                box_of.update({node: max(sources)} if sources else {})
                continue
            if launch is not None or not boxes or boxes[-1].launch is not None or boxes[-1].piece != number:
                boxes.append(Step(number, len(run), launch))
            box_of[node] = len(boxes) - 1
            boxes[-1].ops[name] += 1
            boxes[-1].reads |= sources - {len(boxes) - 1}
        for piece in run[1:]:
            box_of.update(
                {
                    node: box_of[twin]
                    for node, twin in zip(piece.nodes, run[0].nodes, strict=True)
                    if twin in box_of
                }
            )
    return boxes


def render(
    title: str,
    listings: Mapping[str, str],
    seconds: Mapping[str, float],
    boxes: Sequence[Step],
    calls: Sequence[Call],
    report: Report,
    files: Mapping[str, str],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["file_uri"] = lambda path: Path(path).absolute().as_uri()
    changes = [
        (before, after, list(_side_by_side(listings[before], listings[after])))
        for before, after in pairwise(listings)
    ]
    return environment.get_template("index.html.jinja").render(
        title=title,
        seconds=seconds,
        boxes=boxes,
        calls=calls,
        call_of={layer: call for call in calls for layer in call.layers},
        report=report,
        changes=changes,
        files=files,
    )


def _side_by_side(before: str, after: str) -> Iterator[tuple[str, str | None, str | None]]:
    """Rows of (kind, left, right), with long unchanged stretches left out."""
    left, right = before.splitlines(), after.splitlines()
    for group in difflib.SequenceMatcher(None, left, right).get_grouped_opcodes(_CONTEXT_LINES):
        yield "gap", None, None
        for kind, i, i_end, j, j_end in group:
            for old, new in zip_longest(left[i:i_end], right[j:j_end]):
                yield "same" if kind == "equal" else "changed", old, new
