"""Which layer gets which scheme: paths, rules and the safeguards for fragile layers."""

import pytest
import torch
from torch import nn

from qcompile import ir
from qcompile.options import parse
from qcompile.plan import Paths, plan
from qcompile.recipes import resolve
from tests.support import EXACT, WIDTH, assert_close, compiled, lossless, schemes, specified

INT8, INT4, HEAD = "int8 x int8/g128", "int4/g32 x int8/g128", "int8/g128/centred"


def decide(path, n=512, k=512, is_last=False, **options):
    site = ir.Site(0, f"{path}.weight", n, k, False, is_last, is_embedded=False, obstacle=None)
    (decision,) = plan([site], [torch.empty(0)], Paths(None), parse(options))
    assert decision.path == path
    return decision.scheme and str(decision.scheme)


@pytest.mark.parametrize(
    ("arguments", "scheme"),
    [
        ({"n": 127, "k": 4096}, None),
        ({"n": 128, "k": 511}, None),
        ({"n": 128, "k": 512}, INT8),
        ({"n": 4096, "is_last": True, "weights": "int4"}, HEAD),
        ({"n": 4095, "is_last": True}, INT8),
        ({"n": 4096}, INT8),
        ({"n": 8, "rules": {"*.mlp.*": {}}}, None),
        ({"n": 8, "rules": {"h.0": {}}}, None),
        ({"n": 8, "rules": {"*.mlp.up": {}}}, INT8),
        ({"n": 4096, "is_last": True, "rules": {"*": {"weights": "int4"}}}, HEAD),
        ({"n": 4096, "is_last": True, "rules": {"h.0.mlp.up": {"weights": "int4"}}}, INT4),
        ({"rules": {"h.0.*": {"weights": "int4"}, "*": {"weights": "fp8"}}}, INT4),
        ({"rules": {"h.1.*": {"weights": "int4"}, "*": {"weights": "fp8"}}}, "fp8"),
        ({"rules": {"h.0.mlp.up": {}}, "exclude": ["*.up"]}, None),
        ({"exclude": ["h.0"]}, None),
        ({"exclude": ["h.0.ml", "up"]}, INT8),
    ],
    ids=str,
)
def test_decisions(arguments, scheme):
    assert decide("h.0.mlp.up", **arguments) == scheme


class Breaking(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = self.linear(x)
        torch._dynamo.graph_break()
        return x


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Breaking() for _ in range(12))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.parametrize("form", ["wrapper", "in place", "forward"])
def test_paths_hold_across_graph_breaks_where_blocks_share_a_graph(form):
    model, x = lossless(Stack()), torch.randn(3, WIDTH)
    options = {**EXACT, "exclude": ["blocks.0", "blocks.7"], "rules": {"blocks.4.*": {"weights": "int4"}}}
    expected = x
    for index, block in enumerate(model.blocks):
        scheme = resolve({**EXACT, "weights": "int4" if index == 4 else "int8"}, is_gpu=False, has_fp8=True)
        expected = specified(block.linear, expected, scheme)

    run = model
    if form == "in place":
        model.compile(backend="qcompile", options=options)
    else:
        run = compiled(model.forward if form == "forward" else model, **options)
    for rows in (3, 2, 3):
        assert_close(run(x[:rows]), expected[:rows], atol=1e-3)
    special = {0: None, 7: None, 4: "int4/g32"}
    assert schemes(model) == {f"blocks.{index}.linear": special.get(index, "int8") for index in range(12)}


def test_a_plain_function_names_weights_by_its_variables():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    compiled(lambda x: model(x), exclude=["model.1"])(torch.randn(3, WIDTH))
    assert schemes(model) == {"0": INT8, "1": None}


class Tied(nn.Module):
    def __init__(self, graph_break=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(300, WIDTH), nn.Linear(WIDTH, 300, bias=False)
        self.head.weight, self.graph_break = self.embed.weight, graph_break

    def forward(self, tokens):
        rows = self.embed(tokens)
        if self.graph_break:
            torch._dynamo.graph_break()
        return rows, self.head(rows)


@pytest.mark.parametrize("graph_break", [False, True])
def test_a_tied_head_goes_by_its_own_name_and_look_ups_stay_exact(graph_break):
    model, tokens = Tied(graph_break), torch.arange(5)
    rows, logits = compiled(model, weights="int4", exclude=["embed"])(tokens)
    assert rows.equal(model(tokens)[0]) and schemes(model) == {"head": HEAD}
    assert 0 < (logits - model(tokens)[1]).abs().max() < 0.5
