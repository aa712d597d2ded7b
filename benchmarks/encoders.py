"""The encoders of `benchmarks.models`: inputs a second, with default options and in compiled float."""

from functools import partial

import torch
import transformers

from benchmarks import timing
from benchmarks.model_peers import assert_on_kernels, by_inductor, by_qcompile

ENCODERS = {
    "BERT": ("google-bert/bert-base-uncased", lambda: torch.arange(1000, 1128)[None]),
    "ViT": ("google/vit-base-patch16-224", lambda: torch.randn(1, 3, 224, 224)),
    "Whisper": ("openai/whisper-base", lambda: torch.randn(1, 80, 3000) / 3),
}
STACKS = {"qcompile": by_qcompile, "compiled": by_inductor, "frozen": partial(by_inductor, freezing=True)}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def rates(rounds: int, device: torch.device) -> dict[str, float]:
    results = {}
    for title, (name, make_input) in ENCODERS.items():
        x, calls, expected = make_input().to(device), {}, None
        for kind, dtype in DTYPES.items():
            for stack, prepare in STACKS.items():
                model = transformers.AutoModel.from_pretrained(name, dtype=dtype).to(device)
                model = model.get_encoder() if model.config.is_encoder_decoder else model
                expected = model(x)[0] if expected is None else expected
                run = partial(prepare(model)(), x.to(dtype) if x.is_floating_point() else x)
                if not (error := (run()[0] - expected).norm() / expected.norm()) < 0.3:
                    raise AssertionError(f"{title} by {stack} in {kind} is off by {error:.3f}")
                if stack == "qcompile":
                    assert_on_kernels(model)
                calls[f"{title}, {stack} {kind}"] = lambda run=run: run()[0].flatten()[0].item()
        results |= {
            name: 1 / seconds for name, seconds in timing.interleaved_medians(calls, 2 * rounds).items()
        }
    return results
