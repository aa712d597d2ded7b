"""How much of many architectures runs on qcompile's kernels with default options, how well and how fast.

    python -m benchmarks.coverage [--only llama ViT-base] [--no-timing] [--device cuda]

The share is of the bytes of those parameters that an eager call multiplies by, as ATen sees it. That takes in
convolutions whose patches do not overlap. The error is the first result's distance from eager float's,
relative to its norm. Speed is compiled fp32's median time over ours, with the two taking turns.
"""

import argparse
import copy
import json
import sys
import traceback
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import qcompile
from benchmarks import timing
from benchmarks.architectures import PRETRAINED, RANDOM, Architecture
from qcompile.plan import Paths

PRODUCTS = (
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "_grouped_mm",
    "grouped_mm_fallback",
    "_native_multi_head_attention",
)
COPIES = ("clone", "_to_copy", "index", "index_select")
LARGEST_ERROR, ROUNDS = 0.25, 7


class Multiplied(TorchDispatchMode):
    """Finds the parameters that reach a matrix product, with none of qcompile's patterns."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._origins = {w.untyped_storage(): w for w in model.parameters() if w.dim() >= 2}
        self.weights: set[Tensor] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        origins = [self._origins.get(x.untyped_storage()) if isinstance(x, Tensor) else None for x in args]
        if name == "convolution":
            _, kernel, _, strides, _, _, is_transposed, _, groups = args
            is_product = groups == 1 and not is_transposed and all(map(int.__le__, kernel.shape[2:], strides))
        else:
            is_product = name in PRODUCTS
        if is_product:
            # Of two parameters, as where DeBERTa projects its positions, the first is the input.
            self.weights.update([origin for origin in origins if origin is not None][-1:])
        elif name in COPIES and origins[0] is not None:
            self._origins[result.untyped_storage()] = origins[0]
        return result


def first_result(outputs: Any) -> Tensor:
    return next(
        leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.is_floating_point()
    )


@torch.no_grad()
def measure(architecture: Architecture, is_timed: bool, device: str) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, errors, speeds = architecture.build().eval().to(device), [], {}
    multiplied = Multiplied(model)
    ours = torch.compile(model, backend="qcompile", dynamic=False)
    stock = torch.compile(copy.deepcopy(model), dynamic=False)
    for size in ("small", "large") if is_timed else ("small",):
        inputs = tree_map_only(Tensor, lambda x: x.to(device), architecture.inputs(model, size == "large"))
        with multiplied:
            expected = first_result(model(**inputs))
        errors.append(float((first_result(ours(**inputs)) - expected).norm() / expected.norm()))
        if not errors[-1] < LARGEST_ERROR:
            raise AssertionError(f"the result is off by {errors[-1]:.3f}")
        if is_timed:
            torch.testing.assert_close(first_result(stock(**inputs)), expected, rtol=1e-2, atol=1e-2)
            calls = {"ours": partial(ours, **inputs), "stock": partial(stock, **inputs)}
            seconds = timing.interleaved_medians(calls, ROUNDS * (1 if size == "large" else 3), settle=0)
            speeds |= {f"{size} ms": 1e3 * seconds["ours"], size: seconds["stock"] / seconds["ours"]}

    report, paths = qcompile.report(model), Paths(model)
    layers, in_float = {layer.name: layer for layer in report.layers}, Counter()
    for weight in multiplied.weights:
        if not (layer := layers[paths.of(weight)[0]]).kernels:
            in_float[layer.reason.partition(";")[0]] += weight.nbytes
    share = 1 - in_float.total() / sum(weight.nbytes for weight in multiplied.weights)
    return {"share": share, "error": max(errors), **speeds, "in float": dict(in_float), "notes": report.notes}


def main() -> None:
    architectures = PRETRAINED | RANDOM
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=architectures, default=list(architectures))
    parser.add_argument("--no-timing", action="store_true", help="only the share and the small input's error")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="a GPU is not timed")
    parser.add_argument("--out", type=Path, default=Path("build"))
    arguments = parser.parse_args()
    is_timed = arguments.device == "cpu" and not arguments.no_timing
    arguments.out.mkdir(parents=True, exist_ok=True)

    results: dict[str, Any] = {"machine": timing.machine()}
    print("| Model | On our kernels | Error | Speed, small | Speed, large | In float |")
    print("|---|--:|--:|--:|--:|---|")
    for name in arguments.only:
        try:
            row = results[name] = measure(architectures[name], is_timed, arguments.device)
        except Exception:
            traceback.print_exc()
            print(f"| {name} | failed | | | | |", flush=True)
            continue
        speeds = " | ".join(f"{row[size]:.2f}" if size in row else "" for size in ("small", "large"))
        remarks = "; ".join([*row["in float"], *row["notes"]])
        print(f"| {name} | {row['share']:.1%} | {row['error']:.3f} | {speeds} | {remarks} |", flush=True)
        (arguments.out / "coverage.json").write_text(json.dumps(results, indent=1))
    sys.exit(not results.keys() >= set(arguments.only))


if __name__ == "__main__":
    main()
