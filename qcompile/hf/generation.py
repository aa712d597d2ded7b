"""Compiles a transformers model so that `generate` runs all of it on qcompile, with the fastest cache."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from transformers import DynamicCache, EncoderDecoderCache

from qcompile._torch import dynamo
from qcompile.hf.cache import KVCache, obstacle_for

_MOST_GRAPHS = 32
"""Prompts and steps, single and batched, padded and not, fixed and dynamic, exceed Dynamo's eight."""
_CACHE_NAMES = ("cache", "past_key_values")


def compile_for_generate(model: Any, options: Mapping[str, Any], kv_cache: str | None) -> None:
    dynamo.compile_in_place(model, dict(options), _MOST_GRAPHS)
    if not model.can_generate():
        return
    if model.config.is_encoder_decoder:
        # `generate` calls the encoder directly. Its layers keep the paths that they have in the model.
        encoder = model.get_encoder()
        encoder.qcompile_path = next(name for name, module in model.named_modules() if module is encoder)
        dynamo.compile_in_place(encoder, dict(options), _MOST_GRAPHS)

    config = model.config.get_text_config(decoder=True)
    if kv_cache:
        KVCache(config, kv_cache)  # which raises now, if it cannot serve
    if kv_cache or (model._can_compile_fullgraph and not obstacle_for(config)):
        model._prepare_cache_for_generation = partial(_prepare_cache, model, kv_cache)


def _prepare_cache(
    model: Any, dtype: str | None, settings: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    """Puts a `KVCache` where transformers has made its default one. A caller's own choice stands."""
    is_chosen = settings.cache_implementation or any(inputs.get(name) is not None for name in _CACHE_NAMES)
    type(model)._prepare_cache_for_generation(model, settings, inputs, *args, **kwargs)
    for name in () if is_chosen else _CACHE_NAMES:
        made = inputs.get(name)
        own = made.self_attention_cache if isinstance(made, EncoderDecoderCache) else made
        if type(own) is DynamicCache:
            cache = KVCache(model.config.get_text_config(decoder=True), dtype)
            if settings.is_assistant:
                cache.activate_past_recording()
            inputs[name] = cache if own is made else EncoderDecoderCache(cache, made.cross_attention_cache)  # type: ignore[union-attr]
