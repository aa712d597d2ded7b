"""In place of torchao's tinygemm. With a second argument, it writes torchao's tensors to that directory."""

import sys

import transformers

import qcompile
from qcompile.hf import QCompileConfig

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
config = QCompileConfig(weights="int4", mode="weight_only", group_size=128)
model = transformers.AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)

inputs = tokenizer("The sky is blue because", return_tensors="pt").to(model.device)
output = model.generate(**inputs, max_new_tokens=32, do_sample=True, temperature=0.7, top_p=0.9)
print(tokenizer.decode(output[0]))

if sys.argv[2:]:
    qcompile.save(model, sys.argv[2], format="torchao")
