"""Times the Triton kernels beside their peers on the current GPU.

    python -m benchmarks.gemm --device cuda [--models llama-8b] [--schemes W4A16 FP8] [--rows 1 16 4096]

Every time is of a CUDA graph that cycles through enough copies of the weight to overflow L2. Input
quantization and SwiGLU are included for everyone, and Inductor compiles them for the peers, for each M by
itself. Other processes fill the compilers' caches first, and have ended when timing starts.
"""

import argparse
import importlib.util
import json
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch._inductor.config
import triton
from torch import Tensor
from torch.nn import functional

from benchmarks.sass import SCHEMES, layer, runs_on
from qcompile import algorithms, numerics
from qcompile.gemm import GemmSpec, qlinear
from qcompile.kernels.triton import layout
from qcompile.kernels.triton.devices import gpu_at
from qcompile.schemes import FP8_MAX, Scheme, WeightFormat

DTYPE = torch.bfloat16
PEER_INT4 = WeightFormat("int4", 64, symmetric=False)
WORKERS = min(14, max(1, len(os.sched_getaffinity(0)) - 2))

Product = Callable[[Tensor], Tensor | list[Tensor]]


class Layer(NamedTuple):
    name: str
    k: int
    widths: tuple[int, ...]
    gated: bool = False

    def spec(self, scheme: Scheme) -> GemmSpec:
        return layer(scheme, self.k, self.widths, DTYPE, self.gated)


def decoder_layers(hidden: int, key_value: int, intermediate: int) -> list[Layer]:
    return [
        Layer("qkv", hidden, (hidden, key_value, key_value)),
        Layer("o", hidden, (hidden,)),
        Layer("gate and up", hidden, (intermediate, intermediate), gated=True),
        Layer("down", intermediate, (hidden,)),
    ]


MODELS = {"llama-8b": decoder_layers(4096, 1024, 14336), "tinyllama": decoder_layers(2048, 256, 5632)}


class Contender(NamedTuple):
    bits: int
    build: Callable[[Layer, Tensor], Product]
    """Makes its own copy of the siblings' stacked weight."""
    fewest_rows: int = 1
    scheme: Scheme | None = None
    """Of ours, which is held to its specification as well."""


def quantized(spec: GemmSpec, weight: Tensor) -> list[numerics.QuantizedWeight]:
    # A static scale covers inputs of six standard deviations.
    return algorithms.stand_ins(weight.split(spec.widths), spec.scheme, weight.new_full((1, spec.k), 6))


def pack(spec: GemmSpec, siblings: list[numerics.QuantizedWeight]) -> list[Tensor]:
    return layout.pack(siblings, spec.scheme, gpu_at(siblings[0].codes.device))


def ours(scheme: Scheme, layer: Layer, weight: Tensor) -> Product:
    spec = layer.spec(scheme)
    packed = pack(spec, quantized(spec, weight))
    return lambda x: torch.ops.qcompile.triton_gemm(x, packed, [], spec.key, None)


def swiglu(y: Tensor) -> Tensor:
    gate, up = y.chunk(2, -1)
    return functional.silu(gate) * up


compiled_swiglu = torch.compile(swiglu, dynamic=False)


def then_gate(layer: Layer, product: Callable[[Tensor], Tensor]) -> Product:
    return (lambda x: compiled_swiglu(product(x))) if layer.gated else product


def cublas(layer: Layer, weight: Tensor) -> Product:
    return then_gate(layer, partial(functional.linear, weight=weight.clone()))


def tinygemm(layer: Layer, weight: Tensor) -> Product:
    """Its weights are `(code - 8) * scale + offset`, with the even code in a byte's upper half."""
    _, codes, scale, zero_point, *_ = numerics.quantize_weight(weight, PEER_INT4)
    tiles = torch.ops.aten._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    grid = torch.stack([scale.T, ((8 - zero_point.float()) * scale).T], -1).to(DTYPE).contiguous()
    return then_gate(
        layer, lambda x: torch.ops.aten._weight_int4pack_mm(x, tiles, PEER_INT4.group_size, grid)
    )


