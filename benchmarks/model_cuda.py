"""Times decoder layers of Llama-3.1-8B's size through `torch.compile`, beside Inductor's bf16.

    python -m benchmarks.model_cuda [--rows 1 2048] [--layers 4]

The weights are random, and there is no cache, embedding or head. Times are by the wall clock, so without CUDA
graphs they include what launching costs.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import torch
import transformers
from torch import Tensor

import qcompile
from benchmarks import gemm_cuda

CONTENDERS = {"Inductor bf16": None, "qcompile": {}, "qcompile int4": {"weights": "int4"}}


def decoder(layers: int) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_key_value_heads=8,
        num_hidden_layers=layers,
        vocab_size=8,
    )
    torch.manual_seed(0)
    with gemm_cuda.current_device():
        return transformers.LlamaModel(config).to(gemm_cuda.DTYPE).eval()


@torch.no_grad()
def prepared(name: str, cuda_graphs: bool, rows: int, layers: int) -> tuple[Callable[[], Tensor], float]:
    """A forward pass that has been compiled and has run, and its relative error."""
    torch.compiler.reset()
    model, options = decoder(layers), CONTENDERS[name]
    if options is None:
        compiled = torch.compile(model, mode="reduce-overhead" if cuda_graphs else None)
    else:
        compiled = torch.compile(model, backend="qcompile", options={**options, "cuda_graphs": cuda_graphs})
    x = gemm_cuda.draw(rows, 4096, gemm_cuda.current_device())[None]

    def forward(module: Callable[..., object] = compiled) -> Tensor:
        return module(inputs_embeds=x, use_cache=False).last_hidden_state

    expected = forward(model)
    errors = [gemm_cuda.relative_error(forward(), expected) for _ in range(4)]
    if (
        options is not None
        and sum(bool(layer.kernels) for layer in qcompile.report(model).layers) != 7 * layers
    ):
        raise RuntimeError("some linear layers ran in float")
    # Random layers pass their errors on, and int4's come to about a third. A wrong kernel's are about 1.4.
    if not max(errors) < 0.6:
        raise ArithmeticError(f"{name} gives wrong results")
    return forward, max(errors)


def warm_up(*case: object) -> None:
    prepared(*case)


@torch.no_grad()
def microseconds(forward: Callable[[], Tensor]) -> float:
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            forward()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e5)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2048])
    parser.add_argument("--layers", type=int, default=4)
    options = parser.parse_args()
    cases = [
        (name, cuda_graphs, rows, options.layers)
        for rows, cuda_graphs, name in itertools.product(options.rows, (True, False), CONTENDERS)
    ]
    with gemm_cuda.workers() as pool:
        for case in cases:
            pool.submit(warm_up, *case)
    print("| M | CUDA graphs | Contender | Microseconds a layer | Relative error |\n" + "|---" * 5 + "|")
    for name, cuda_graphs, rows, layers in cases:
        forward, error = prepared(name, cuda_graphs, rows, layers)
        print(
            f"| {rows} | {cuda_graphs} | {name} | {microseconds(forward) / layers:.0f} | {error:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
