"""For transformers: an 8-bit KV cache, and a `quantization_config` that gives a compiled model."""

from qcompile.hf import quantizer as quantizer  # registers itself
from qcompile.hf.cache import KVCache
from qcompile.hf.config import QCompileConfig

__all__ = ["KVCache", "QCompileConfig"]
