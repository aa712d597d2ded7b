"""Turns the user's batches into calls of the model that hold no padding.

A padded batch is split into its sequences. Masking rows inside the model would not do: a layer's rows need
not line up with any mask, as after routing to experts, or where an encoder's meet a decoder's.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

_IGNORED_LABEL = -100
_SEQUENCE_TOKENS = 512
_CHARACTERS_A_TOKEN = 8
"""More than tokenizers take on average, for any common kind of text."""


class Call(NamedTuple):
    """Positional arguments are under their parameters' names too, and come first."""

    arguments: dict[str, Any]
    positional: int

    def make(self, model: Callable[..., Any]) -> None:
        # Copies, as the model may write to its inputs or fill a cache among them, and is run more than once.
        values = [
            (k, v.clone() if isinstance(v, Tensor) else copy.deepcopy(v)) for k, v in self.arguments.items()
        ]
        model(*(value for _, value in values[: self.positional]), **dict(values[self.positional :]))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In training mode, dropout would distort the inputs and batch norms would learn from them."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def batches_of_text(text: str, tokenizer: Any, config: Any, tokens: int = 16384) -> list[Tensor]:
    """Sequences for a transformers model, of at most that many tokens in all, from all over the text."""
    length = min(_SEQUENCE_TOKENS, tokens, getattr(config, "max_position_embeddings", tokens))
    count = tokens // length
    # Cutting first keeps a huge file from being tokenized. A short one is used from its start.
    size, step = _CHARACTERS_A_TOKEN * length, len(text) // count
    pieces = [text[i * step : i * step + size] for i in range(count)] if step >= size else [text]
    most = tokens // len(pieces)
    encoded = (tokenizer(piece, return_tensors="pt", truncation=True, max_length=most) for piece in pieces)
    return [batch for piece in encoded for batch in piece["input_ids"].split(length, dim=1)]


def unpadded_calls(model: nn.Module, batches: Iterable[Any]) -> list[Call]:
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be a list of batches, not a {type(batches).__name__}; pass [batch].")
    device = next((weight.device for weight in model.parameters()), None)
    calls = []
    for index, batch in enumerate(batches):
        call = as_call(model, batch, f"Calibration batch {index}")
        tensors = {name: value for name, value in call.arguments.items() if isinstance(value, Tensor)}
        if any(tensor.isnan().any() for tensor in tensors.values()):
            raise ValueError(f"Calibration batch {index} holds NaN; mend it or leave it out.")
        if tensors and not any(map(Tensor.numel, tensors.values())):
            continue
        if device and all(tensor.is_cpu for tensor in tensors.values()):
            tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        for part in _sequences(tensors, _masks(model, tensors), index):
            calls.append(call._replace(arguments={**call.arguments, **part}))
    if not calls:
        raise ValueError("There is nothing to calibrate on: batches is empty, or holds only padding.")
    return calls


def as_call(model: nn.Module, batch: Any, what: str) -> Call:
    if isinstance(batch, Mapping):
        return Call(dict(batch), 0)
    values = [batch] if isinstance(batch, Tensor) else batch
    if not isinstance(values, tuple | list):
        raise TypeError(
            f"{what} is a {type(batch).__name__}; give a tensor, a tuple of arguments, "
            "or a dict of keyword arguments such as a tokenizer returns."
        )
    names = dict(enumerate(inspect.signature(model.forward).parameters))
    return Call({names.get(i, str(i)): value for i, value in enumerate(values)}, len(values))


def _masks(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """By the name of a tensor, the positions in it that are not padding, as transformers marks them."""
    main, decoder = tensors.get("attention_mask"), tensors.get("decoder_attention_mask")
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if has_decoder and decoder is None and "labels" in tensors:
        decoder = tensors["labels"] != _IGNORED_LABEL
    masks = {}
    for name, tensor in tensors.items():
        mask = decoder if name.startswith("decoder_") or (has_decoder and name == "labels") else main
        if mask is not None and mask.dim() == 2 and tensor.shape[:2] == mask.shape and not mask.all():
            masks[name] = mask.bool()
    return masks


def _sequences(
    tensors: dict[str, Tensor], masks: dict[str, Tensor], index: int
) -> Iterator[dict[str, Tensor]]:
    if not masks:
        yield tensors
        return
    count = len(next(iter(masks.values())))
    for name, tensor in tensors.items():
        if tensor.dim() and len(tensor) != count and count > 1:
            raise ValueError(
                f"Calibration batch {index} is padded, and its {name!r} has no row for each sequence to "
                "split it by; give batches without padding, such as one sequence each."
            )
    for row in range(count):
        if all(mask[row].any() for mask in masks.values()):
            part = {name: t[row : row + 1] if t.dim() and count > 1 else t for name, t in tensors.items()}
            yield part | {name: part[name][:, mask[row]] for name, mask in masks.items()}
