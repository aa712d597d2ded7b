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
        # Plain rounding to four bits costs this model about 0.1 on encyclopedia text.
        ("openai-community/gpt2", "AutoModelForCausalLM", {"weights": "int4"}, 0.15),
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
    main(["--prompt", "What is the capital of France?", "--tokens", "12"])
    output = capsys.readouterr().out
    assert "211 of 211 matrices quantized" in output
    assert re.search(r"^qcompile: .*Paris", output, re.MULTILINE)
    assert re.search(r"^eager bfloat16 +[\d.]+ +269\nqcompile int8 +[\d.]+ +136$", output, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--weights", "int3"], "use one of 'int8'"), (["./no/such/folder"], "no/such/folder")],
)
def test_the_command_line_refuses_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
