"""The `options` dict, validated and frozen."""

import difflib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from qcompile._torch import inductor
from qcompile.schemes import GROUP_SIZES

Choices = Mapping[str, Any]
"""The layer options that the user gave explicitly."""

LAYER_OPTIONS: dict[str, tuple[Any, ...]] = {
    "weights": ("int8", "int4", "fp8"),
    "mode": ("auto", "weight_only", "dynamic", "static"),
    "activations": ("int8", "fp8"),
    "group_size": (*GROUP_SIZES, None, "tensor"),
    "activation_group_size": (32, 64, 128, None),
    "symmetric": (True, False),
    "algorithm": ("auto", "rtn", "hqq", "awq", "gptq", "smoothquant"),
}
_VALUES = {**LAYER_OPTIONS, "cuda_graphs": (True, False), "emulate": ("sm_80", "sm_89", "sm_90", None)}
_ALL_OPTIONS = (*_VALUES, "exclude", "rules", "dump", "inductor")
PORTABLE_OPTIONS = (*LAYER_OPTIONS, "exclude", "rules")
"""All that a file may set. The rest are for one machine, and name folders and compilers."""
INPUT_OPTIONS = ("activations", "activation_group_size")
_UNUSED_IN_MODE = {"weight_only": INPUT_OPTIONS, "static": ("activation_group_size",)}


@dataclass(frozen=True)
class Rule:
    glob: str
    choices: Choices

    def singles_out(self, path: str) -> bool:
        """Whether the rule names this very layer, which is what it takes to override a safeguard."""
        return fnmatchcase(path, self.glob) and not set(self.glob.rpartition(".")[2]) & set("*?[")


@dataclass(frozen=True)
class Options:
    choices: Choices
    exclude: tuple[str, ...]
    rules: tuple[Rule, ...]
    cuda_graphs: bool
    emulate: str | None
    dump: Path | None
    inductor: Mapping[str, Any]

    @property
    def globs(self) -> tuple[str, ...]:
        return (*self.exclude, *(rule.glob for rule in self.rules))

    def excluding(self, paths: Iterable[str]) -> str | None:
        """The first glob that excludes a weight with these paths."""
        return next((glob for glob in self.exclude for path in paths if covers(glob, path)), None)

    def portable(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in self.to_dict().items()
            if key in self.choices or (key in PORTABLE_OPTIONS and value)
        }

    def to_dict(self) -> dict[str, Any]:
        """Options that parse to this value again."""
        return {
            **self.choices,
            "exclude": list(self.exclude),
            "rules": {rule.glob: dict(rule.choices) for rule in self.rules},
            "cuda_graphs": self.cuda_graphs,
            "emulate": self.emulate,
            "dump": self.dump and str(self.dump),
            "inductor": dict(self.inductor),
        }


def covers(glob: str, path: str) -> bool:
    """Whether the glob matches the layer or a module that contains it."""
    return fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*")


def parse(options: Mapping[str, Any] | None, torch_mode: str | None = None) -> Options:
    """`torch_mode` is the `mode` argument of `torch.compile`, which excludes `options`."""
    given = _from_torch_mode(torch_mode) if torch_mode else _mapping("options", options)
    _check(given, _ALL_OPTIONS, "")
    choices = {key: given[key] for key in LAYER_OPTIONS if key in given}
    _check_combination(choices, "")

    exclude = given.get("exclude") or []
    exclude = [exclude] if isinstance(exclude, str) else exclude
    if not isinstance(exclude, list | tuple) or not all(isinstance(glob, str) for glob in exclude):
        raise ValueError(f"exclude must be a list of globs such as ['lm_head', '*.mlp'], not {exclude!r}.")

    dump = given.get("dump") or os.environ.get("QCOMPILE_DUMP")
    if dump and not isinstance(dump, str | os.PathLike):
        raise ValueError(f"dump must be the path of a directory, not {dump!r}.")

    settings = _mapping("inductor", given.get("inductor"))
    known = inductor.setting_names() if settings else ()
    for name in settings:
        if name not in known:
            raise ValueError(f"Inductor has no setting {name!r}; {_suggestion(name, known, 'remove it')}.")

    return Options(
        choices=choices,
        exclude=tuple(exclude),
        rules=tuple(_rule(glob, own, choices) for glob, own in _mapping("rules", given.get("rules")).items()),
        cuda_graphs=given.get("cuda_graphs", False) or settings.pop("triton.cudagraphs", False),
        emulate=given.get("emulate"),
        dump=Path(dump) if dump else None,
        inductor=settings,
    )


