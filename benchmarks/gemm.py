"""Times one linear layer through `torch.compile`, beside its peers, in one run.

    python -m benchmarks.gemm [--shapes square bert ragged] [--rows 1 512] [--only qcompile bf16] [--out DIR]
    python -m benchmarks.gemm --device cuda --help

Contenders take turns. Each cycles through copies of the weight, so that small M reads from memory.
"""

import argparse
import json
import operator
import random
import statistics
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import timing
from benchmarks.cpu_peers import CONTENDERS, Layer

SHAPES = {
    "square": [(4096, 4096)],
    "llama-8b": [(1024, 4096), (14336, 4096), (4096, 14336)],
    "smollm2": [(960, 960), (2560, 960), (960, 2560)],
    "bert": [(768, 768), (3072, 768), (768, 3072)],  # ViT-B has the same
    "mlp": [(256, 256)],
    "ragged": [(random.randint(128, 5000), random.randint(512, 5000)) for _ in range(2)],
}
ROTATED_WEIGHTS, MOST_COPIES, LARGEST_ROTATED_M = 200_000_000, 64, 64
"""Even as int4, that many weights are 100 MB. Above that M, arithmetic hides where they come from."""
ERRORS = {4: (0.04, 0.13), 8: (0.005, 0.04), 16: (0, 0.01), 32: (0, 1e-4)}
"""Relative to the exact product, by the bits of a weight. A smaller one means that a finer scheme ran."""
WARM_CALLS, WARM_SECONDS = 20, 0.3
"""Whichever ends first. Runtimes settle over their first calls, as ours does with its replays."""
INT4_FORMATS = "qcompile int4", "qcompile int4 g128"
"""The default and the plainest, whose times are also compared turn by turn."""


def measure(n: int, k: int, rows: list[int], names: list[str], rounds: int) -> list[dict[str, Any]]:
    weight = (torch.randn(n, k) / k**0.5).bfloat16()
    names = [name for name in names if n % CONTENDERS[name].multiple == 0 == k % CONTENDERS[name].multiple]
    many = min(MOST_COPIES, -(-ROTATED_WEIGHTS // (n * k)))
    few = max(1, many // 4)
    results = []
    torch.compiler.reset()
    for copies, counts in (
        (many, [m for m in rows if m <= LARGEST_ROTATED_M]),
        (few, [m for m in rows if m > LARGEST_ROTATED_M]),
    ):
        # Rolled copies differ, so that no runtime can merge them.
        layers = [Layer(weight.roll(index, 0)) for index in range(copies)]
        runners = {name: CONTENDERS[name].build(layers) for name in names if counts}
        for m in counts:
            x = torch.randn(m, k).bfloat16().float()
            exact = x @ layers[-1].weight.float().T
            calls = {name: runner(x) for name, runner in runners.items()}
            for name, call in calls.items():
                error = float((torch.as_tensor(call()[-1]).float() - exact).norm() / exact.norm())
                least, most = ERRORS[CONTENDERS[name].bits]
                if not least <= error <= most:
                    raise AssertionError(f"{name} is off by {error:.4f} at M={m}, N={n}, K={k}")
                deadline = time.perf_counter() + WARM_SECONDS
                for _ in range(WARM_CALLS):
                    if time.perf_counter() < deadline:
                        call()
            limits = timing.limits()
            times = timing.interleaved_times(calls | {name: limits[name].call for name in limits}, rounds)
            us = {name: 1e6 * statistics.median(times[name]) / copies for name in calls}
            results.append({"m": m, "n": n, "k": k, "us": us, "limits": timing.rates_of_limits(times)})
            if times.keys() >= set(INT4_FORMATS):
                turns = map(operator.truediv, *map(times.get, INT4_FORMATS))
                results[-1]["paired"] = statistics.median(turns)
    return results


def show(results: list[dict[str, Any]]) -> None:
    first = results[0]
    title = f"N={first['n']}, K={first['k']}, us"
    print(f"\n| {title:26} |" + "".join(f" {'M=' + str(result['m']):>8} |" for result in results))
    print("|---|" + "--:|" * len(results))
    for part in ("us", "limits"):
        for name in first[part]:
            print(
                f"| {name:26} |" + "".join(f" {result[part][name]:8.0f} |" for result in results), flush=True
            )
    if "paired" in first:
        print(
            f"| {'int4 over g128, paired':26} |"
            + "".join(f" {result['paired']:8.2f} |" for result in results)
        )


def plot(tables: list[list[dict[str, Any]]], path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    columns = min(3, len(tables))
    figure = Figure(figsize=(3 + 5 * columns, 4.5 * -(-len(tables) // columns)), layout="constrained")
    lines = {}
    for index, results in enumerate(tables):
        axes = figure.add_subplot(-(-len(tables) // columns), columns, index + 1)
        rows, title = [result["m"] for result in results], f"N={results[0]['n']}, K={results[0]['k']}"
        for name in results[0]["us"]:
            rates = [2e-3 * r["m"] * r["n"] * r["k"] / r["us"][name] for r in results]
            style = (
                {"linewidth": 2.2} if name.startswith("qcompile") else {"linewidth": 1.2, "linestyle": "--"}
            )
            colour = colormaps["tab20"](2 * list(CONTENDERS).index(name) % 19)
            (lines[name],) = axes.plot(rows, rates, marker=".", color=colour, **style)
        axes.set(xscale="log", xlabel="rows (M)", ylabel="GOP/s", title=title, xticks=rows, xticklabels=rows)
        axes.minorticks_off()
    figure.legend(lines.values(), lines, loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    device = argparse.ArgumentParser(add_help=False)
    device.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    chosen, rest = device.parse_known_args()
    if chosen.device == "cuda":
        from benchmarks import gemm_cuda

        return gemm_cuda.main(rest)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, parents=[device]
    )
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 4, 8, 16, 64, 512, 2048])
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="WORD", help="contenders with one of these in their name"
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, default=Path("build"))
    arguments = parser.parse_args()
    names = [name for name in CONTENDERS if any(word in name for word in arguments.only)]

    header = timing.machine()
    print(header)
    tables = []
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True):
        for n, k in (shape for group in arguments.shapes for shape in SHAPES[group]):
            tables.append(measure(n, k, sorted(arguments.rows), names, arguments.rounds))
            show(tables[-1])
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = [result for table in tables for result in table]
    (arguments.out / "gemm.json").write_text(json.dumps({**header, "results": results}, indent=1))
    return plot(tables, arguments.out / "gemm.png")


if __name__ == "__main__":
    main()
