"""Models and oracles that several test files share."""

import subprocess
import sys
from pathlib import Path

import torch
from expecttest import ACCEPT
from torch import nn
from torch.fx import GraphModule

import qcompile
from qcompile import algorithms, numerics
from qcompile._torch import dynamo
from qcompile.kernels import target_for
from qcompile.kernels.cpp.isa import native_isa
from qcompile.options import parse
from qcompile.passes.attention import fuse_attention
from qcompile.passes.decompose import settle
from qcompile.passes.fuse import fuse
from qcompile.passes.match import match
from qcompile.passes.narrow import narrow
from qcompile.passes.normalize import normalize
from qcompile.passes.producers import fuse_producers
from qcompile.passes.quantize import insert_quantize_dequantize
from qcompile.passes.widen import widen
from qcompile.plan import Paths, plan

WIDTH = 256
EXACT = {"mode": "weight_only"}
"""With `lossless` weights these options round nothing, so eager mode is a tight oracle."""


def lossless(model):
    """Gives every matrix values that int8 holds exactly, per row and per column."""
    for weight in model.parameters():
        if weight.dim() == 2:
            codes = torch.randint(-127, 128, weight.shape)
            diagonal = torch.arange(max(weight.shape))
            codes[diagonal % weight.shape[0], diagonal % weight.shape[1]] = 127
            weight.data = (codes / 1024).to(weight.dtype)
    return model.eval()


def ternary(model):
    """Like `lossless`, for any slice or arrangement of any weight."""
    for weight in model.parameters():
        if weight.dim() >= 2:
            weight.data = (torch.randint(-1, 2, weight.shape) * 127 / 2048).to(weight.dtype)
    return model.eval()


class Layers(nn.Module):
    """A few weights, and a forward that a test writes as a function of them."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH, bias=bias) for bias in (True, False, True))
        self.wide = nn.Linear(WIDTH, 300)
        self.matrix = nn.Parameter(torch.empty(WIDTH, WIDTH))
        self.vector = nn.Parameter(torch.randn(WIDTH))
        lossless(self)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class SwiGLU(nn.Module):
    def __init__(self, width=WIDTH, hidden=384):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def tiny_llama(layers=4, **settings):
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 384, "num_attention_heads": 4, "vocab_size": 500}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **{**sizes, **settings})
    return lossless(transformers.LlamaForCausalLM(config))


def compiled(model, **options):
    return torch.compile(model, backend="qcompile", options=options)


def schemes(model):
    return {layer.name: layer.scheme for layer in qcompile.report(model).layers}


def graph_count():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def stages(model, *inputs, options=EXACT, dynamic=False):
    """Runs the passes up to fusion, and returns the result of each stage's graph, and the last graph."""
    results, graphs = {}, []

    def backend(module, examples):
        graph = normalize(module)
        narrow(graph)
        runnable = {}

        def keep(name):
            graph.lint()
            runnable[name] = GraphModule(module, dynamo.copy_graph(graph, keep_values=False))

        keep("normalize")
        sites, decompositions = match(graph, examples)
        weights = [examples[site.position] for site in sites.values()]
        decisions = plan(list(sites.values()), weights, Paths(model), parse(options))
        recipes = {n: d.recipe for n, d in zip(sites, decisions, strict=True) if d.recipe}
        settle(decompositions, recipes)
        insert_quantize_dequantize(graph, recipes)
        keep("quantize")
        fuse(graph)
        for fusion in (fuse_producers, fuse_attention):
            fusion(graph, lambda device: target_for(device, options.get("emulate")))
        widen(graph)
        keep("fuse")
        graphs.append(graph)
        return lambda *arguments: runnable[stage](*arguments)

    run = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    for stage in ("normalize", "quantize", "fuse"):
        results[stage] = run(*(x.clone() for x in inputs))
    return results, graphs[0]


def specified(linear, x, recipe):
    """What one `nn.Linear` must give, from its weights as they are now."""
    weights, inputs = algorithms.quantize([linear.weight], recipe), recipe.scheme.inputs
    rounded = numerics.dequantize_input(numerics.quantize_input_for(x, inputs, weights)) if inputs else x
    scale = weights[0].column_scale
    if scale is not None and not inputs and x.dtype == torch.bfloat16 and native_isa().has_bf16:
        rounded = (x * scale).bfloat16() / scale
    return numerics.linear(rounded, numerics.dequantize_weight(weights[0]), linear.bias, x.dtype)


def assert_close(actual, expected, atol=1e-4):
    first = actual[0] if isinstance(actual, tuple | list) else actual
    torch.testing.assert_close(actual, expected, rtol=max(torch.finfo(first.dtype).eps, 1e-4), atol=atol)


def assert_golden(text, name):
    """`EXPECTTEST_ACCEPT=1` rewrites the file."""
    path = Path(__file__).parent / "golden" / name
    if ACCEPT:
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    assert text == path.read_text()


def start_python(code, environment):
    return subprocess.Popen(
        [sys.executable, "-c", code],
        env=environment,
        cwd=Path(__file__).parent.parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output
