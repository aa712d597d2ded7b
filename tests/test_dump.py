import json
import logging
import os
import re
from html.parser import HTMLParser

import torch
from torch import nn

from qcompile.kernels.cpp.isa import native_isa
from tests.support import WIDTH, SwiGLU, assert_golden, compiled, output_of, start_python, tiny_llama

STAGES = ["0_dynamo", "1_normalize", "2_match", "3_quantize", "4_fuse", "5_lower"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.mlp = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 8), SwiGLU()

    def forward(self, x):
        y = torch.dropout(self.q(x), 0.1, False).relu_()
        return self.mlp(nn.functional.dropout(y, training=False)), self.k(x)


def test_the_graph_after_each_pass(tmp_path):
    compiled(Block(), weights="int4", dump=str(tmp_path))(torch.randn(2, 3, WIDTH))
    for stage in STAGES:
        text = (tmp_path / "000" / f"{stage}.py").read_text().replace(repr(native_isa().name), "ISA")
        assert_golden(re.sub(r"l_self_modules_|_modules|_parameters", "", text), f"passes/{stage}.txt")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.ids, self.links, self.text = set(), set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.ids.update(value for name, value in attributes if name == "id")
        self.links.update(value for name, value in attributes if name in ("href", "src"))

    def handle_data(self, data):
        self.text += data


def test_a_dump_is_complete_on_a_cache_hit_too(tmp_path, monkeypatch):
    monkeypatch.setenv("QCOMPILE_DUMP", str(tmp_path))
    for _ in range(2):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        compiled(tiny_llama())(torch.arange(5)[None], use_cache=False)
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 3

    first, second = ({path.name for path in folder.iterdir()} for folder in sorted(tmp_path.iterdir()))
    assert (
        first
        == second
        >= {f"{stage}.py" for stage in STAGES} | {"piece_2.py", "inductor_2.py", "options.json"}
    )
    folder = tmp_path / "001"
    assert {"fuse", "pack", "inductor"} <= json.loads((folder / "seconds.json").read_text()).keys()
    for layer in json.loads((folder / "report.json").read_text())["layers"][1:]:
        assert "void run(" in (folder / f"{layer['kernels'][0]}.cpp").read_text()

    page = Page(folder / "index.html")
    assert "4 compiled once" in " ".join(page.text.split()) and "modeling_llama.py:" in page.text
    assert all(link.startswith("file:") or link[1:] in page.ids for link in page.links)


def test_module_names_stay_text(tmp_path):
    name = "<script>alert(1)</script>\"'*/\nraise SystemExit #"
    model = nn.Sequential()
    model.add_module(name, nn.Linear(WIDTH, WIDTH))
    compiled(model, dump=str(tmp_path))(torch.randn(3, WIDTH))
    page = Page(tmp_path / "000" / "index.html")
    assert name in page.text and "script" not in page.tags
    for path in [*tmp_path.glob("000/*.py"), *tmp_path.glob("000/*.cpp")]:
        assert "\nraise SystemExit" not in path.read_text()


def test_messages_go_through_logging(caplog):
    with caplog.at_level(logging.INFO, "qcompile"):
        compiled(SwiGLU(), exclude=["up"])(torch.randn(3, WIDTH))
    assert "2 of 3 weights quantized" in caplog.text


def test_stages_reach_torch_trace(tmp_path):
    code = "import torch; torch.compile(torch.nn.Linear(256, 256), backend='qcompile')(torch.ones(3, 256))"
    output_of(start_python(code, {**os.environ, "TORCH_TRACE": str(tmp_path)}))
    (log,) = (path.read_text() for path in tmp_path.iterdir())
    assert all(f'"name": "qcompile_{stage[2:]}"' in log for stage in STAGES) and "gemm.qlinear(" in log
