"""The models of `benchmarks.coverage`, each with a way to make its inputs, small or large."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

WIDTH, VOCABULARY = 512, 2000


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: Callable[[Any, bool], dict[str, Any]]
    """Takes the model, and whether the input is to be large."""


def _ids(is_large: bool, small: int = 8) -> Tensor:
    return torch.randint(100, 1000, (2, 256) if is_large else (1, small))


def _text(model: Any, is_large: bool) -> dict[str, Any]:
    return {"input_ids": _ids(is_large)}


def _prompt(model: Any, is_large: bool) -> dict[str, Any]:
    return {"input_ids": _ids(is_large, small=1), "use_cache": False}


def _two_texts(model: Any, is_large: bool) -> dict[str, Any]:
    return {**_text(model, is_large), "decoder_input_ids": _ids(is_large, small=1), "use_cache": False}


def _images(model: Any, is_large: bool, name: str = "pixel_values") -> dict[str, Any]:
    return {name: torch.randn(4 if is_large else 1, 3, 224, 224)}


def _captioned_images(model: Any, is_large: bool) -> dict[str, Any]:
    return {**_images(model, is_large), "input_ids": _ids(is_large)[:, :16]}


def _spectrograms(model: Any, is_large: bool) -> dict[str, Any]:
    tokens = _ids(is_large, small=1)[:, :64]
    features = torch.randn(len(tokens), model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return {"input_features": features, "decoder_input_ids": tokens, "use_cache": False}


def _sound(model: Any, is_large: bool) -> dict[str, Any]:
    return {"input_values": torch.randn(1, 64000 if is_large else 8000)}


def _latents(model: Any, is_large: bool, **shapes: tuple[int, ...]) -> dict[str, Any]:
    batch = 4 if is_large else 1
    inputs = {name: torch.randn(batch, *shape) for name, shape in shapes.items()}
    return {**inputs, "timestep": torch.full([batch], 1)}


def _labelled_latents(model: Any, is_large: bool) -> dict[str, Any]:
    inputs = _latents(model, is_large, hidden_states=(4, 32, 32))
    return {**inputs, "class_labels": inputs["timestep"].clone()}


def _flux_latents(model: Any, is_large: bool) -> dict[str, Any]:
    shapes = {
        "hidden_states": (256, 64),
        "encoder_hidden_states": (32, WIDTH),
        "pooled_projections": (WIDTH,),
    }
    return {
        **_latents(model, is_large, **shapes),
        "img_ids": torch.rand(256, 3),
        "txt_ids": torch.zeros(32, 3),
    }


_SIZES = {"hidden_size": WIDTH, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8}
_TEXT = {**_SIZES, "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = {**_TEXT, "num_key_value_heads": 4, "head_dim": 64}
_EXPERTS = {**_GROUPED, "num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 512}
_SEQ2SEQ = {
    "d_model": WIDTH,
    **{
        f"{half}_{size}": n
        for half in ("encoder", "decoder")
        for size, n in (("layers", 2), ("attention_heads", 8), ("ffn_dim", 1024))
    },
}
_STAGES = {"depths": [1, 1, 1, 1]}


def _transformers(kind: str, inputs: Any, auto: str = "AutoModel", **settings: Any) -> Architecture:
    return Architecture(
        lambda: getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **settings)),
        inputs,
    )


def _causal(kind: str, **settings: Any) -> Architecture:
    return _transformers(kind, _prompt, "AutoModelForCausalLM", **settings)


def _timm(name: str, **settings: Any) -> Architecture:
    def build() -> nn.Module:
        import timm

        return timm.create_model(name, **settings)

    return Architecture(build, partial(_images, name="x"))


def _diffusers(name: str, inputs: Any, **settings: Any) -> Architecture:
    def build() -> nn.Module:
        import diffusers

        return getattr(diffusers, name)(**settings)

    return Architecture(build, inputs)


def _pretrained(name: str, inputs: Any, auto: str = "AutoModel") -> Architecture:
    return Architecture(
        lambda: getattr(transformers, auto).from_pretrained(name, dtype=torch.float32), inputs
    )


_BLOCKS = {"num_layers": 2, "num_attention_heads": 8, "attention_head_dim": 64}
RANDOM = {
    "llama": _causal("llama", **_GROUPED),
    "qwen3": _causal("qwen3", **_GROUPED),
    "gemma2": _causal("gemma2", **_GROUPED),
    "phi3": _causal("phi3", **_TEXT),
    "gpt-neox": _causal("gpt_neox", **_TEXT),
    "falcon": _causal("falcon", **_TEXT),
    "bloom": _causal("bloom", hidden_size=WIDTH, n_layer=2, n_head=8, vocab_size=VOCABULARY),
    "opt": _causal("opt", **_TEXT, ffn_dim=1024),
    "mamba": _causal("mamba", hidden_size=768, num_hidden_layers=1, vocab_size=VOCABULARY),
    "mixtral": _causal("mixtral", **_EXPERTS),
    "qwen3-moe": _causal("qwen3_moe", **_EXPERTS, moe_intermediate_size=256),
    "gpt-oss": _causal("gpt_oss", **_EXPERTS),
    "llama4": _causal("llama4_text", **_EXPERTS, intermediate_size_mlp=1024),
    "deepseek-v3": _causal(
        "deepseek_v3",
        **_TEXT,
        num_key_value_heads=8,
        n_routed_experts=16,
        n_group=4,
        topk_group=2,
        num_experts_per_tok=2,
        first_k_dense_replace=1,
        moe_intermediate_size=256,
        q_lora_rank=256,
        kv_lora_rank=128,
    ),
    "albert": _transformers("albert", _text, **_TEXT),
    "deberta-v2": _transformers(
        "deberta-v2", _text, **_TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"]
    ),
    "modernbert": _transformers("modernbert", _text, **_TEXT),
    "xlnet": _transformers(
        "xlnet", _text, d_model=WIDTH, n_layer=2, n_head=8, d_inner=1024, vocab_size=VOCABULARY
    ),
    "pegasus": _transformers(
        "pegasus", _two_texts, "AutoModelForSeq2SeqLM", **_SEQ2SEQ, vocab_size=VOCABULARY
    ),
    "clip": _transformers("clip", _captioned_images, text_config=_TEXT, vision_config=_SIZES),
    "siglip": _transformers("siglip_vision_model", _images, **_SIZES),
    "beit": _transformers("beit", _images, **_SIZES),
    "segformer": _transformers("segformer", _images, **_STAGES, hidden_sizes=[256, 256, 320, 512]),
    "wav2vec2": _transformers("wav2vec2", _sound, **_SIZES, conv_dim=[256] * 7),
    "timm resnet": _timm("resnet50", layers=(1, 1, 1, 1)),
    "timm convnext": _timm("convnext_base", **_STAGES, dims=(256, 256, 512, 1024)),
    "timm swin": _timm("swin_base_patch4_window7_224", depths=(2, 1), embed_dim=256, num_heads=(8, 16)),
    "timm mixer": _timm("mixer_s16_224", num_classes=0),
    "timm eva02": _timm("eva02_base_patch14_224", depth=2),
    "timm deit3": _timm("deit3_small_patch16_224", depth=2),
    "diffusers unet": _diffusers(
        "UNet2DConditionModel",
        partial(_latents, sample=(4, 16, 16), encoder_hidden_states=(77, WIDTH)),
        block_out_channels=(256, 512),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=WIDTH,
    ),
    "diffusers dit": _diffusers("DiTTransformer2DModel", _labelled_latents, **_BLOCKS),
    "diffusers flux": _diffusers(
        "FluxTransformer2DModel",
        _flux_latents,
        **_BLOCKS | {"num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (8, 28, 28)},
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
    ),
}
PRETRAINED = {
    "GPT-2": _pretrained("openai-community/gpt2", _prompt, "AutoModelForCausalLM"),
    "SmolLM2-135M": _pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", _prompt, "AutoModelForCausalLM"),
    "BERT-base": _pretrained("google-bert/bert-base-uncased", _text),
    "RoBERTa-base": _pretrained("FacebookAI/roberta-base", _text, "AutoModelForMaskedLM"),
    "T5-small": _pretrained("google-t5/t5-small", _two_texts, "AutoModelForSeq2SeqLM"),
    "BART-large": _pretrained("facebook/bart-large-cnn", _two_texts, "AutoModelForSeq2SeqLM"),
    "ViT-base": _pretrained("google/vit-base-patch16-224", _images, "AutoModelForImageClassification"),
    "DINOv2-small": _pretrained("facebook/dinov2-small", _images),
    "Whisper-base": _pretrained("openai/whisper-base", _spectrograms, "AutoModelForSpeechSeq2Seq"),
}
