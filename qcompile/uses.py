"""What the compiled graphs have done with each weight. Reports and `release` read it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qcompile import epilogue, ir
from qcompile.gemm import GemmSpec
from qcompile.kernels.target import AttentionKernel
from qcompile.options import Options
from qcompile.plan import Decision
from qcompile.reading import Reading
from qcompile.schemes import Recipe
from qcompile.weights import kinds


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
            uses[position].kernels[launch.spec.key if launch.spec else "lookup"] = kernels
            uses[position].fused.update(dict.fromkeys(fused_into(launch.spec, index)))
            uses[position].families[family] = launch.recipe


def use_of(weight: Tensor) -> Use | None:
    return _uses.get(kinds.anchor(weight))  # type: ignore[no-any-return]


def forget(model: nn.Module) -> None:
    """What the graphs did with its weights no longer holds."""
    for weight in model.parameters():
        _uses.pop(kinds.anchor(weight), None)


def fused_into(spec: GemmSpec | None, weight: int) -> list[str]:
    """Names the work that shares a kernel with the spec's weight of that index."""
    if spec is None:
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
