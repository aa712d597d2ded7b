"""Time to the first result, cold and warm and by phase, each in a fresh process.

    python -m benchmarks.compile_time [--models gpt2 bert] [--stacks qcompile inductor] [--depths 6 60]

The clock covers quantizing, compiling and one call; importing torch and loading the model come before it.
Cold starts from an empty cache directory, and warm is the median of the next three on it. Precompiled C++
headers live outside that directory; with --new-machine the cold process has to build those too. Language
models run one decode step on a static cache; BERT runs 128 tokens and ViT one image.
"""

import argparse
import copy
import json
import logging
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

MODELS = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
}
STACKS = ("qcompile", "inductor", "torchao")
PHASES = ("total", "dynamo", "pack", "backend")
STEPS = 30
TURNS = 300
WARM_RUNS = 3


def load(name: str, depth: int | None) -> tuple[Any, dict[str, Any]]:
    """With a `depth`, that many layers of the architecture with random weights."""
    if name == "bert":
        return transformers.AutoModel.from_pretrained(MODELS[name]), {
            "input_ids": torch.arange(1000, 1128)[None]
        }
    if name == "vit":
        model = transformers.AutoModelForImageClassification.from_pretrained(MODELS[name])
        return model, {"pixel_values": torch.randn(1, 3, 224, 224)}
    if depth:
        config = transformers.AutoConfig.from_pretrained(MODELS[name], num_hidden_layers=depth)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    cache = transformers.StaticCache(config=model.config, max_cache_len=160)
    model(torch.arange(100, 108)[None], past_key_values=cache)
    return model, {"input_ids": torch.tensor([[108]]), "past_key_values": cache}


