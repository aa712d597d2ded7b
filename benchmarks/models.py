"""Times whole models beside their peers, in one run.

    python -m benchmarks.models [--cases prefill 1x128 8x4096 kl encoders memory] [--only qcompile llama.cpp]
    python -m benchmarks.models --device cuda --model llama-8b --cases 1x128

`8x4096` is decoding eight sequences after 4096 tokens. Contenders take turns, and every result is checked
against the float model's. llama.cpp has to be built natively, and OpenVINO needs `optimum-cli` on the path.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cached_property, partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import qcompile
from benchmarks import encoders, timing
from benchmarks.memory import status
from benchmarks.model_peers import CONTENDERS, InTorch, assert_on_kernels, computing_nothing, filled
from qcompile.hf import KVCache, QCompileConfig
from qcompile.hf.generation import compile_for_generate

RANDOM = {
    "llama-8b": {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "tinyllama": {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_key_value_heads": 4,
        "num_hidden_layers": 22,
    },
}
THROUGH_GENERATE = {
    "qcompile int4, generate": "int4",
    "qcompile int8, generate": "int8",
    "eager bf16, generate": None,
}
PROMPT, STEPS, WARM_STEPS, ROOM = 512, 12, 20, 384
MOST_ERROR = {4: 0.6, 8: 0.3, 16: 0.3, 32: 0.01}
"""Of the logits, relative to their spread. A wrong kernel's is about 1.4."""

