"""The `quantization_config` for `from_pretrained`."""

import copy
from collections.abc import Sequence
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from qcompile.hf.cache import DTYPES
from qcompile.options import from_file, parse

METHOD = "qcompile"


@register_quantization_config(METHOD)
class QCompileConfig(QuantizationConfigMixin):
    """Takes qcompile's options. The model is quantized as it loads, and comes back compiled.

    `kv_cache` is "int8" or "fp8" for `generate`'s cache. `calibration` is a list of texts.
    """

    def __init__(
        self, *, kv_cache: str | None = None, calibration: Sequence[str] | None = None, **options: Any
    ) -> None:
        parse(options)
        if kv_cache not in DTYPES:
            raise ValueError(f"kv_cache={kv_cache!r} is not valid; use 'int8', 'fp8' or None.")
        is_texts = isinstance(calibration, list | tuple) and all(
            isinstance(text, str) for text in calibration
        )
        if calibration is not None and not (is_texts and any(map(str.strip, calibration))):
            raise ValueError("calibration must be a list of texts, and not all empty; pass [text] for one.")
        self.quant_method: Any = METHOD
        self.options, self.kv_cache, self.calibration = copy.deepcopy(options), kv_cache, calibration

    def to_dict(self) -> dict[str, Any]:
        """What goes into config.json. The texts may be private, and stay out."""
        return {"quant_method": METHOD, "kv_cache": self.kv_cache, "options": parse(self.options).portable()}

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        config = cls(kv_cache=config_dict.get("kv_cache"), **from_file(config_dict.get("options", {})))
        return (config, kwargs) if return_unused_kwargs else config
