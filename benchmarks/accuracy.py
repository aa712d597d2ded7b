"""How far quantized models move from float: ours through the compiled kernels, beside other tools' rules.

    python -m benchmarks.accuracy TEXT [OTHER_TEXT ...] [--calibration TEXT] [--models gpt2] [--only int4]

Output heads stay in float for everyone, except in the row that says otherwise.
"""

import argparse
import copy
import json
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import qcompile
from benchmarks.accuracy_peers import PEERS
from benchmarks.compile_time import Stages
from qcompile.calibration.batches import batches_of_text

CONTEXT, IMAGES = 512, 64
HEADS = ["lm_head", "classifier", "pooler"]
INT4 = {"weights": "int4"}
STATIC_FP8 = {"weights": "fp8", "mode": "static", "group_size": "tensor"}

WITHOUT_DATA = {"default, head included": None, "int8": {}, "int4": INT4}
FOR_LANGUAGE_MODELS = {
    "int4 rtn": {**INT4, "algorithm": "rtn"},
    "int4 hqq": {**INT4, "algorithm": "hqq"},
    "int4 as on a GPU": {**INT4, "group_size": 64, "mode": "weight_only"},
}
CALIBRATED = {
    "int4 awq": {**INT4, "algorithm": "awq"},
    "int4 gptq": {**INT4, "algorithm": "gptq"},
    "int4 calibrated": INT4,
    "static fp8 rtn": {**STATIC_FP8, "algorithm": "rtn"},
    "static fp8 calibrated": STATIC_FP8,
}

Batch = dict[str, Tensor]