def from_file(options: Any) -> dict[str, Any]:
    given = _mapping("A checkpoint's options", options)
    if foreign := given.keys() - PORTABLE_OPTIONS:
        raise ValueError(f"A checkpoint may not set the option {min(foreign)!r}; remove it from the file.")
    parse(given)
    return given


def _from_torch_mode(mode: str) -> dict[str, Any]:
    if mode in LAYER_OPTIONS["mode"]:
        raise ValueError(
            f"mode={mode!r} is an option of qcompile; pass options={{'mode': {mode!r}}} instead."
        )
    return {"inductor": inductor.settings_of_mode(mode)}


def _rule(glob: str, own: Any, inherited: Choices) -> Rule:
    where = f" in the rule for {glob!r}"
    own = _mapping(f"The rule for {glob!r}", own)
    _check(own, LAYER_OPTIONS, where)
    unused = _UNUSED_IN_MODE.get(own.get("mode", ""), ())
    choices = {**{key: value for key, value in inherited.items() if key not in unused}, **own}
    _check_combination(choices, where)
    return Rule(glob, choices)


def _mapping(what: str, value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError(f"{what} must be a dict with string keys, not {value!r}.")
    return dict(value)


def _check(given: Mapping[str, Any], keys: Iterable[str], where: str) -> None:
    for key, value in given.items():
        if key not in keys:
            remedy = _suggestion(key, keys, f"the options are {', '.join(keys)}")
            if key in _ALL_OPTIONS:
                remedy = "give it at the top level"
            elif key in inductor.setting_names():
                remedy = f"pass Inductor's settings as {{'inductor': {{{key!r}: ...}}}}"
            raise ValueError(f"Unknown option {key!r}{where}; {remedy}.")
        # Types are compared too, or 1 would pass for True and 32.0 for 32.
        if key in _VALUES and not any(
            type(value) is type(valid) and value == valid for valid in _VALUES[key]
        ):
            raise ValueError(
                f"{key}={value!r}{where} is not valid; use one of {', '.join(map(repr, _VALUES[key]))}."
            )


def _check_combination(choices: Choices, where: str) -> None:
    weights, activations = choices.get("weights", "int8"), choices.get("activations")
    for key in INPUT_OPTIONS:
        if key in choices and choices.get("mode") == "weight_only":
            raise ValueError(
                f"mode='weight_only'{where} leaves inputs in float; drop {key} or use mode='dynamic'."
            )
    if choices.get("mode") == "static" and "activation_group_size" in choices:
        raise ValueError(
            f"mode='static'{where} has one scale for a whole input; "
            "drop activation_group_size or use mode='dynamic'."
        )
    if choices.get("algorithm") == "smoothquant" and choices.get("mode") == "weight_only":
        raise ValueError(
            f"algorithm='smoothquant'{where} is for quantized inputs; use algorithm='awq' or mode='dynamic'."
        )
    is_for_hqq = weights == "int4" and not choices.get("symmetric") and choices.get("group_size") != "tensor"
    if choices.get("algorithm") == "hqq" and not is_for_hqq:
        raise ValueError(
            f"algorithm='hqq'{where} fits an offset to each group or channel of int4 weights; "
            "use weights='int4' with symmetric=False and such a group_size, or algorithm='auto'."
        )
    if weights != "int4" and activations not in (None, weights):
        raise ValueError(
            f"weights={weights!r} cannot be multiplied by activations={activations!r}{where}; "
            f"use activations={weights!r} or weights={activations!r}."
        )
    if weights == "fp8" and choices.get("symmetric") is False:
        raise ValueError(f"fp8 weights{where} have no zero point; use symmetric=True or weights='int8'.")


def _suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"use {close[0]!r}" if close else otherwise
