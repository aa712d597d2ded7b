"""What `from_pretrained` and `save_pretrained` do for a `QCompileConfig`."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer

from qcompile import _torch
from qcompile._torch import dynamo, subclasses
from qcompile.calibration import calibrate
from qcompile.calibration.batches import batches_of_text
from qcompile.checkpoints import contents, directories, families, own_format
from qcompile.checkpoints.release import give_memory_back, keep_in_float, put, release, released
from qcompile.hf.config import METHOD
from qcompile.hf.generation import compile_for_generate
from qcompile.kernels import target_for
from qcompile.reading import matrix_shape
from qcompile.weights import kinds
from qcompile.weights.held import Place
from qcompile.weights.mappings import FileMappings
from qcompile.weights.packing import Pack

log = logging.getLogger("qcompile")


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    is_trainable = False
    is_compileable = False
    """Which keeps `generate` from wrapping the model in stock Inductor."""

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._awaited: dict[str, tuple[families.Kin, Place]] = {}
        """By name, the weights to quantize as they come, with their places in packs that are still empty."""
        self._in_float: dict[str, str] = {}
        self._saved: contents.Contents | None = None
        self._saved_weights: dict[str, Tensor] = {}
        self._is_from_files = False

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, device_map: Any = None, checkpoint_files: Any = None, **_: Any
    ) -> None:  # type: ignore[override]
        config: Any = self.quantization_config
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("QCompileConfig cannot offload to disk; drop 'disk' from device_map.")
        self._is_from_files = bool(checkpoint_files)
        if self.pre_quantized:
            self._open(model, checkpoint_files)
        elif not config.calibration:
            self._plan(model, config.options, _device_of(device_map))

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        if param_name not in self._awaited and param_name not in self._saved_weights:
            return False
        # A shard keeps its floats, and is packed when the model is compiled.
        is_sharded = subclasses.is_distributed(model.get_parameter(param_name))
        if is_sharded and self.pre_quantized:
            raise ValueError("A quantized checkpoint cannot be sharded; load the float one with tp_plan.")
        return not is_sharded

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        config: Any = self.quantization_config
        if self._saved:
            # transformers has put the bare codes in the weights' places, which tells their devices.
            for name, like in self._saved_weights.items():
                put(model, [name], _stand_in(like, model.get_parameter(name).device))
            for name, weight in contents.packed_weights(model, self._saved.families).items():
                put(model, [name], weight)
        if config.calibration and not self.pre_quantized:
            tokenizer = transformers.AutoTokenizer.from_pretrained(model.config.name_or_path)
            calibrate(model, _batches(config.calibration, tokenizer, model.config), config.options)
            release(model)
        else:
            keep_in_float(model, self._in_float, "loaded")
        for held in filter(None, map(kinds.held_by, model.parameters())):
            held.settled()
        give_memory_back(model)
        self._awaited, self._saved, config.calibration = {}, None, None
        compile_for_generate(model, config.options, config.kv_cache)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:  # type: ignore[override]
        plan = families.find(model, None, None, may_trace=False)
        floats = directories.float_tensors(model, plan, directories.saved_buffers(model))
        manifest = own_format.manifest_of(model, plan, {names[0]: names for names, _ in floats})
        # The manifest has the model's own names, so transformers must not go back to an older checkpoint's.
        model._weight_conversions = []
        tensors = dict(own_format.tensors_of(model, plan)) | {
            names[0]: tensor.detach() for names, tensor in floats
        }
        return tensors, {METHOD: json.dumps(manifest)}

    def _plan(self, model: Any, options: Any, device: torch.device) -> None:
        try:
            with _standing_in(model, device):
                plan = families.find(model, options, families.example_for(model))
        except (RuntimeError, families.Untraced) as error:
            if isinstance(cause := getattr(error, "inner_exception", None), ValueError):
                raise cause from None
            log.warning(
                "The model cannot be traced without its weights (%s), so they stay in memory; "
                "call qcompile.release after a first call.",
                error,
            )
            return
        _torch.trim_heap()  # of the trace
        self._in_float = plan.in_float
        for members, recipe in plan.families:
            shapes = [matrix_shape(kin.shape, kin.reading) for kin in members]
            empty = Pack(
                [], recipe.scheme, target_for(device, None), shapes[0][1], tuple(n for n, _ in shapes)
            )
            self._awaited |= {
                name: (kin, Place(empty, slot)) for slot, kin in enumerate(members) for name in kin.names
            }

    def take(self, model: Any, name: str, values: Tensor) -> Tensor:
        own = model.get_parameter(name)
        if values.shape != own.shape:
            raise ValueError(
                f"{name!r} is {list(values.shape)} in the checkpoint and {list(own.shape)} in the model."
            )
        kin, place = self._awaited[name]
        weight: Any = released(kin, place, values.dtype, values.device)
        # Pages of the file count as the process's memory from when they are read until it drops them.
        is_mapped = self._is_from_files and values in FileMappings()
        weight.held.requantize(values, when_done=_torch.drop_pages if is_mapped else None)
        return weight  # type: ignore[no-any-return]

    def _open(self, model: Any, paths: Any) -> None:
        files = contents.Files(Path(path) for path in paths or () if path.endswith(".safetensors"))
        if METHOD not in files.metadata:
            raise ValueError(
                "config.json says that qcompile quantized this checkpoint, but its weights are not so."
            )
        saved = own_format.contents_of(json.loads(files.metadata[METHOD]), lambda: files)
        own, prefix = dict(model.named_parameters(remove_duplicate=False)), f"{model.base_model_prefix}."

        def names_here(names: list[str]) -> list[str]:
            """The checkpoint may be of the same model under another head."""
            spellings = ((name, name.removeprefix(prefix), prefix + name) for name in names)
            return [
                found for options in spellings if (found := next(filter(own.__contains__, options), None))
            ]

        renamed = [
            f._replace(members=[m._replace(names=names_here(m.names)) for m in f.members])
            for f in saved.families
        ]
        self._saved = saved._replace(families=[f for f in renamed if all(m.names for m in f.members)])
        self._saved_weights = {
            name: own[name] for f in self._saved.families for m in f.members for name in m.names
        }
        self._in_float = {here: why for name, why in saved.in_float.items() for here in names_here([name])}
        fields = [
            rf"\.{re.escape(key.rpartition('.')[2])}$"
            for key in files.keys
            if key.rpartition(".")[0] in files
        ]
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *fields,
        }


class _Quantize(ConversionOps):
    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], model: Any = None, **_: Any) -> dict[str, Any]:  # type: ignore[override]
        tensors = {name: value[0] if isinstance(value, list) else value for name, value in input_dict.items()}
        return {
            name: self.quantizer.take(model, name, t) if name in self.quantizer._awaited else t
            for name, t in tensors.items()
        }


@contextmanager
def _standing_in(model: Any, device: torch.device) -> Iterator[None]:
    """The model as it will be once it is loaded, with its ties, but with one zero for each tensor."""
    before = {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }
    stand_ins = {id(tensor): _stand_in(tensor, device) for tensor in before.values()}
    for name, tensor in before.items():
        put(model, [name], stand_ins[id(before.get(model.all_tied_weights_keys.get(name), tensor))])
    try:
        with dynamo.without_function_modes():
            yield
    finally:
        for name, tensor in before.items():
            put(model, [name], tensor)


def _stand_in(like: Tensor, device: torch.device) -> Tensor:
    zeros = torch.zeros((), dtype=like.dtype, device=device).expand(like.shape)
    return torch.nn.Parameter(zeros, False) if isinstance(like, torch.nn.Parameter) else zeros


def _device_of(device_map: Any) -> torch.device:
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    is_gpu = torch.cuda.is_available() and any(place is not None and str(place) != "cpu" for place in places)
    return torch.device("cuda", torch.cuda.current_device()) if is_gpu else torch.device("cpu")


def _batches(texts: list[str], tokenizer: Any, config: Any) -> list[Any]:
    batches = batches_of_text("\n\n".join(texts), tokenizer, config)
    if config.is_encoder_decoder:
        return [{"input_ids": batch, "decoder_input_ids": batch} for batch in batches]
    return batches