class Stages(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: Counter[str] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        self.seconds.update(dict([record.stage]) if hasattr(record, "stage") else {})


@torch.no_grad()
def first_result(name: str, stack: str, depth: int | None) -> dict[str, float]:
    """Runs in the fresh process."""
    from torch._dynamo.utils import compilation_time_metrics

    from benchmarks.timing import interleaved_medians

    torch.manual_seed(0)
    model, inputs = load(name, depth)
    expected = model(**copy.deepcopy(inputs))[0]
    stages, log = Stages(), logging.getLogger("qcompile")
    log.setLevel(logging.DEBUG)
    log.addHandler(stages)
    if stack == "torchao":
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    start = time.perf_counter()
    if stack == "torchao":
        quantize_(model, Int8DynamicActivationInt8WeightConfig())
    quantized = time.perf_counter()
    run = torch.compile(model, backend="qcompile" if stack == "qcompile" else "inductor", fullgraph=True)
    actual = run(**inputs)[0]
    total = time.perf_counter() - start

    if (error := (actual - expected).norm() / expected.norm()) > (1e-3 if stack == "inductor" else 0.5):
        raise AssertionError(f"the result is off by {error:.3f}")
    if stack == "qcompile" and not any(
        layer.kernels for layer in sys.modules["qcompile"].report(model).layers
    ):
        raise AssertionError("no qcompile kernel ran")
    backend = sum(compilation_time_metrics["OutputGraph.call_user_compiler"])
    return {
        "total": total,
        "dynamo": total - (quantized - start) - backend,
        "pack": quantized - start + stages.seconds["pack"],
        "backend": backend - stages.seconds["pack"],
        "step ms": 1e3 * interleaved_medians({"step": lambda: run(**inputs)}, STEPS, settle=0)["step"],
    }


def cold_and_warm(name: str, stack: str, depth: int | None, new_machine: bool) -> dict[str, Any]:
    result: dict[str, Any] = {"model": name, "stack": stack, "depth": depth}
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"} | (
            {"TMPDIR": folder} if new_machine else {}
        )
        command = [sys.executable, "-m", __spec__.name, "--child", json.dumps([name, stack, depth])]
        runs = []
        for _ in range(1 + WARM_RUNS):
            child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
            if child.returncode:
                sys.exit(child.stderr)
            runs.append(json.loads(child.stdout.splitlines()[-1]))
    result |= {"cold": runs[0], "warm": sorted(runs[1:], key=lambda run: run["total"])[WARM_RUNS // 2]}
    cells = [f"{result[state][phase]:.1f}" for state in ("cold", "warm") for phase in PHASES]
    label = f"{name} x{depth}" if depth else name
    print(f"| {label} | {stack} | {' | '.join(cells)} | {result['warm']['step ms']:.1f} |", flush=True)
    return result


@torch.no_grad()
def cost_of_cutting(name: str, is_growing: bool) -> None:
    """The steady-state step with repeated layers compiled once, beside the same graph compiled whole."""
    from benchmarks.model_peers import separately_compiled
    from benchmarks.timing import interleaved_times

    model, inputs = load(name, None)
    steps = {}
    for label in ("cut", "whole"):
        own = copy.deepcopy(inputs)
        if "past_key_values" in own:
            cache = own["past_key_values"] = (
                transformers.DynamicCache(config=model.config)
                if is_growing
                else transformers.StaticCache(config=model.config, max_cache_len=TURNS + 64)
            )
            model(torch.arange(100, 108)[None], past_key_values=cache)
        elif is_growing:
            return
        steps[label] = partial(separately_compiled(model, backend="qcompile")(), **own)
        with mock.patch("qcompile.pipeline.cut", return_value=[]) if label == "whole" else nullcontext():
            for _ in range(40):
                steps[label]()
    times = interleaved_times(steps, TURNS, settle=0)
    cut, whole = (1e3 * statistics.median(seen) for seen in times.values())
    ratio = statistics.median(map(operator.truediv, *times.values()))
    kind = ", growing cache" * is_growing
    print(f"{name}{kind}: cut {cut:.2f} ms, whole {whole:.2f} ms, median ratio {ratio:.3f}", flush=True)


def plot(results: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="decoder layers", ylabel="seconds to the first result")
    for index, stack in enumerate(dict.fromkeys(result["stack"] for result in results)):
        own = [result for result in results if result["stack"] == stack]
        for state, style in (("cold", "-o"), ("warm", "--o")):
            totals = [result[state]["total"] for result in own]
            axes.plot(
                [result["depth"] for result in own],
                totals,
                style,
                color=f"C{index}",
                label=f"{stack}, {state}",
            )
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=STACKS)
    parser.add_argument("--depths", nargs="*", type=int, default=[6, 60])
    parser.add_argument("--new-machine", action="store_true")
    parser.add_argument("--cost-of-cutting", action="store_true", help="time only the step, cut and whole")
    parser.add_argument("--out", type=Path, default=Path("build"))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(first_result(*json.loads(arguments.child))))
        return

    if arguments.cost_of_cutting:
        for name in arguments.models:
            for is_growing in (False, True):
                cost_of_cutting(name, is_growing)
        return

    # Builds the headers, so that no stack pays for them by coming first.
    small = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.LayerNorm(256))
    torch.compile(small, backend="qcompile")(torch.ones(2, 256))

    titles = [
        "Model",
        "Stack",
        *(f"{state} {phase}" for state in ("cold", "warm") for phase in PHASES),
        "step ms",
    ]
    print(f"| {' | '.join(titles)} |\n|---|---|{'--:|' * (len(titles) - 2)}")
    measure = partial(cold_and_warm, new_machine=arguments.new_machine)
    results = [measure(name, stack, None) for name in arguments.models for stack in arguments.stacks]
    stacks = [stack for stack in arguments.stacks if stack != "torchao"]
    by_depth = [measure("smollm2-135m", stack, depth) for depth in arguments.depths for stack in stacks]
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "compile_time.json").write_text(json.dumps(results + by_depth, indent=1))
    if by_depth:
        pretrained = [
            r | {"depth": 30} for r in results if r["model"] == "smollm2-135m" and r["stack"] in stacks
        ]
        plot(
            sorted(by_depth + pretrained, key=lambda result: result["depth"]),
            arguments.out / "compile_time.png",
        )


if __name__ == "__main__":
    main()
