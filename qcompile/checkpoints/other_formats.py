"""The checkpoints of AutoAWQ, GPTQ, compressed-tensors and torchao. Each format is a row of `FORMATS`."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qcompile.checkpoints.contents import Contents, Files, Stored, StoredFamily
from qcompile.numerics import QuantizedWeight
from qcompile.schemes import InputFormat, Recipe
from qcompile.weights import foreign, torchao
from qcompile.weights.foreign import Unsupported, fields
from qcompile.weights.records import Record

Config = Mapping[str, Any]


class _Layer(NamedTuple):
    stored: Stored
    keys: list[str]
    """That it takes from the files, as far as they are there."""
    read: Callable[[], tuple[QuantizedWeight, Recipe]]


def contents_of(method: str, config: Config, files: Files, model: nn.Module) -> Contents:
    try:
        if method not in FORMATS:
            raise Unsupported(f"the quantization method {method!r}")
        layers = list(FORMATS[method](config, files, model))
    except Unsupported as what:
        raise ValueError(f"qcompile cannot represent {what}.") from None
    except (KeyError, TypeError, IndexError) as error:
        raise ValueError(
            f"The checkpoint's {method} configuration is incomplete or damaged ({error!r})."
        ) from error
    if not layers:
        raise ValueError(f"The checkpoint is marked as {method}, but holds no weight in that format.")

    def read(layer: _Layer) -> list[tuple[QuantizedWeight, Record]]:
        try:
            weight, recipe = layer.read()
        except Unsupported as what:
            raise ValueError(f"qcompile cannot represent {what}") from None
        return [(weight, Record("imported", recipe, f"as the {method} checkpoint has it"))]

    taken = {key for layer in layers for key in layer.keys}
    # Scales for a KV cache are of no use, as ours finds its own.
    floats = {
        key: [key]
        for key in files.keys
        if key not in taken and not re.search(r"\.[qkv]_(scale|zero_point)$", key)
    }
    in_float = {key: "left in float by the checkpoint" for key in floats if len(files.shape(key)) == 2}
    families = [StoredFamily([layer.stored], partial(read, layer)) for layer in layers]
    return Contents(files, families, floats, in_float, {}, is_foreign=True)


def _modules_with(files: Files, name: str) -> list[str]:
    return [key.removesuffix(f".{name}") for key in files.keys if key.endswith(f".{name}")]


def _weight_only(weight: QuantizedWeight) -> tuple[QuantizedWeight, Recipe]:
    return weight, foreign.recipe_for(weight, None)


_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which nibble of a word has each of its eight outputs."""


