"""What became of each weight: its scheme, kernels and bytes, or why it stayed in float."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from types import CodeType
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qcompile import epilogue, ir
from qcompile._torch import dynamo
from qcompile.gemm import GemmSpec
from qcompile.kernels.target import AttentionKernel
from qcompile.options import Options, covers
from qcompile.plan import Decision, Paths, layer_path
from qcompile.reading import Reading
from qcompile.schemes import Recipe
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


@dataclass
class Use:
    """What the graphs did with one matrix under the latest options."""

    options: Options
    decision: Decision | None = None
    kernels: dict[str, Sequence[str]] = field(default_factory=dict)
    """By the key of their spec. A GPU's lists grow as calls with other sizes need other kernels."""
    fused: dict[str, None] = field(default_factory=dict)
    attention: dict[str, str] = field(default_factory=dict)
    families: dict[tuple[tuple[int, Reading], ...], Recipe] = field(default_factory=dict)
    """The siblings that it was packed with: the identity of each one's anchor, and how it is read."""
    frames: set[CodeType] = field(default_factory=set)


_uses = WeakIdKeyDictionary()


def record(
    inputs: Sequence[Any],
    sites: Sequence[ir.Site],
    decisions: Sequence[Decision],
    launches: Iterable[tuple[ir.Launch, Sequence[str]]],
    attentions: Sequence[AttentionKernel],
    options: Options,
    frame: CodeType,
) -> None:
    """Notes what one graph does with the weights among `inputs`."""
    attention = {kernel.name: str(kernel.spec) for kernel in attentions}
    uses, matched = {}, {site.position for site in sites}
    for position, weight in enumerate(inputs):
        if isinstance(weight, nn.Parameter) or position in matched:
            if (use := use_of(weight)) is None or use.options != options:
                use = _uses[kinds.anchor(weight)] = Use(options)
            uses[position] = use
            use.frames.add(frame)
            use.attention.update(attention)
    # A weight that is quantized in any of its uses counts as quantized.
    for site, decision in sorted(
        zip(sites, decisions, strict=True), key=lambda pair: pair[1].scheme is not None
    ):
        if decision.scheme or not uses[site.position].kernels:
            uses[site.position].decision = decision
    for launch, kernels in launches:
        family = tuple(
            zip((id(kinds.anchor(inputs[at])) for at in launch.positions), launch.readings, strict=True)
        )
        for index, position in enumerate(launch.positions):
            uses[position].kernels[launch.spec.key] = kernels
            uses[position].fused.update(dict.fromkeys(fused_into(launch.spec, index)))
            uses[position].families[family] = launch.recipe


def use_of(weight: Tensor) -> Use | None:
    return _uses.get(kinds.anchor(weight))  # type: ignore[no-any-return]


def forget(model: nn.Module) -> None:
    """What the graphs did with its weights no longer holds."""
    for weight in model.parameters():
        _uses.pop(kinds.anchor(weight), None)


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
            reason = "used, but in no op that multiplies by it as a matrix"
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


def fused_into(spec: GemmSpec, weight: int) -> list[str]:
    """Names the work that shares a kernel with the spec's weight of that index."""
    if not spec.outputs:
        return ["lookup"]
    output = next(output for output in spec.outputs if weight in output.weights)
    operands = {epilogue.operand(index): operand.kind for index, operand in enumerate(spec.operands)}
    names = []

    def note(op: str, arguments: list[str]) -> str:
        products = {argument for argument in arguments if argument.startswith("y")}
        if op == "add" and ("vector" in arguments or "matrix" in arguments):
            op = "bias" if "vector" in arguments else "residual"
        names.append("gate" if op == "mul" and len(products) > 1 else op)
        return min(products, default="")

    leaves = {**operands, **{epilogue.product(index): f"y{index}" for index in output.weights}}
    epilogue.fold(output.epilogue, leaves, repr, note)
    others = {"siblings": len(spec.outputs) > 1, "norm": spec.norm is not None, "next quantizer": spec.feeds}
    return list(dict.fromkeys(names + [name for name, is_fused in others.items() if is_fused]))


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
