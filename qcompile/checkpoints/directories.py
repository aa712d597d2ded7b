"""`qcompile.save` and `qcompile.load`."""

import json
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from qcompile import numerics
from qcompile._torch import dynamo
from qcompile.checkpoints import families, other_formats, own_format
from qcompile.checkpoints.contents import Contents, Files, fill, read_json
from qcompile.checkpoints.families import Plan
from qcompile.reading import Part, parameter
from qcompile.weights import kinds, torchao

MANIFEST = "qcompile.json"
SHARD_BYTES = 512 << 20
"""Saving holds about this much beside the model."""

_SHARD = re.compile(r"qcompile-[0-9a-f]{8}-\d{5}\.safetensors")
_LOOSE_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def save(model: nn.Module, directory: str | os.PathLike[str], format: str = "qcompile") -> None:
    """Writes a model that has been released, loaded, calibrated, or compiled and called.

    An earlier checkpoint in the directory stays whole until the new one is.
    """
    if format not in ("qcompile", "torchao"):
        raise ValueError(f"format={format!r} is not valid; use 'qcompile' or 'torchao'.")
    root, folder = dynamo.model_of(model), Path(directory)
    plan = families.find(root, None, None, may_trace=False)
    if format == "torchao":
        return _save_for_torchao(root, plan, folder)
    floats = float_tensors(root, plan, dict(root.named_buffers(remove_duplicate=False)))
    manifest = own_format.manifest_of(root, plan, {names[0]: names for names, _ in floats})
    tensors = chain(
        own_format.tensors_of(root, plan), ((names[0], _plain(tensor)) for names, tensor in floats)
    )

    folder.mkdir(parents=True, exist_ok=True)
    tag = secrets.token_hex(4)
    files: list[str] = []
    try:
        for shard in _shards(tensors):
            files.append(f"qcompile-{tag}-{len(files):05}.safetensors")
            _publish(folder / files[-1], partial(save_file, shard))
            shard.clear()
        _publish(
            folder / MANIFEST,
            lambda path: path.write_text(json.dumps({**manifest, "files": files}), encoding="utf-8"),
        )
    finally:
        _remove_unlisted_shards(folder)
    return None


def load(model: nn.Module, directory: str | os.PathLike[str]) -> dict[str, Any]:
    """Fills `model`, which may be on the meta device, and returns the options to compile it with.

    The directory is qcompile's own, AutoAWQ's, GPTQ's, compressed-tensors' or torchao's. If this raises, the
    model is unchanged.
    """
    root = dynamo.model_of(model)
    with torch.inference_mode(False), torch.no_grad():
        contents = _open(Path(directory), root)
        fill(root, contents)
    return dict(contents.options)


def float_tensors(model: nn.Module, plan: Plan, buffers: dict[str, Tensor]) -> list[tuple[list[str], Tensor]]:
    """Those buffers and the parameters that are not quantized, each once, with all its names."""
    tensors = {**dict(model.named_parameters(remove_duplicate=False)), **buffers}
    if extra := model.state_dict(keep_vars=True).keys() - tensors.keys():
        raise ValueError(
            f"The model has {min(extra)!r} in its state, which is neither a parameter nor a buffer."
        )
    quantized = {name for family in plan.families for kin in family.members for name in kin.names}
    names = defaultdict(list)
    for name in (name for name in tensors if name not in quantized):
        if not kinds.has_floats(tensors[name]) or tensors[name].is_meta:
            raise ValueError(
                f"Cannot save {name!r}: it is on the meta device, or a subclass that qcompile cannot read."
            )
        names[id(tensors[name])].append(name)
    return [(aliases, tensors[aliases[0]]) for aliases in names.values()]


def _plain(tensor: Tensor) -> Tensor:
    """A copy, as safetensors refuses tensors that share memory."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for key, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[key], size = tensor, size + tensor.nbytes
    yield shard


def _publish(path: Path, write: Callable[[Path], object]) -> None:
    """The file is on the disk, whole, before it has its name."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        write(draft)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _remove_unlisted_shards(folder: Path) -> None:
    """Those of the checkpoint before, or of a save that failed. If the manifest cannot be read, all stay."""
    with suppress(ValueError, KeyError):
        listed = read_json(folder / MANIFEST)["files"] if (folder / MANIFEST).exists() else []
        for path in folder.iterdir():
            if _SHARD.fullmatch(path.name) and path.name not in listed:
                path.unlink()


def _save_for_torchao(model: nn.Module, plan: Plan, folder: Path) -> None:
    if (folder / MANIFEST).exists():
        raise ValueError(
            f"{folder} holds a qcompile checkpoint, which would hide this one; choose another directory."
        )
    weights: dict[str, Any] = {}
    for family in plan.families:
        format = family.recipe.scheme.weights
        for kin, weight in zip(family.members, own_format.logical_weights(model, family), strict=True):
            if format.dtype != "int4" or len(kin.names) > 1 or isinstance(kin.reading, Part):
                values = numerics.dequantize_weight(weight).bfloat16()
                weights |= {name: _plain(parameter(values, kin.shape, kin.reading)) for name in kin.names}
            elif format.group_size not in torchao.TILE_PACKED_GROUPS or format.permuted or kin.reading:
                raise ValueError(
                    f"torchao has no form for {kin.path!r}: it takes an nn.Linear's weight, with its "
                    f"columns in order and a group_size among {torchao.TILE_PACKED_GROUPS}."
                )
            else:
                weights[kin.names[0]] = weight
    if all(isinstance(weight, Tensor) for weight in weights.values()):
        raise ValueError(
            "format='torchao' is for int4 weights, and the model has none; use format='qcompile'."
        )
    for names, tensor in float_tensors(model, plan, saved_buffers(model)):
        weights |= {name: _plain(tensor) for name in names}
    tensors, metadata = other_formats.for_torchao(weights)
    folder.mkdir(parents=True, exist_ok=True)
    _publish(folder / "model.safetensors", partial(save_file, tensors, metadata=metadata))


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name in state}


def _open(folder: Path, model: nn.Module) -> Contents:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a directory; give the one that holds the checkpoint.")
    if (folder / MANIFEST).exists():
        manifest = read_json(folder / MANIFEST)
        return own_format.contents_of(
            manifest, lambda: Files(folder / Path(name).name for name in manifest["files"])
        )

    index = next(folder.glob("*.safetensors.index.json"), None)
    names = (
        read_json(index).get("weight_map", {}).values() if index else map(str, folder.glob("*.safetensors"))
    )
    if not (paths := sorted({folder / Path(name).name for name in names})):
        raise ValueError(f"{folder} holds no {MANIFEST} and no safetensors file; qcompile reads no pickles.")
    files = Files(paths)
    if "qcompile" in files.metadata:  # by save_pretrained
        return own_format.contents_of(json.loads(files.metadata["qcompile"]), lambda: files)
    if "tensor_names" in files.metadata:
        return other_formats.contents_of("torchao", {}, files, model)
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    if settings := config.get("quantization_config") or config.get("compression_config"):
        return other_formats.contents_of(settings.get("quant_method"), settings, files, model)
    for name, method in _LOOSE_CONFIGS.items():
        if (folder / name).exists():
            return other_formats.contents_of(method, read_json(folder / name), files, model)
    raise ValueError(f"{folder} holds no quantized checkpoint; load it as usual, and call qcompile.release.")
