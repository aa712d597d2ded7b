"""For transformers: an 8-bit KV cache, and a `quantization_config` that gives a compiled model."""

from qcompile.hf.cache import KVCache

__all__ = ["KVCache"]