def _awq(config: Config, files: Files, model: nn.Module) -> Iterator[_Layer]:
    bits, version = (
        config.get("bits", config.get("w_bit")),
        config.get("version", config.get("format", "gemm")),
    )
    if bits != 4 or version.lower() != "gemm":
        raise Unsupported(f"{bits}-bit AWQ in the {version!r} layout")
    group = config.get("group_size", config.get("q_group_size"))

    def read(module: str, k: int) -> tuple[QuantizedWeight, Recipe]:
        codes, zeros = (
            fields(files[f"{module}.{name}"], 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T
            for name in ("qweight", "qzeros")
        )
        return _weight_only(
            foreign.logical("int4", codes, files[f"{module}.scales"].T, (1, group if group > 0 else k), zeros)
        )

    for module in _modules_with(files, "qweight"):
        k, words = files.shape(f"{module}.qweight")
        keys = [f"{module}.{name}" for name in ("qweight", "qzeros", "scales")]
        yield _Layer(Stored([f"{module}.weight"], 8 * words, k), keys, partial(read, module, k))


def _gptq(config: Config, files: Files, model: nn.Module) -> Iterator[_Layer]:
    version = config.get("checkpoint_format") or config.get("format") or "gptq"
    if version not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        raise Unsupported(f"GPTQ in the {'marlin' if config.get('is_marlin_format') else version!r} layout")

    def read(module: str, n: int, k: int, own: Config) -> tuple[QuantizedWeight, Recipe]:
        bits, words, middle = own["bits"], files[f"{module}.qzeros"], 1 << own["bits"] - 1
        zeros = fields(words, bits)
        if own.get("sym") and ((zeros == middle) | (zeros == middle - 1)).all():  # whatever the label says
            zeros = torch.full_like(zeros, middle)
        elif version == "gptq" and "gptqmodel" in str(config.get("meta")):  # which took one from whole words
            zeros = fields(words + (0x11111111 if bits == 4 else 0x01010101), bits)
        elif version == "gptq":
            zeros = zeros + 1 & 2**bits - 1
        block, order = (1, own["group_size"] if own["group_size"] > 0 else k), files.get(f"{module}.g_idx")
        codes, scale = fields(files[f"{module}.qweight"].T, bits), files[f"{module}.scales"].T
        return _weight_only(
            foreign.logical(f"int{bits}", codes, scale, block, zeros.T[:n], group_of_column=order)
        )

    for module in _modules_with(files, "qweight"):
        rules = (config.get("dynamic") or {}).items()
        own = {**config, **next((rule for p, rule in rules if re.match(p.removeprefix("+:"), module)), {})}
        if own["bits"] not in (4, 8):
            raise Unsupported(f"{own['bits']}-bit GPTQ")
        words, n = files.shape(f"{module}.qweight")
        k = words * files[f"{module}.qzeros"].itemsize * 8 // own["bits"]
        keys = [f"{module}.{name}" for name in ("qweight", "qzeros", "scales", "g_idx")]
        yield _Layer(Stored([f"{module}.weight"], n, k), keys, partial(read, module, n, k, own))


def _compressed_tensors(config: Config, files: Files, model: nn.Module) -> Iterator[_Layer]:
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Unsupported(f"the sparse format {config['sparsity_config']['format']!r}")
    if (config.get("transform_config") or {}).get("config_groups"):
        raise Unsupported("compressed-tensors' transforms")

    def read(module: str, n: int, k: int, group: Config) -> tuple[QuantizedWeight, Recipe]:
        weights, inputs = group["weights"], _compressed_inputs(group.get("input_activations"))
        bits, zeros, packed = (
            weights["num_bits"],
            files.get(f"{module}.weight_zero_point"),
            files.get(f"{module}.weight_packed"),
        )
        block = {
            "tensor": (n, k),
            "channel": (1, k),
            "group": (1, weights.get("group_size")),
            "block": weights.get("block_structure"),
        }
        if weights["strategy"] not in block or bits not in ((4, 8) if weights["type"] == "int" else (8,)):
            raise Unsupported(f"{weights['type']}{bits} weights with the strategy {weights['strategy']!r}")
        codes = files[f"{module}.weight"] if packed is None else fields(packed, bits)[:, :k]
        if weights["type"] == "int" and packed is None:
            codes = foreign.unsigned(codes, bits)
        if weights["symmetric"] or zeros is None:
            zeros = None
        else:
            zeros = (
                fields(zeros.T, bits).T[:n] if zeros.dtype == torch.int32 else foreign.unsigned(zeros, bits)
            )
        order = files.get(f"{module}.weight_g_idx")
        weight = foreign.logical(
            f"int{bits}" if weights["type"] == "int" else "fp8",
            codes,
            files[f"{module}.weight_scale"],
            block[weights["strategy"]],
            zeros,
            group_of_column=None if order is None or (order < 0).any() else order,
            input_scale=files[f"{module}.input_scale"] if inputs and inputs.is_static else None,
        )
        return weight, foreign.recipe_for(weight, inputs)

    classes = {
        name: [kind.__name__ for kind in type(module).__mro__] for name, module in model.named_modules()
    }
    for module in _modules_with(files, "weight_scale"):
        group = _compressed_group(config, module, classes.get(module, ["Linear"]))
        if (format := group.get("format") or config["format"]) not in _COMPRESSED_FORMATS:
            raise Unsupported(f"the compressed-tensors format {format!r}")
        is_packed = f"{module}.weight_packed" in files
        n, k = files[f"{module}.weight_shape"].tolist() if is_packed else files.shape(f"{module}.weight")
        suffixes = ("", "_packed", "_shape", "_scale", "_zero_point", "_g_idx")
        keys = [
            *(f"{module}.weight{suffix}" for suffix in suffixes),
            f"{module}.input_scale",
            f"{module}.input_zero_point",
        ]
        yield _Layer(
            Stored([f"{module}.weight"], n, k, reading=False), keys, partial(read, module, n, k, group)
        )


_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
)