Turn = Callable[[], float]
"""Gives the seconds for one step or one prompt."""


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.name, self.device, self.folder = arguments.model, torch.device(arguments.device), arguments.out
        self.rounds, self.text, self.runners = arguments.rounds, arguments.text, {}
        self.machine: dict[str, float] = {}  # its limits during the latest case
        names = [n for n, c in CONTENDERS.items() if c.dtype or self.name not in RANDOM] + list(
            THROUGH_GENERATE
        )
        self.names = [name for name in names if any(word in name for word in arguments.only)]

    def model(self, dtype: torch.dtype, **how: Any) -> Any:
        if self.name not in RANDOM:
            return transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=dtype, **how).to(
                self.device
            )
        torch.manual_seed(0)
        with self.device:
            config = transformers.LlamaConfig(
                **RANDOM[self.name], max_position_embeddings=8192, initializer_range=0.005
            )
            return (
                transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(dtype).eval()
            )

    @cached_property
    def tokens(self) -> Tensor:
        if self.name in RANDOM:
            return torch.randint(32000, (8192,), generator=torch.Generator().manual_seed(0)).to(self.device)
        text = self.text.read_text(encoding="utf-8-sig")[:60000]
        return (
            transformers.AutoTokenizer.from_pretrained(self.name)(text, return_tensors="pt")
            .input_ids[0]
            .to(self.device)
        )

    @cached_property
    def reference(self) -> Any:
        return self.model(torch.float32 if self.device.type == "cpu" else torch.bfloat16)

    def runner(self, name: str) -> Any:
        if name not in self.runners and name in CONTENDERS:
            _, dtype, make = CONTENDERS[name]
            self.runners[name] = make(self.model(dtype)) if dtype else make(self.name, self.folder)
        elif name not in self.runners:
            weights = THROUGH_GENERATE[name]
            how = {"quantization_config": QCompileConfig(weights=weights)} if weights else {}
            self.runners[name] = model = self.model(torch.bfloat16, **how)
            if weights and self.name in RANDOM:
                compile_for_generate(model, {"weights": weights}, None)
        return self.runners[name]

    def check(self, name: str, logits: Tensor, expected: Tensor) -> None:
        difference = logits.float() - expected.float()
        bits = CONTENDERS[name].bits if name in CONTENDERS else 4 if "int4" in name else 8
        if not (error := difference.std() / expected.float().std()) <= MOST_ERROR[bits]:
            raise AssertionError(f"{name} is off by {error:.3f}")
        if name.startswith("qcompile"):
            assert_on_kernels(self.runner(name).model if name in CONTENDERS else self.runner(name))

    def timed(self, call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def generating(self, name: str, prompt: Tensor, steps: int, expected: Tensor, heads: Any = None) -> Turn:
        """With `heads`, a cache has all but the last token already, which spares a long prefill."""
        model = self.runner(name)

        def turn() -> float:
            how: dict[str, Any] = {"max_new_tokens": 1 + steps, "eos_token_id": model.config.vocab_size}
            if heads:
                cache = KVCache(model.config, None) if THROUGH_GENERATE[name] else transformers.DynamicCache()
                how["past_key_values"] = filled(cache, heads, len(prompt), model.dtype)
            clock = _Clock()
            model.generate(prompt, do_sample=False, logits_processor=[clock], pad_token_id=0, **how)
            self.check(name, clock.first, expected)
            gaps = [after - before for before, after in pairwise(clock.times)]
            return statistics.median(gaps[1 + WARM_STEPS :] or gaps)

        return turn

    def prefill(self) -> dict[str, float]:
        prompt = self.tokens[:PROMPT].clone()
        expected = self.reference(prompt[None], logits_to_keep=1).logits[0, -1]
        turns = {}
        for name in self.names:
            if name in CONTENDERS:
                turns[name] = partial(
                    self._checked_prefill, name, self.runner(name).prefill(prompt), expected
                )
            else:
                turns[name] = self.generating(name, prompt[None], 0, expected)
        return self.rates(PROMPT, turns)

    def _checked_prefill(self, name: str, run: Callable[[], Tensor], expected: Tensor) -> float:
        logits = []
        seconds = self.timed(lambda: logits.append(run()))
        self.check(name, logits[0], expected)
        return seconds

    def decode(self, batch: int, context: int) -> dict[str, float]:
        prompt = self.tokens[:context]
        output = self.reference(self.tokens[None, : context + 1], logits_to_keep=1)
        cache, expected = (
            next(v for v in output.values() if isinstance(v, transformers.Cache)),
            output.logits[0, -1],
        )
        heads = [(layer.keys[:, :, :context], layer.values[:, :, :context]) for layer in cache.layers]
        turns = {}
        for name in self.names:
            if name in CONTENDERS:
                step = self.runner(name).decoder(prompt, batch, context + ROOM, heads)
                turns[name] = self._stepping(name, step, batch, context, expected)
            else:
                whole, given = (
                    self.tokens[: context + 1].repeat(batch, 1),
                    heads if batch * context > PROMPT else None,
                )
                turns[name] = self.generating(name, whole, WARM_STEPS + STEPS, expected, given)
        return self.rates(batch, turns)

    def _stepping(
        self, name: str, step: Callable[[Tensor], Tensor], batch: int, context: int, expected: Tensor
    ) -> Turn:
        tokens = iter([token.repeat(batch, 1) for token in self.tokens[context : context + ROOM]])
        self.check(name, step(next(tokens)), expected)
        for _ in range(WARM_STEPS * name.startswith("qcompile")):
            step(next(tokens))

        def queued() -> None:
            for token in islice(tokens, STEPS):
                step(token)

        if self.device.type == "cuda":  # Python goes on to the next step while the GPU runs this one.
            return lambda: self.timed(queued) / STEPS
        return lambda: statistics.median(self.timed(partial(step, next(tokens))) for _ in range(STEPS))

    def rates(self, tokens: int, turns: dict[str, Turn]) -> dict[str, float]:
        """The first round compiles, and does not count. A contender ten times off the best gets one more."""
        limits = timing.limits() if self.device.type == "cpu" else {}
        all_turns = {name: partial(self.timed, limit.call) for name, limit in limits.items()} | turns
        times: dict[str, list[float]] = {name: [] for name in all_turns}
        for round_ in range(1 + self.rounds):
            best = min(min(times[name], default=0) for name in turns)
            for name, turn in all_turns.items():
                if round_ < 2 or name in limits or times[name][0] < 10 * best:
                    time.sleep(timing.SETTLE_SECONDS)
                    times[name] += [turn()][: bool(round_)]
        self.machine = timing.rates_of_limits(times) if limits else {}
        return {name: tokens / statistics.median(times[name]) for name in turns}

    def limits(self) -> dict[str, float]:
        """Tokens/s if all that a step did was read its weights, or a prompt issue its dot instructions."""
        machine, memory = self.machine, torch.ones(1 << 25)
        runner = InTorch(self.model(torch.bfloat16), computing_nothing)
        step, token = runner.decoder(self.tokens[:0], 1, ROOM, []), self.tokens[None, :1]
        # Summing that memory leaves the caches as cold as the weights would.
        python = statistics.median([memory.sum(), self.timed(partial(step, token))][1] for _ in range(21))
        config, results = (
            self.reference.config,
            {**machine, "a backend that computes nothing, ms": 1e3 * python},
        )
        layers = self.reference.model.layers
        # After the last attention, only the last token goes on.
        skipped = {*layers[-1].mlp.parameters(), layers[-1].self_attn.o_proj.weight}
        in_layers = sum(weight.numel() for weight in {*layers.parameters()} - skipped if weight.dim() == 2)
        in_attention = config.num_hidden_layers * config.num_attention_heads * config.head_dim * PROMPT
        for bits in ("int4", "int8"):
            if runner := self.runners.get(f"qcompile {bits}"):
                read = sum(layer.packed_bytes for layer in qcompile.report(runner.model).layers)
                results[f"{bits} decode"] = 1 / (read / 1e9 / machine["read GB/s"] + python)
                seconds = in_layers / machine[f"{bits} dot GOP/s"] + in_attention / machine["fp32 dot GOP/s"]
                results[f"{bits} prefill"] = 1e9 / 2 / seconds
        return results

    def cache_error(self) -> dict[str, float]:
        """The KL that an 8-bit cache adds to the float model over 4096 tokens, and its share of bytes."""
        tokens, results = self.tokens[None, :4096], {}
        hidden = self.reference.model(tokens, use_cache=False).last_hidden_state[0]
        for dtype in ("int8", "fp8"):
            cache, total = KVCache(self.reference.config, dtype, tokens.shape[1]), 0.0
            other = self.reference.model(tokens, past_key_values=cache).last_hidden_state[0]
            for rows in zip(hidden.split(512), other.split(512), strict=True):
                exact, rounded = (self.reference.lm_head(part).float().log_softmax(-1) for part in rows)
                total += float((exact.exp() * (exact - rounded)).sum())
            in_bf16 = sum(2 * (layer.keys.numel() + layer.values.numel()) for layer in cache.layers)
            results |= {f"{dtype} KL": total / tokens.shape[1], f"{dtype} bytes": cache.nbytes / in_bf16}
        return results

    def peak_memory(self) -> dict[str, float]:
        """In MB, of a fresh process that loads the model and decodes, compiling included."""
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--child"]
        run = partial(subprocess.run, capture_output=True, text=True, check=True)
        return {name: float(run([*command, name]).stdout.split()[-1]) for name in self.names}

    def decode_alone(self, name: str) -> float:
        runner, prompt = self.runner(name), self.tokens[:1]
        if name in CONTENDERS:
            runner.decoder(prompt, 1, 128 + ROOM, [])(prompt[None].clone())
        else:
            runner.generate(prompt[None], max_new_tokens=4)
        return (torch.cuda.max_memory_allocated() if self.device.type == "cuda" else status("VmHWM")) / 1e6


class _Clock:
    """A logits processor that notes when each step ends."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def __call__(self, tokens: Tensor, logits: Tensor) -> Tensor:
        if logits.is_cuda:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        if len(self.times) == 2:
            self.first = logits[-1].clone()
        return logits


def plot(results: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(
        figsize=(5.5 * len(results), 1 + 0.25 * max(map(len, results.values()))), layout="constrained"
    )
    for index, (case, rates) in enumerate(results.items(), 1):
        axes = figure.add_subplot(1, len(results), index, title=case, xlabel="tokens/s")
        names = sorted(rates, key=rates.get)
        bars = axes.barh(
            names, [rates[n] for n in names], color=["C0" if "qcompile" in n else "C7" for n in names]
        )
        axes.bar_label(bars, fmt="%.0f", padding=2)
        axes.margins(x=0.12)
    figure.savefig(path, dpi=90)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--model", help=f"a Llama on the hub, or with random weights one of {', '.join(RANDOM)}"
    )
    parser.add_argument(
        "--cases",
        nargs="+",
        default=["prefill", "1x128", "8x128", "1x4096", "8x4096", "kl", "encoders", "memory"],
    )
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="WORD", help="contenders with one of these in their name"
    )
    parser.add_argument("--text", type=Path, default=Path(argparse.__file__), help="of 5000 tokens or more")
    parser.add_argument(
        "--rounds",
        type=int,
        default=7,
        choices=range(1, 1 + (ROOM - WARM_STEPS - 1) // STEPS - 1),
        metavar="N",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("build"), help="also keeps the peers' converted models"
    )
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.model = arguments.model or (
        "llama-8b" if arguments.device == "cuda" else "HuggingFaceTB/SmolLM2-360M-Instruct"
    )
    arguments.out.mkdir(parents=True, exist_ok=True)
    transformers.logging.disable_progress_bar()
    torch._dynamo.config.recompile_limit, torch._dynamo.config.fail_on_recompile_limit_hit = 16, True
    bench = Bench(arguments)
    if arguments.child:
        return print(bench.decode_alone(arguments.child))

    others = {
        "kl": bench.cache_error,
        "memory": bench.peak_memory,
        "encoders": partial(encoders.rates, bench.rounds, bench.device),
    }
    results, rates = {"machine": timing.machine()}, {}
    for case in arguments.cases:
        if case in others:
            results[case] = others[case]()
        else:
            results[case] = rates[case] = (
                bench.prefill() if case == "prefill" else bench.decode(*map(int, case.split("x")))
            )
            if arguments.device == "cpu" and case in ("prefill", "1x128"):
                results[case] = {
                    **rates[case],
                    **{f"limit: {name}": value for name, value in bench.limits().items()},
                }
        print(
            f"\n| {case} | |\n|---|--:|",
            *(f"| {name} | {value:.4g} |" for name, value in results[case].items()),
            sep="\n",
            flush=True,
        )
    (arguments.out / "models.json").write_text(json.dumps(results, indent=1))
    return plot(rates, arguments.out / "models.png") if rates else None


if __name__ == "__main__":
    main()