def sequences(name: str, text: str, tokens: int, length: int) -> Tensor:
    """The text's first tokens, as [sequences, 1, length]."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=tokens).input_ids
    if ids.numel() < tokens:
        raise SystemExit(f"A text has {ids.numel()} tokens, and {tokens} are needed; lower --tokens.")
    return ids[0, : tokens // length * length].view(-1, 1, length)


def passages(name: str, text: str, tokens: int) -> list[Batch]:
    return [{"input_ids": ids} for ids in sequences(name, text, tokens, CONTEXT)]


def continuations(name: str, text: str, tokens: int) -> list[Batch]:
    halves = (ids.chunk(2, 1) for ids in sequences(name, text, 2 * tokens, 256))
    return [{"input_ids": first, "decoder_input_ids": second} for first, second in halves]


def photographs(name: str, text: str, tokens: int) -> list[Batch]:
    """Random crops of those that come with scikit-image."""
    from skimage import data

    pictures = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    generator, crops = torch.Generator().manual_seed(0), []
    for index in range(IMAGES):
        picture = torch.from_numpy(pictures[index % len(pictures)]).permute(2, 0, 1) / 127.5 - 1
        side = int(torch.randint(200, min(picture.shape[1:]), (), generator=generator))
        top, left = (int(torch.randint(size - side, (), generator=generator)) for size in picture.shape[1:])
        crop = picture[None, :, top : top + side, left : left + side]
        crops.append(nn.functional.interpolate(crop, 224, mode="bilinear", antialias=True))
    return [{"pixel_values": batch} for batch in torch.cat(crops).split(8)]


def predictions(actual: Tensor, exact: Tensor, _: Batch) -> dict[str, float]:
    actual, exact = actual.log_softmax(-1), exact.log_softmax(-1)
    return {
        "KL": float((exact.exp() * (exact - actual)).sum(-1).mean()),
        "top-1": float((exact.argmax(-1) == actual.argmax(-1)).float().mean()),
    }


def next_tokens(actual: Tensor, exact: Tensor, batch: Batch) -> dict[str, float]:
    losses = [
        nn.functional.cross_entropy(each[0, :-1], batch["input_ids"][0, 1:]) for each in (actual, exact)
    ]
    return {**predictions(actual, exact, batch), "perplexity": float(losses[0] - losses[1])}


def embeddings(actual: Tensor, exact: Tensor, _: Batch) -> dict[str, float]:
    return {"cosine": float(torch.cosine_similarity(actual, exact, -1).mean())}


FORMATS: dict[str, Callable[[float], str]] = {
    "KL": "{:.4f}".format,
    "top-1": "{:.1%}".format,
    "cosine": "{:.5f}".format,
    "perplexity": lambda added_loss: f"{torch.tensor(added_loss).expm1():+.1%}",
}


class Task(NamedTuple):
    name: str
    kind: str = "AutoModelForCausalLM"
    batches: Callable[[str, str, int], list[Batch]] = passages
    compare: Callable[[Tensor, Tensor, Batch], dict[str, float]] = next_tokens


TASKS = {
    "smollm2-135m": Task("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "smollm2-360m": Task("HuggingFaceTB/SmolLM2-360M-Instruct"),
    "gpt2": Task("openai-community/gpt2"),
    "bert": Task("google-bert/bert-base-uncased", "AutoModel", compare=embeddings),
    "vit": Task("google/vit-base-patch16-224", "AutoModelForImageClassification", photographs, predictions),
    "t5": Task("google/flan-t5-small", "AutoModelForSeq2SeqLM", continuations, predictions),
}


def layers_of(model: nn.Module) -> dict[str, Any]:
    """Those that every contender quantizes."""
    found = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D))
    return {name: layer for name, layer in found if name.partition(".")[0] not in HEADS}


def with_peer(model: nn.Module, rewrite: Callable[[nn.Linear], float]) -> tuple[Any, float, float]:
    """The model to run, its bits a weight, and the seconds that quantizing took."""
    start, bits, count = time.perf_counter(), 0.0, 0
    for name, layer in layers_of(model).items():
        matrix = layer.weight.T.contiguous() if isinstance(layer, Conv1D) else layer.weight
        linear = nn.Linear(*reversed(matrix.shape), device="meta")
        linear.weight, linear.bias = nn.Parameter(matrix, requires_grad=False), layer.bias
        bits, count = bits + rewrite(linear) * matrix.numel(), count + matrix.numel()
        model.set_submodule(name, linear)
    return model, bits / count, time.perf_counter() - start


def with_ours(model: nn.Module, options: Any, data: Any, batch: Batch) -> tuple[Any, float, float]:
    torch.compiler.reset()
    start, options = time.perf_counter(), {} if options is None else {**options, "exclude": HEADS}
    options = qcompile.calibrate(model, data, options) if data else options
    calibrating, stages = time.perf_counter() - start, Stages()
    logging.getLogger("qcompile").addHandler(stages)
    run = torch.compile(model, backend="qcompile", options=options)
    run(**batch)
    logging.getLogger("qcompile").removeHandler(stages)

    by_name = {layer.name: layer for layer in qcompile.report(model).layers}
    layers = [by_name[name] for name in layers_of(model)]
    if left := [layer for layer in layers if not layer.kernels]:
        raise AssertionError(f"layers ran in float: {left}")
    bits = 32 * sum(layer.packed_bytes for layer in layers) / sum(layer.float_bytes for layer in layers)
    return run, bits, calibrating + stages.seconds["pack"]


def measure(
    task: Task, texts: list[str], calibration: str | None, arguments: Any
) -> Iterator[dict[str, Any]]:
    model = getattr(transformers, task.kind).from_pretrained(task.name, dtype=torch.float32).eval()
    model.config.use_cache = False
    ours, data = dict(WITHOUT_DATA), None
    if task.compare is next_tokens:
        ours |= FOR_LANGUAGE_MODELS | (CALIBRATED if calibration else {})
        tokenizer = transformers.AutoTokenizer.from_pretrained(task.name)
        data = calibration and batches_of_text(
            calibration, tokenizer, model.config, arguments.calibration_tokens
        )
    else:
        texts = texts[:1]
    sets = [task.batches(task.name, text, arguments.tokens) for text in texts]
    exact = [[model(**batch)[0] for batch in batches] for batches in sets]

    for name in (*PEERS, *ours):
        title = name if name in PEERS else f"qcompile {name}"
        if not any(word in title for word in arguments.only):
            continue
        if name in PEERS:
            run, bits, seconds = with_peer(copy.deepcopy(model), PEERS[name])
        else:
            given = data if name in CALIBRATED else None
            run, bits, seconds = with_ours(copy.deepcopy(model), ours[name], given, sets[0][0])
        scores = []
        for batches, outputs in zip(sets, exact, strict=True):
            each = [task.compare(run(**b)[0], output, b) for b, output in zip(batches, outputs, strict=True)]
            scores.append({key: sum(one[key] for one in each) / len(each) for key in each[0]})
        yield {
            "contender": title,
            "bits": bits,
            "seconds": seconds,
            "scores": scores,
        }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", nargs="+", type=Path, help="later ones are for the language models only")
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="WORD", help="contenders with one of these in their name"
    )
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--calibration-tokens", type=int, default=4096)
    parser.add_argument("--out", type=Path, default=Path("build"))
    arguments = parser.parse_args()
    *texts, calibration = (
        p and p.read_text(encoding="utf-8-sig") for p in (*arguments.texts, arguments.calibration)
    )
    logging.getLogger("qcompile").setLevel(logging.DEBUG)

    results: dict[str, list[Any]] = {}
    arguments.out.mkdir(parents=True, exist_ok=True)
    for model in arguments.models:
        for row in measure(TASKS[model], texts, calibration, arguments):
            cells = [(key, FORMATS[key](value)) for scores in row["scores"] for key, value in scores.items()]
            if model not in results:
                print(f"\n| {model} | bits | seconds | {' | '.join(key for key, _ in cells)} |")
                print("|---|" + "--:|" * (2 + len(cells)))
            figures = [f"{row['bits']:.2f}", f"{row['seconds']:.1f}", *(text for _, text in cells)]
            print(f"| {row['contender']} | {' | '.join(figures)} |", flush=True)
            results.setdefault(model, []).append(row)
            (arguments.out / "accuracy.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
