"""`python -m qcompile`: tries a causal language model in float and quantized, side by side."""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

import qcompile
from qcompile.algorithms import needs_calibration
from qcompile.calibration.batches import batches_of_text
from qcompile.options import LAYER_OPTIONS, parse
from qcompile.recipes import resolve


class _Clock:
    """A `generate` streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def tokens_per_second(self) -> float:
        """By the median step, which leaves out the prompt and the steps that had to compile."""
        steps = [after - before for before, after in pairwise(self.times)]
        return 1 / statistics.median(steps[1:] or steps)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    given = vars(parser.parse_args(arguments))
    name, prompt, tokens, device, dtype, file, kv_cache = (
        given.pop(key) for key in ("model", "prompt", "tokens", "device", "dtype", "calibration", "kv_cache")
    )
    try:
        if needs_calibration(resolve(parse(given).choices, is_gpu=False, has_fp8=True)) and not file:
            parser.error("this --mode or --algorithm needs some text to calibrate on; add --calibration FILE")
        calibration = _read(file) if file else None
        import transformers

        from qcompile.hf import KVCache
        from qcompile.hf.generation import compile_for_generate

        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
        if kv_cache:
            KVCache(model.config, kv_cache)  # which raises now, if it cannot serve
    except ImportError:
        sys.exit("python -m qcompile needs transformers; install it with: pip install transformers")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs: Any = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    if inputs["input_ids"].numel() == 0 or tokens < 1:
        parser.error("--prompt must not be empty, and --tokens must be at least 1")

    def generate() -> tuple[str, float]:
        clock = _Clock()
        output = model.generate(**inputs.to(device), max_new_tokens=tokens, do_sample=False, streamer=clock)
        text = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return str(text).strip(), clock.tokens_per_second()

    float_text, float_rate = generate()
    if calibration:
        batches = batches_of_text(calibration, tokenizer, model.config)
        print(f"Calibrating on {sum(map(torch.numel, batches))} tokens.", file=sys.stderr)
        given = qcompile.calibrate(model, batches, given)
    print("Compiling; a first run takes a minute or so.", file=sys.stderr)
    compile_for_generate(model, given, kv_cache)
    text, rate = generate()

    report = qcompile.report(model)
    float_bytes = sum(layer.float_bytes for layer in report.layers)
    read_bytes = sum(layer.packed_bytes or layer.float_bytes for layer in report.layers)
    print(f"{report}\n\nfloat:    {float_text}\n\nqcompile: {text}\n")
    print(f"{'':24}{'tokens/s':>10}{'matrices in use, MB':>22}")
    print(
        f"{'eager ' + str(model.dtype).removeprefix('torch.'):24}{float_rate:10.1f}{float_bytes / 1e6:22.0f}"
    )
    print(f"{'qcompile ' + given.get('weights', 'int8'):24}{rate:10.1f}{read_bytes / 1e6:22.0f}")


def _read(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error}); save it as that") from error
    if not text.strip():
        raise ValueError(f"{file} is empty; give some text like what the model will meet")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m qcompile", description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or folder"
    )
    parser.add_argument("--prompt", default="Explain in a few sentences why the sky is blue.")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate at most")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="auto", choices=("auto", "float32", "bfloat16", "float16"))
    for option, values in LAYER_OPTIONS.items():
        by_text = {str(value).lower(): value for value in values}
        parser.add_argument(
            f"--{option.replace('_', '-')}",
            type=lambda text, by_text=by_text: by_text.get(text.lower(), text),  # type: ignore[misc]
            metavar="|".join(by_text),
            default=argparse.SUPPRESS,
        )
    parser.add_argument("--kv-cache", choices=("int8", "fp8"), help="by default it is in the model's dtype")
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="UTF-8 text to calibrate on")
    parser.add_argument("--exclude", nargs="+", metavar="GLOB", default=argparse.SUPPRESS)
    parser.add_argument("--dump", metavar="DIRECTORY", default=argparse.SUPPRESS)
    return parser


if __name__ == "__main__":
    main()
