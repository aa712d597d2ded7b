"""What became of each weight: its scheme, kernels and bytes, or why it stayed in float."""

import io
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor, nn

from qcompile._torch import dynamo
from qcompile.options import covers
from qcompile.plan import Decision, Paths, layer_path
from qcompile.uses import Use, use_of
from qcompile.weights import calibrations, kinds, store

_NOTHING_COMPILED = (
    "Nothing was compiled. Call the compiled model once first; and for generate(), compile in place with "
    "model.compile(backend='qcompile'), as torch.compile(model).generate() runs the original model."
)
_RECOMPILE_LIMIT = (
    "Dynamo reached its recompile limit{where} and runs further variants in float. Find the cause with "
    "TORCH_LOGS=recompiles, or raise torch._dynamo.config.recompile_limit, and call torch.compiler.reset()."
)


@dataclass(frozen=True)
class Layer:
    name: str
    scheme: str | None
    kernels: list[str]
    fused: list[str]
    float_bytes: int
    packed_bytes: int
    reason: str | None
    algorithm: str | None
    error: float | None
    """Of its output, relative to float, as calibration measured it."""


@dataclass(frozen=True, repr=False)
class Report:
    layers: list[Layer]
    attention: dict[str, str]
    """What each attention kernel is for, by its name."""
    other_bytes: int
    """Of vectors and buffers, and of the codes that calibration keeps."""
    notes: list[str]

    @property
    def resident_bytes(self) -> int:
        return self.other_bytes + sum(layer.float_bytes + layer.packed_bytes for layer in self.layers)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "resident_bytes": self.resident_bytes}

    def __repr__(self) -> str:
        console = Console(file=io.StringIO(), width=max(Console().width, 160), color_system=None)
        console.print(self._table())
        lines = [line.rstrip() for line in console.file.getvalue().splitlines()]  # type: ignore[attr-defined]
        quantized = [layer for layer in self.layers if layer.scheme]
        packed = sum(layer.packed_bytes for layer in self.layers)
        unpacked = sum(layer.float_bytes for layer in quantized)
        packed_from = f"{_megabytes(unpacked)} MB packed" if unpacked else "packed"
        total = (
            f"{len(quantized)} of {len(self.layers)} matrices quantized: "
            f"{packed_from} into {_megabytes(packed)} MB. "
            f"Resident, float copies included: {_megabytes(self.resident_bytes)} MB."
        )
        attention = [f"Attention is fused for {kind}." for kind in dict.fromkeys(self.attention.values())]
        return "\n".join([*filter(None, lines), total, *attention, *self.notes])

    def _table(self) -> Table:
        """Layers that differ only in an index share a row."""
        rows: dict[Any, list[Layer]] = {}
        for layer in self.layers:
            pattern = ".".join("*" if part.isdigit() else part for part in layer.name.split("."))
            traits = layer.scheme, layer.algorithm, layer.error, *layer.kernels, *layer.fused, layer.reason
            rows.setdefault((pattern, *traits), []).append(layer)
        errors = ["error"] * any(layer.error is not None for layer in self.layers)
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for title in (
            "layer",
            "count",
            "scheme",
            "algorithm",
            *errors,
            "fused",
            "float MB",
            "packed MB",
            "reason",
        ):
            table.add_column(
                title,
                justify="right" if title.endswith(("MB", "count", "error")) else "left",
                overflow="fold",
            )
        for (pattern, *_), layers in rows.items():
            first = layers[0]
            cells = [
                pattern if len(layers) > 1 else first.name,
                str(len(layers)),
                first.scheme or "float",
                first.algorithm or "",
                *("" if first.error is None else f"{first.error:.2%}" for _ in errors),
                ", ".join(first.fused),
                _megabytes(sum(layer.float_bytes for layer in layers)),
                _megabytes(sum(layer.packed_bytes for layer in layers)),
                first.reason or "",
            ]
            table.add_row(*map(Text, cells))  # as Text, a module's name is never read as markup
        return table


def report(model: nn.Module) -> Report:
    """Describes every matrix weight of `model`, or of the module that it is the compiled form of.

    After calibration, the layers with the largest errors come first.
    """
    root = dynamo.model_of(model)
    paths = Paths(root)
    others = {id(t): t for t in (*root.parameters(), *root.buffers()) if id(t) not in paths.matrices}
    known = [use for parameter in root.parameters() if (use := use_of(parameter))]
    calibrations.follow_replaced_parameters()
    kept = [
        c.codes.nbytes for w in paths.matrices.values() for c in calibrations.all_of(w).values() if c.codes
    ]
    return Report(
        layers=sorted(describe(paths.matrices.values(), paths), key=lambda layer: -(layer.error or 0)),
        attention={name: kind for record in known for name, kind in record.attention.items()},
        other_bytes=sum(kept) + sum(_bytes(t) for t in others.values() if not nn.parameter.is_lazy(t)),
        notes=_notes(known, paths),
    )


def describe(weights: Iterable[Tensor], paths: Paths) -> list[Layer]:
    packed = store.places()
    layers = []
    for weight in weights:
        known, held = use_of(weight), kinds.held_by(weight)
        calibration = next(iter(kinds.records_of(weight).values()), None)
        places = packed.get(id(kinds.anchor(weight)), set()) | ({held.place} if held else set())
        decision = known.decision if known else None
        if calibration and not decision:
            decision = Decision(layer_path("weight"), calibration.recipe, calibration.reason)
        if decision:
            reason = decision.reason
        elif paths.is_table(weight):
            reason = "an embedding table"
        elif known:
            reason = "used, but in no product that qcompile matches"
        else:
            reason = "no compiled graph has used it"
        layers.append(
            Layer(
                name=(paths.of(weight) or [decision.path if decision else layer_path("weight")])[0],
                scheme=str(decision.scheme) if decision and decision.scheme else None,
                kernels=list(dict.fromkeys(chain(*known.kernels.values()))) if known else [],
                fused=list(known.fused) if known else [],
                float_bytes=_bytes(weight),
                packed_bytes=sum(pack.nbytes(slot) for pack, slot in places),
                reason=reason,
                algorithm=decision.recipe.algorithm if decision and decision.recipe else None,
                error=calibration.error if calibration and decision and decision.recipe else None,
            )
        )
    return layers


def _notes(known: list[Use], paths: Paths) -> list[str]:
    if not known:
        return [_NOTHING_COMPILED, *[_RECOMPILE_LIMIT.format(where=" somewhere")] * dynamo.has_given_up()]
    frames = {frame for record in known for frame in record.frames}
    notes = sorted(
        _RECOMPILE_LIMIT.format(where=f" in {f.co_qualname}") for f in frames if dynamo.has_given_up(f)
    )
    # A part that was compiled by itself has paths of its own, which its decisions hold.
    names = [name for weight in paths.matrices.values() for name in paths.of(weight)]
    names += [record.decision.path for record in known if record.decision]
    for glob in dict.fromkeys(glob for record in known for glob in record.options.globs):
        if not any(covers(glob, name) for name in names):
            example = f", such as {names[-1]!r}" if names else ""
            notes.append(
                f"The glob {glob!r} matches no layer; write it for a path in the layer column{example}."
            )
    return notes


def _bytes(tensor: Tensor) -> int:
    """Of this rank's values, or of the tensors within another tool's. A released weight has none."""
    parts = kinds.parts(tensor)
    return (
        0 if kinds.held_by(tensor) else sum(part.numel() * part.element_size() for part in parts or [tensor])
    )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.1f}"