def per_row(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = values.abs().amax(1, keepdim=True).float() / (127 if dtype == torch.int8 else FP8_MAX)
    steps = values / scale
    return (steps.round() if dtype == torch.int8 else steps.clamp(-FP8_MAX, FP8_MAX)).to(dtype), scale


@torch.compile(dynamic=False)
def eight_bit_product(x: Tensor, codes: Tensor, scale: Tensor, gated: bool) -> Tensor:
    x_codes, x_scale = per_row(x, codes.dtype)
    if codes.dtype == torch.int8:
        y = (torch.ops.aten._int_mm(x_codes, codes.T) * x_scale * scale.T).to(x.dtype)
    else:
        y = torch.ops.aten._scaled_mm(x_codes, codes.T, x_scale, scale.T, out_dtype=x.dtype)
    return swiglu(y) if gated else y


def vendor_eight_bit(dtype: torch.dtype, layer: Layer, weight: Tensor) -> Product:
    codes, scale = per_row(weight, dtype)
    return lambda x: eight_bit_product(x, codes, scale, layer.gated)


def gemlite(helper_name: str, layer: Layer, weight: Tensor) -> Product:
    helper = getattr(importlib.import_module("gemlite.helper"), helper_name)(
        device=weight.device, dtype=DTYPE
    )
    if "W4" not in helper_name:
        return then_gate(layer, helper.from_weights(weight.clone()))
    _, codes, scale, zero_point, *_ = numerics.quantize_weight(weight, PEER_INT4)
    return then_gate(layer, helper.from_weights(codes, scale.view(-1, 1), zero_point.view(-1, 1)))


def peers(has_fp8: bool, gemlite_schemes: Sequence[str]) -> dict[str, Contender]:
    found = {
        "cuBLAS bf16": Contender(16, cublas),
        "tinygemm": Contender(4, tinygemm),
        "_int_mm": Contender(8, partial(vendor_eight_bit, torch.int8), fewest_rows=17),
    }
    helpers = {"W4A16": "A16W4_HQQ_INT", "W8A16": "A16W8_INT8", "W8A8": "A8W8_int8_dynamic"}
    if has_fp8:
        found["_scaled_mm"] = Contender(8, partial(vendor_eight_bit, torch.float8_e4m3fn))
        helpers["FP8"] = "A8W8_fp8_dynamic"
    if not importlib.util.find_spec("gemlite"):
        print("GemLite is not installed, and is left out.")
        return found
    for name in helpers.keys() & gemlite_schemes:
        found[f"GemLite {name}"] = Contender(4 if "W4" in name else 8, partial(gemlite, helpers[name]))
    return found


def workers() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn"), _start_worker)


def _start_worker() -> None:
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    # Workers share the GPU, so a choice that they made by timing must not reach the process that measures.
    torch._inductor.config.autotune_local_cache = False


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@cache
def _lasting_graph() -> torch.cuda.CUDAGraph:
    """Keeps alive the memory pool that all the others share."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.zeros(1, device="cuda")
    return graph


def microseconds(calls: Sequence[Callable[[], object]], milliseconds: float = 20) -> float:
    """The median time of one call, among replays of a graph that go on for about that long."""

    def replay(graph: torch.cuda.CUDAGraph, count: int) -> float:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for mark in marks:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))

    # Each replay starts with a gap of a few microseconds, which a short call has to share with many others.
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph, pool = torch.cuda.CUDAGraph(), _lasting_graph().pool()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        calls[0]()
        start.record()
        for call in calls:
            call()
        end.record()
        torch.cuda.synchronize()
        calls = list(calls) * math.ceil(min(24 / len(calls), 2 / start.elapsed_time(end)))
        graph.capture_begin(pool)
        for call in calls:
            call()
        graph.capture_end()
    return replay(graph, max(3, int(milliseconds / replay(graph, 1)))) * 1000 / len(calls)


def copies_past_l2(weight: Tensor, bits: int) -> int:
    cache_bytes = torch.cuda.get_device_properties(weight.device).L2_cache_size
    return math.ceil(3 * cache_bytes / (weight.numel() * bits / 8))


def draw(rows: int, k: int, device: torch.device) -> Tensor:
    return torch.randn(rows, k, dtype=DTYPE, device=device)


def relative_error(actual: Tensor | list[Tensor], expected: Tensor) -> float:
    joined = actual if isinstance(actual, Tensor) else torch.cat(actual, 1)
    return ((joined.float() - expected.float()).norm() / expected.float().norm()).item()


def ceilings(device: torch.device) -> tuple[float, float]:
    """Copy bandwidth in bytes, and bf16 operations, per microsecond."""
    source, square = draw(2**15, 2**14, device), draw(8192, 8192, device)
    destination = torch.empty_like(source)
    # In a graph, `copy_` becomes a node for the copy engine, which is slower than a kernel.
    copies = partial(destination.copy_, source), partial(torch.neg, source, out=destination)
    product = partial(functional.linear, square, square)
    copy_time = min(microseconds([copy]) for copy in copies)
    return 2 * source.nbytes / copy_time, 2 * len(square) ** 3 / microseconds([product])


def checked(contender: Contender, layer: Layer, weight: Tensor, rows: Sequence[int]) -> dict[int, Tensor]:
    """An input for each M that the contender takes, on which it has given the right result."""
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = max(8, len(rows))  # Past it, a peer would run uncompiled.
    product = contender.build(layer, weight)
    inputs = {m: draw(m, layer.k, weight.device) for m in rows if m >= contender.fewest_rows}
    spec = contender.scheme and layer.spec(contender.scheme)
    siblings = spec and quantized(spec, weight)
    for m, x in inputs.items():
        exact = functional.linear(x, weight)
        # Rounding to int4 costs about 0.13 through a gate. A wrong kernel costs about 1.
        references = [(swiglu(exact) if layer.gated else exact, 0.25)]
        if spec:
            references.append((torch.cat(qlinear(x, siblings, [], spec.key), 1), 2**-7))
        if not all(relative_error(product(x), expected) < most for expected, most in references):
            raise ArithmeticError(f"wrong result at M = {m}")
    return inputs


def weight_of(layer: Layer) -> Tensor:
    return draw(sum(layer.widths), layer.k, current_device()) / layer.k**0.5


@torch.no_grad()
def warm_up(contender: Contender, layer: Layer, rows: Sequence[int]) -> None:
    checked(contender, layer, weight_of(layer), rows)


def measure(contender: Contender, layer: Layer, weight: Tensor, rows: Sequence[int]) -> dict[int, float]:
    inputs = checked(contender, layer, weight, rows)
    products = [contender.build(layer, weight) for _ in range(copies_past_l2(weight, contender.bits))]
    return {m: microseconds([partial(product, x) for product in products]) for m, x in inputs.items()}


def compare(
    layer: Layer, contenders: dict[str, Contender], rows: Sequence[int], bandwidth: float
) -> dict[str, dict[int, float]]:
    weight, results = weight_of(layer), {}
    print("| Microseconds |", *(f"M = {m} |" for m in rows), f"Bandwidth at M = {rows[0]} |")
    print("|---" * (len(rows) + 2) + "|")
    for name, contender in contenders.items():
        try:
            times = results[name] = measure(contender, layer, weight, rows)
        except Exception as error:  # One contender's failure should not cost the others' figures.
            print(f"| {name} | failed: {error!r:.150} |")
            continue
        cells = [f"{times[m]:.1f}" if m in times else "-" for m in rows]
        weights_time = stored_bytes(layer, contender.bits) / bandwidth
        cells.append(f"{weights_time / times[rows[0]]:.0%}" if rows[0] in times else "-")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return results


def stored_bytes(layer: Layer, bits: int) -> float:
    """Every int4 contender also reads 32 bits for each group."""
    return layer.k * sum(layer.widths) * (bits + (32 / PEER_INT4.group_size if bits == 4 else 0)) / 8


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    decoder_schemes = [name for name, scheme in SCHEMES.items() if not scheme.weights.centred]
    usual = ["W4A16", "W4A16-scaled", "W8A16", "W8A8", "W8A8-token", "FP8"]
    parser.add_argument("--schemes", nargs="+", choices=decoder_schemes, default=usual)


def current_device() -> torch.device:
    if not torch.cuda.is_available():
        raise SystemExit("This needs a CUDA device. `python -m benchmarks.sass` works without one.")
    return torch.device("cuda", torch.cuda.current_device())


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_selection(parser)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 32, 64, 256, 1024, 4096])
    parser.add_argument("--gemlite", nargs="*", default=["W4A16"], help="of W4A16, W8A16, W8A8 and FP8")
    parser.add_argument("--json", type=Path, help="a file for the times")
    options = parser.parse_args(arguments)
    device = current_device()
    gpu = gpu_at(device)
    contenders = peers(gpu.has_fp8, options.gemlite)
    for name in options.schemes:
        if runs_on(scheme := SCHEMES[name], gpu):
            contenders[f"qcompile {name}"] = Contender(scheme.weights.bits, partial(ours, scheme), 1, scheme)
    layers = {f"{model} {each.name}": each for model in options.models for each in MODELS[model]}
    with workers() as pool:
        for contender in contenders.values():
            for each in layers.values():
                pool.submit(warm_up, contender, each, options.rows)  # Failures show when it is measured.

    bandwidth, rate = ceilings(device)
    print(f"{gpu.model}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"Copies run at {bandwidth / 1e3:.0f} GB/s, and bf16 products at {rate / 1e6:.0f} TFLOPS.")
    print("Bandwidth is the share of that copy rate at which weights are read, with their group scales.")
    results: dict[str, object] = {"bytes per microsecond": bandwidth}
    for title, each in layers.items():
        print(f"\n{title}: K = {each.k}, N = {' + '.join(map(str, each.widths))}\n")
        results[title] = compare(each, contenders, options.rows, bandwidth)
        if options.json:
            options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
