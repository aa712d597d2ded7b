"""What releasing, saving and loading do to memory and time, each step in a fresh process. It needs Linux.

    python -m benchmarks.memory [--models smollm2-360m random-3b] [--weights int4]

Megabytes are above the idle process, which has imported everything and compiled a small model once.
"""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

import qcompile
from benchmarks import timing
from qcompile.hf import QCompileConfig

Auto = transformers.AutoModelForCausalLM
MODELS = {"smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct", "random-3b": None}
THREE_BILLION = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
"""Llama-3.2-3B's sizes."""


def status(field: str) -> int:
    """In bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def measured(work: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before, start = status("VmRSS"), time.perf_counter()
    result = work()
    figures = {"seconds": time.perf_counter() - start, "peak MB": (status("VmHWM") - before) / 1e6}
    return result, {**figures, "then MB": (status("VmRSS") - before) / 1e6}


def decoder(model: Any) -> Callable[[], Any]:
    from benchmarks.model_peers import InTorch, assert_on_kernels, separately_compiled

    step = InTorch(model, partial(separately_compiled, backend="qcompile", options=model.options)).decoder(
        None, 1, 512, []
    )
    run = partial(step, torch.tensor([[100]]))
    model.first_logits = run().float()
    for _ in range(20):
        run()
    assert_on_kernels(model)
    return run


def releasing(source: str, saved: str, options: dict[str, Any]) -> dict[str, float]:
    idle, model = status("VmRSS"), Auto.from_pretrained(source, dtype=torch.bfloat16)
    for weight in model.parameters():
        weight.sum()  # a mapped file takes no memory until it is read
    in_float, sizes = status("VmRSS"), [weight.nbytes for weight in model.parameters()]
    _, figures = measured(partial(qcompile.release, model, options))
    live, after = qcompile.report(model).resident_bytes, status("VmRSS")
    _, saving = measured(partial(qcompile.save, model, saved))
    return {
        "bf16 MB": sum(sizes) / 1e6,
        "largest layer MB": max(sizes) / 1e6,
        "live MB": live / 1e6,
        "resident before MB": (in_float - idle) / 1e6,
        "resident after MB": (after - idle) / 1e6,
        "seconds": figures["seconds"],
        "seconds to save": saving["seconds"],
        "files MB": sum(path.stat().st_size for path in Path(saved).iterdir()) / 1e6,
    }


def loading(source: str, saved: str, options: dict[str, Any]) -> dict[str, float]:
    with torch.device("meta"):
        model = Auto.from_config(transformers.AutoConfig.from_pretrained(source)).eval()
    model.options, figures = measured(partial(qcompile.load, model, saved))
    return {**figures, "step ms": 1e3 * timing.interleaved_medians({"": decoder(model)}, 30, settle=0)[""]}


def quantizing(source: str, saved: str, options: dict[str, Any]) -> dict[str, float]:
    config = QCompileConfig(**options)
    return measured(partial(Auto.from_pretrained, source, dtype=torch.bfloat16, quantization_config=config))[
        1
    ]


def decoding(source: str, saved: str, options: dict[str, Any]) -> dict[str, float]:
    """Also times the quantizing alone, with the weights in memory and the graph traced."""
    models = {name: Auto.from_pretrained(source, dtype=torch.bfloat16) for name in ("unreleased", "released")}
    qcompile.load(models["released"], saved)
    for model in models.values():
        model.options = options
    steps = {f"{name} step ms": decoder(model) for name, model in models.items()}
    exact, rounded = (model.first_logits for model in models.values())
    if not (exact - rounded).std() < 0.3 * exact.std():  # only the tied embedding differs
        raise AssertionError("the released model gives other results")
    figures = {
        name: 1e3 * seconds for name, seconds in timing.interleaved_medians(steps, 150, settle=0).items()
    }
    for weight in models["unreleased"].parameters():
        weight.neg_()
    return {
        **figures,
        "seconds to quantize": measured(partial(qcompile.refresh, models["unreleased"]))[1]["seconds"],
    }


STEPS = {"release": releasing, "load": loading, "from_pretrained": quantizing, "decode": decoding}


def write_random(folder: Path) -> None:
    config = transformers.LlamaConfig(**THREE_BILLION, tie_word_embeddings=True, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in Auto.from_config(config).named_parameters()}
    # One draw for each shape: drawing them all would take longer than the benchmark.
    draws = {
        shape: (torch.randn(shape) / 200 + (len(shape) == 1)).bfloat16() for shape in set(shapes.values())
    }
    config.save_pretrained(folder)
    save_file(
        {name: draws[shape].clone() for name, shape in shapes.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )


@torch.no_grad()
def child(step: str, source: str, saved: str, weights: str) -> dict[str, float]:
    config = transformers.LlamaConfig(
        hidden_size=256, intermediate_size=256, num_hidden_layers=1, num_attention_heads=4, vocab_size=256
    )
    torch.compile(Auto.from_config(config), backend="qcompile", options={"weights": weights})(
        torch.tensor([[1]])
    )
    return STEPS[step](source, saved, {"weights": weights})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--weights", default="int4")
    parser.add_argument("--out", type=Path, default=Path("build"))
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return print(json.dumps(child(*arguments.child)))

    results: dict[str, Any] = {"machine": timing.machine()}
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            if not MODELS[name]:
                write_random(Path(folder))
            for step in STEPS if MODELS[name] else ("release", "load"):
                command = [
                    sys.executable,
                    "-m",
                    __spec__.name,
                    "--child",
                    step,
                    MODELS[name] or folder,
                    f"{folder}/saved",
                    arguments.weights,
                ]
                done = subprocess.run(command, capture_output=True, text=True, check=False)
                if done.returncode:
                    sys.exit(done.stderr)
                figures = results[f"{name}, {step}"] = json.loads(done.stdout.splitlines()[-1])
                print(
                    f"{name}, {step}:",
                    ", ".join(f"{key} {value:.4g}" for key, value in figures.items()),
                    flush=True,
                )
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "memory.json").write_text(json.dumps(results, indent=1))
    return None


if __name__ == "__main__":
    main()
