"""Decides each layer's scheme from its path, its shape and the options."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from qcompile import ir
from qcompile.kernels import target_for
from qcompile.options import Options, covers, resolve
from qcompile.schemes import HEAD, Scheme

_NARROWEST, _FEWEST_WEIGHTS = 128, 65536
"""Routers, LoRA branches and classifiers fall below these: they save little and break easily."""
_HEAD_RATIO = 8
_OVERRIDE = "a rule that names it without a wildcard overrides this"
_TABLES = (nn.Embedding, nn.EmbeddingBag)


class Decision(NamedTuple):
    path: str
    scheme: Scheme | None
    reason: str | None = None


class Paths:
    """The paths of a module's matrices, by identity. A weight that modules share has several."""

    def __init__(self, root: nn.Module | None) -> None:
        self.matrices: dict[int, Tensor] = {}
        self._as_layer: dict[int, list[str]] = defaultdict(list)
        self._as_table: dict[int, list[str]] = defaultdict(list)
        for prefix, module in root.named_modules(remove_duplicate=False) if root is not None else ():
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
    sites: Sequence[ir.Site], weights: Sequence[Tensor], paths: Paths, options: Options
) -> list[Decision]:
    return [_decide(site, weight, paths, options) for site, weight in zip(sites, weights, strict=True)]


def _decide(site: ir.Site, weight: Tensor, paths: Paths, options: Options) -> Decision:
    names = paths.of(weight) or [layer_path(site.source)]
    path = names[0]
    for glob in options.exclude:
        if any(covers(glob, name) for name in names):
            return Decision(path, None, f"excluded by {glob!r}")
    if site.obstacle:
        return Decision(path, None, site.obstacle)

    rule = next((rule for rule in options.rules if any(covers(rule.glob, name) for name in names)), None)
    if rule is None or not any(map(rule.singles_out, names)):
        if min(site.n, site.k) < _NARROWEST or site.n * site.k < _FEWEST_WEIGHTS:
            return Decision(path, None, f"too small to be worth the error; {_OVERRIDE}")
        if site.is_embedded or paths.is_table(weight) or (site.is_last and site.n >= _HEAD_RATIO * site.k):
            return Decision(path, HEAD, f"an output head, which needs a finer scheme; {_OVERRIDE}")

    target = target_for(weight.device, options.emulate)
    scheme = resolve(rule.choices if rule else options.choices, is_gpu=target.is_gpu, has_fp8=target.has_fp8)
    return Decision(path, scheme, f"by the rule for {rule.glob!r}" if rule else None)