def _compressed_group(config: Config, module: str, classes: list[str]) -> Config:
    """A target that is the module's name comes before a pattern, and that before a class."""
    ranked = [
        (0 if target == module else 1 if target.startswith("re:") else 2, group)
        for group in config["config_groups"].values()
        for target in group["targets"]
        if target in (module, *classes) or (target.startswith("re:") and re.match(target[3:], module))
    ]
    if not ranked:
        raise ValueError(
            f"The checkpoint has scales for {module!r}, but its configuration has no scheme for it."
        )
    return min(ranked, key=lambda pair: pair[0])[1]  # type: ignore[no-any-return]


def _compressed_inputs(inputs: Config | None) -> InputFormat | None:
    if not inputs:
        return None
    dtype: Any = {("int", 8): "int8", ("float", 8): "fp8"}.get((inputs["type"], inputs["num_bits"]))
    if dtype is None or not (inputs["dynamic"] or (inputs["symmetric"] and inputs["strategy"] == "tensor")):
        kind = (
            "dynamic"
            if inputs["dynamic"]
            else "static symmetric"
            if inputs["symmetric"]
            else "static asymmetric"
        )
        raise Unsupported(f"{kind} {inputs['type']}{inputs['num_bits']} inputs by {inputs['strategy']}")
    if not inputs["dynamic"]:
        return InputFormat(dtype, "tensor")
    return InputFormat(dtype, inputs["group_size"] if inputs.get("group_size") in (32, 64, 128) else None)


def _torchao(config: Config, files: Files, model: nn.Module) -> Iterator[_Layer]:
    def read(kind: str, attributes: Config, keys: Mapping[str, str]) -> tuple[QuantizedWeight, Recipe]:
        return torchao.read(
            kind, SimpleNamespace(**attributes, **{name: files[key] for name, key in keys.items()})
        )

    for name in json.loads(files.metadata["tensor_names"]):
        described = json.loads(files.metadata[name])
        if described["_type"] != "Tensor":
            keys = {field: _torchao_key(name, field) for field in described["_tensor_data_names"]}
            n, k, *_ = described["_data"].get("shape") or files.shape(keys["qdata"])
            read_it = partial(read, described["_type"], described["_data"], keys)
            yield _Layer(Stored([name], n, k, reading=False), list(keys.values()), read_it)


def _torchao_key(name: str, field: str) -> str:
    module, _, attribute = name.rpartition(".")
    return f"{module}._{attribute}_{field}"


def for_torchao(weights: Mapping[str, QuantizedWeight | Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of a file that torchao's `unflatten_tensor_state_dict` reads."""
    tensors, metadata = {}, {"format": "pt", "tensor_names": json.dumps(list(weights))}
    for name, weight in weights.items():
        if isinstance(weight, Tensor):
            tensors[name], metadata[name] = weight, json.dumps({"_type": "Tensor"})
            continue
        inner = torchao.tile_packed(weight)
        attributes = {"block_size": [1, weight.format.group_length], "shape": list(weight.codes.shape)}
        metadata[name] = json.dumps(
            {"_type": torchao.TILE_PACKED, "_data": attributes, "_tensor_data_names": list(inner)}
        )
        tensors |= {_torchao_key(name, field): tensor.cpu() for field, tensor in inner.items()}
    return tensors, metadata


FORMATS: dict[str, Callable[[Config, Files, nn.Module], Iterator[_Layer]]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "torchao": _torchao,
}
