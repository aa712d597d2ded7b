"""In place of TensorRT-LLM's FP8 with an FP8 KV cache."""

import json
import pydoc
import sys

import transformers

from qcompile.hf import QCompileConfig

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
# Any text will do to try it. For good results, give a few thousand words like those that the model will meet.
texts = [pydoc.render_doc(json)[:8000]]
config = QCompileConfig(
    weights="fp8", mode="static", group_size="tensor", algorithm="rtn", kv_cache="fp8", calibration=texts
)
model = transformers.AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)

inputs = tokenizer("The sky is blue because", return_tensors="pt").to(model.device)
output = model.generate(**inputs, max_new_tokens=32, do_sample=True, temperature=0.7, top_p=0.9)
print(tokenizer.decode(output[0]))
