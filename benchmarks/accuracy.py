"""How far a quantized language model's predictions move from float's, through the compiled kernels.

python -m benchmarks.accuracy TEXT_FILE [--models NAME ...] [--tokens 2048]
"""

import argparse
from pathlib import Path

import torch
import transformers

import qcompile

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
OPTIONS = [{}, {"mode": "weight_only"}, {"weights": "fp8"}, {"weights": "int4"}]
CONTEXT = 512


def log_probabilities(model: torch.nn.Module, batches: torch.Tensor) -> torch.Tensor:
    return torch.stack([model(batch[None], use_cache=False).logits[0].log_softmax(-1) for batch in batches])


def perplexity(predicted: torch.Tensor, batches: torch.Tensor) -> float:
    return float(predicted[:, :-1].gather(2, batches[:, 1:, None]).mean().neg().exp())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tokens", type=int, default=2048)
    arguments = parser.parse_args()
    text, count = (
        arguments.text.read_text(encoding="utf-8-sig"),
        max(1, arguments.tokens // CONTEXT) * CONTEXT,
    )

    print("| Model | Options | Mean KL | Same top token | Perplexity |\n|---|---|--:|--:|--:|")
    for name in arguments.models:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=count).input_ids
        if tokens.numel() < count:
            parser.error(f"{arguments.text} has {tokens.numel()} tokens, and {count} are needed")
        batches = tokens.view(-1, CONTEXT)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        exact = log_probabilities(model, batches)
        for options in OPTIONS:
            torch.compiler.reset()
            actual = log_probabilities(torch.compile(model, backend="qcompile", options=options), batches)
            left = [layer for layer in qcompile.report(model).layers if not layer.kernels]
            if any(layer.reason != "an embedding table" for layer in left):
                raise AssertionError(f"layers ran in float: {left}")
            kl = (exact.exp() * (exact - actual)).sum(-1).mean()
            agreement = (exact.argmax(-1) == actual.argmax(-1)).float().mean()
            change = perplexity(actual, batches) / perplexity(exact, batches) - 1
            print(f"| {name} | `{options}` | {kl:.4f} | {agreement:.1%} | {change:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
