"""In place of OpenVINO's dynamic quantization and its 8-bit KV cache."""

import sys

import transformers

from qcompile.hf import QCompileConfig

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
config = QCompileConfig(symmetric=False, activation_group_size=32, kv_cache="int8")
model = transformers.AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)

inputs = tokenizer("The sky is blue because", return_tensors="pt").to(model.device)
output = model.generate(**inputs, max_new_tokens=32, do_sample=True, temperature=0.7, top_p=0.9)
print(tokenizer.decode(output[0]))
