"""The manual's examples run, its commands are accepted, and its links lead somewhere."""

import argparse
import re
import runpy
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import qcompile
from qcompile.patterns.activations import POINTWISE
from qcompile.patterns.indirect import INDIRECT
from tests.support import tiny_llama

ROOT = Path(__file__).parent.parent
PAGES = {
    path: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}


def found(pattern):
    return [
        pytest.param(text, id=f"{path.stem}-{index}")
        for path, page in PAGES.items()
        for index, text in enumerate(re.findall(pattern, page, re.MULTILINE))
    ]


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    tiny_llama(layers=1).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("code", found(r"^```python\n([^`]*)^```"))
def test_examples(code, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(name), ["a, b and c", "it is on the"]
    names = {"torch": torch, "AutoModelForCausalLM": transformers.AutoModelForCausalLM, "name": name}
    names |= {"tokenizer": tokenizer, "texts": texts, "inputs": tokenizer(texts[0], return_tensors="pt")}
    names["model"] = transformers.AutoModelForCausalLM.from_pretrained(name)
    expected = names["model"](**names["inputs"]).logits
    with mock.patch.dict(POINTWISE), mock.patch.dict(INDIRECT):
        exec(code, names)
    if "assert " not in code:
        actual = names["model"](**names["inputs"]).logits
        assert 0 < (actual - expected).norm() < 0.5 * expected.norm()
        assert sum(bool(layer.kernels) for layer in qcompile.report(names["model"]).layers) >= 4


class Accepted(Exception):
    pass


@pytest.mark.parametrize("command", found(r"^python -m (benchmarks[^#\n]*)"))
def test_benchmark_commands_are_accepted(command, monkeypatch):
    def parse_and_stop(parser, arguments=None):
        assert parser.parse_known_args(arguments)[1] == []
        raise Accepted

    module, *arguments = shlex.split(command)
    monkeypatch.setattr("sys.argv", [module, *arguments])
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(Accepted):
        runpy.run_module(module, run_name="__main__")


def test_links():
    for path, page in PAGES.items():
        for file, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page):
            target = (path.parent / file).resolve() if file else path
            titles = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert target.exists() and heading in ("", *anchors), f"{path.name}: {file}#{heading}"
