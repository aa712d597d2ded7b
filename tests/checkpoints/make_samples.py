"""Writes `samples/` with the packers of AutoAWQ 0.2.9, AutoGPTQ 0.7.1 and GPTQModel 7.7.

    python -m tests.checkpoints.make_samples AUTOAWQ_SOURCE AUTOGPTQ_SOURCE GPTQMODEL_SOURCE

None of them imports beside a current transformers, so their modules are loaded from the source folders. The
expected weights are what each package's own layer computes for an identity matrix.
"""

import ast
import importlib
import json
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
import transformers.pytorch_utils  # noqa: F401
from safetensors.torch import save_file

N, K, GROUP = 32, 128, 64


def module_of(package, name):
    parts = name.split(".")
    for depth in range(1, len(parts)):
        stub = sys.modules.setdefault(".".join(parts[:depth]), ModuleType(parts[depth - 1]))
        stub.__path__ = [str(Path(package, *parts[:depth]))]
    return importlib.import_module(name)


def layer_on_a_grid(bits, groups, zeros=None):
    zeros = torch.randint(1, 2**bits, (N, K // GROUP)) if zeros is None else zeros
    scales = ((torch.rand(N, K // GROUP) + 0.5) / 2**bits).half().float()
    linear = torch.nn.Linear(K, N, bias=False)
    linear.weight.data = (torch.randint(2**bits, (N, K)) - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros.float()


def write(name, layer, expected, config):
    folder = Path(__file__).with_name("samples") / name
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {f"0.{key}": t.half() if key == "scales" else t for key, t in layer.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}) + "\n")
    torch.save(expected.T.contiguous(), folder / "expected.pt")


@torch.no_grad()
def main(awq, autogptq, gptqmodel):
    torch.manual_seed(0)
    in_order = torch.arange(K) // GROUP
    linear, scales, zeros = layer_on_a_grid(4, in_order)
    gemm = module_of(awq, "awq.modules.linear.gemm")
    layer = gemm.WQLinear_GEMM.from_linear(
        linear, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    expected = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP)
    write("awq", layer, expected, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"})

    tree = ast.parse(Path(gptqmodel, "gptqmodel/utils/model.py").read_text())
    tree.body = [
        node for node in tree.body if getattr(node, "name", "") == "convert_gptq_v1_to_v2_format_module"
    ]
    names = {"torch": torch, "nn": torch.nn, "BaseQuantLinear": torch.nn.Module, "log": mock.Mock()}
    exec(compile(tree, "gptqmodel", "exec"), names)

    QuantLinear = module_of(autogptq, "auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    for name, bits, groups in (
        ("gptq", 4, in_order),
        ("gptq_8", 8, in_order),
        ("gptq_v2", 4, in_order),
        ("gptq_act_order", 4, in_order[torch.randperm(K)]),
    ):
        layer = QuantLinear(bits, GROUP, K, N, bias=False, weight_dtype=torch.float32)
        layer.pack(*layer_on_a_grid(bits, groups), groups.int())
        expected = layer(torch.eye(K))
        config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": False}
        if name == "gptq_v2":
            layer.qzero_format = mock.Mock()
            names["convert_gptq_v1_to_v2_format_module"](layer, bits, torch.int32)
            config["checkpoint_format"] = "gptq_v2"
        write(name, layer, expected, config)


if __name__ == "__main__":
    main(*sys.argv[1:])
