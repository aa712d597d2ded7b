"""Pretrained models against float. They download from Hugging Face on first use."""

import re

import pytest
import torch
import transformers

import qcompile
from qcompile.__main__ import main
from tests.support import compiled

TEXT = (
    "The river rises in the hills north of the town and flows for about forty miles before it reaches the"
    " sea. For most of the nineteenth century it powered a line of mills, which spun wool that came from "
    "the farms upstream. When the railway arrived in 1868, coal became cheap, and the owners moved their "
    "machines to larger buildings near the station. Only two of the old wheels are left today. One of "
    "them still turns on Sundays in summer, when volunteers open the sluice and sell flour to visitors. "
    "The rest of the valley has gone back to woodland, and otters, which had not been seen there for "
    "sixty years, returned in the spring of 2004."
)


@pytest.mark.parametrize(
    ("name", "kind", "options", "most_kl"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", {}, 0.012),
        ("openai-community/gpt2", "AutoModelForCausalLM", {}, 0.008),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM", {}, 0.012),
        ("openai-community/gpt2", "AutoModelForCausalLM", {"weights": "int4"}, 0.08),
    ],
)
def test_predictions_stay_close_to_float(name, kind, options, most_kl):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    expected, actual = (
        run(**inputs).logits[0].log_softmax(-1) for run in (model, compiled(model, **options))
    )
    assert 0 < (expected.exp() * (expected - actual)).sum(-1).mean() < most_kl
    left = {layer.reason for layer in qcompile.report(model).layers if not layer.kernels}
    assert left <= {"an embedding table"}


def test_the_command_line(capsys):
    main(["--prompt", "What is the capital of France?", "--tokens", "12", "--kv-cache", "int8"])
    output = capsys.readouterr().out
    assert "211 of 211 matrices quantized" in output and "fused for int8 keys and values" in output
    assert re.search(r"^qcompile: .*Paris", output, re.MULTILINE)
    assert re.search(r"^eager bfloat16 +[\d.]+ +269\nqcompile int8 +[\d.]+ +136$", output, re.MULTILINE)


def test_the_command_line_calibrates_on_a_file_from_windows(tmp_path, capsys, monkeypatch):
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(tmp_path)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=256, n_layer=1, n_head=4)).save_pretrained(
        tmp_path
    )
    text, given, calibrate = TEXT.replace(". ", ".\n"), [], qcompile.calibrate
    (tmp_path / "text").write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setattr(qcompile, "calibrate", lambda *a: given.extend(a[1]) or calibrate(*a))
    main([str(tmp_path), "--weights", "int4", "--tokens", "1", "--calibration", str(tmp_path / "text")])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).decode(given[0][0]) == text
    assert len(re.findall(r"int4/g32 x int8/g128 +awq\+gptq +[\d.]+%", capsys.readouterr().out)) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--weights", "int3"], "use one of 'int8'"),
        (["./no/such/folder"], "no/such/folder"),
        (["--algorithm", "gptq"], "add --calibration FILE"),
        (["--calibration", "missing"], "No such file"),
        (["--calibration", "blank"], "blank is empty"),
        (["--calibration", "wide"], "wide is not UTF-8"),
    ],
)
def test_the_command_line_refuses_bad_arguments(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blank").write_text("\n")
    (tmp_path / "wide").write_text(TEXT, encoding="utf-16")
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
