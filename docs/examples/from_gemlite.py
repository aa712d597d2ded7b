"""In place of GemLite with 4 bits. For its other modes, see docs/migrating.md."""

import sys

import transformers

from qcompile.hf import QCompileConfig

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
config = QCompileConfig(weights="int4", mode="weight_only", group_size=128, algorithm="hqq")
model = transformers.AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)

inputs = tokenizer("The sky is blue because", return_tensors="pt").to(model.device)
output = model.generate(**inputs, max_new_tokens=32, do_sample=True, temperature=0.7, top_p=0.9)
print(tokenizer.decode(output[0]))
