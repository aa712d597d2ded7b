import copy
import json
import shutil
from pathlib import Path

import compressed_tensors as ct
import pytest
import torch
import transformers
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.prototype.safetensors import safetensors_support

import qcompile
from qcompile import numerics
from qcompile.schemes import WeightFormat
from qcompile.weights import foreign, torchao
from tests.checkpoints.support import INT4, empty, values
from tests.support import SwiGLU, assert_close, compiled, schemes, tiny_llama

SAMPLES = Path(__file__).with_name("samples")


def sample(name, dtype=torch.float32):
    model = empty(lambda: nn.Sequential(nn.Linear(128, 32, bias=False, dtype=dtype)))
    assert qcompile.load(model, SAMPLES / name) == {}
    return model, torch.load(SAMPLES / name / "expected.pt")


@pytest.mark.parametrize("name", ["awq", "gptq", "gptq_8", "gptq_v2", "gptq_act_order"])
def test_awq_and_gptq_weights_are_exactly_their_packages(name):
    model, expected = sample(name)
    assert torch.equal(model[0].weight, expected)
    x = torch.randn(20, 128)
    assert_close(compiled(model)(x), x @ expected.T)
    assert qcompile.report(model).layers[0].kernels


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_fp16_scales_and_act_order_on_a_gpus_kernels(dtype):
    model, expected = sample("gptq_act_order", dtype)
    x = torch.randn(3, 128).to(dtype)
    assert_close(compiled(model, emulate="sm_90")(x), (x.float() @ expected.T).to(dtype), atol=5e-3)


def test_their_inputs_may_be_quantized_and_they_can_be_saved(tmp_path):
    model, expected = sample("gptq_act_order")
    x = torch.randn(20, 128)
    assert_close(compiled(model, mode="dynamic")(x), x @ expected.T, atol=0.2)
    assert schemes(model) == {"0": "int4/g64 x int8/g128"}
    qcompile.save(model, tmp_path)
    qcompile.load(again := nn.Sequential(nn.Linear(128, 32, bias=False)), tmp_path)
    assert torch.equal(again[0].weight, expected)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", {"version": "gemv"}, "4-bit AWQ in the 'gemv' layout"),
        ("gptq", {"bits": 3}, "3-bit GPTQ"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin' layout"),
        ("gptq", {"quant_method": "aqlm"}, "method 'aqlm'"),
        ("awq", {"group_size": 16}, "'0.weight': qcompile cannot represent groups of 16"),
        ("awq", {"group_size": 32}, "does not fit"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(name, change, message, tmp_path):
    shutil.copytree(SAMPLES / name, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        qcompile.load(nn.Sequential(nn.Linear(128, 32, bias=False)), tmp_path)


def compress(model, preset, folder):
    """Returns the weights as compressed-tensors itself decompresses them."""
    config = ct.quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    ct.quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            rows, columns = module.weight_scale.shape if module.weight_scale.dim() == 2 else (1, 1)
            blocks = module.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            module.weight_scale.copy_(scale.view_as(module.weight_scale))
            if not scheme.weights.symmetric:
                module.weight_zero_point.copy_(zero_point)
            if hasattr(module, "input_scale"):
                module.input_scale.fill_(0.02)
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: module.weight for name, module in model.named_modules() if isinstance(module, nn.Linear)}


PRESETS = {
    "W4A16": "int4/g128/sym",
    "W4A16_ASYM": "int4/g128",
    "W8A16": "int8/g128",
    "W8A8": "int8 x int8",
    "FP8": "fp8/tensor x fp8/tensor",
    "FP8_DYNAMIC": "fp8 x fp8",
    "FP8_BLOCK": "fp8/g128 x fp8/g128",
}


@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors(preset, tmp_path):
    original = tiny_llama(layers=1)
    expected = compress(copy.deepcopy(original), preset, tmp_path)
    model = empty(transformers.LlamaForCausalLM, original.config).eval()
    qcompile.load(model, tmp_path)
    for name, weight in expected.items():
        torch.testing.assert_close(
            model.get_submodule(name).weight.dequantize() if "proj" in name else model.lm_head.weight,
            weight,
            rtol=0,
            atol=0,
        )
    assert schemes(model)["model.layers.0.mlp.up_proj"].replace("int8/g128", "int8") == PRESETS[
        preset
    ].replace("int8/g128", "int8")
    if preset == "W4A16_ASYM":
        tokens, before = torch.arange(9)[None], qcompile.report(model).resident_bytes
        original.load_state_dict(model.state_dict())
        assert_close(compiled(model)(tokens).logits, original(tokens).logits, atol=2e-3)
        layers = {layer.name: layer for layer in qcompile.report(model).layers}
        assert (
            "siblings" in layers["model.layers.0.self_attn.k_proj"].fused and layers["lm_head"].scheme is None
        )
        assert qcompile.report(model).resident_bytes == before


CONFIGS = {
    "int8": ao.Int8WeightOnlyConfig,
    "int8 x int8": ao.Int8DynamicActivationInt8WeightConfig,
    "fp8": ao.Float8WeightOnlyConfig,
    "int4/g64": lambda **how: PrototypeInt4WeightOnlyConfig(group_size=64, **how),
    "int4/g32/sym": lambda **_: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
}


def converted(scheme):
    model = SwiGLU().bfloat16()
    ao.quantize_(model, CONFIGS[scheme](set_inductor_config=False))
    return model


@pytest.mark.parametrize("scheme", CONFIGS)
def test_a_model_that_torchao_has_converted(scheme):
    model, x = converted(scheme), torch.randn(4, 256).bfloat16()
    run = torch.compile(model, backend="qcompile", fullgraph=True)
    assert_close(run(x), model(x), atol=0.02)
    assert all(layer.scheme == scheme and layer.kernels for layer in qcompile.report(model).layers)
    model.load_state_dict(converted(scheme).state_dict(), assign=scheme != "int8")
    assert_close(expected := run(x), model(x), atol=0.02)
    theirs = nn.functional.linear(torch.eye(256).bfloat16(), model.up.weight).T
    qcompile.release(model)
    assert_close(model.up.weight.dequantize(), theirs, atol=1e-3)
    assert torch.equal(run(x), expected)


def test_torchaos_safetensors(tmp_path):
    model = converted("int8 x int8")
    tensors, metadata = safetensors_support.flatten_tensor_state_dict(model.state_dict())
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    qcompile.load(loaded := empty().mlp.__class__().bfloat16(), tmp_path)
    assert (
        torch.equal(loaded.up.weight, model.up.weight.dequantize()) and schemes(loaded)["up"] == "int8 x int8"
    )


@pytest.mark.parametrize("algorithm", ["hqq", "auto"])
def test_tile_packed_tensors_are_written_and_read(algorithm, tmp_path):
    model = SwiGLU(hidden=300).bfloat16()
    qcompile.release(model, {**INT4, "group_size": 64, "algorithm": algorithm}, torch.ones(1, 256).bfloat16())
    qcompile.save(model, tmp_path, format="torchao")
    path = tmp_path / "model.safetensors"
    state, rest = safetensors_support.unflatten_tensor_state_dict(
        load_file(path), safe_open(path, "pt").metadata()
    )
    theirs = state["up.weight"]
    assert (
        not rest and isinstance(theirs, ao.Int4TilePackedTo4dTensor) and theirs.qdata.shape == (38, 8, 32, 4)
    )

    codes = model.up.weight.held.logical().codes
    for n, k in ((0, 0), (13, 77), (299, 255), (100, 130)):
        word = int(theirs.qdata[n // 8, k // 128, 4 * (n % 8) + k % 8 // 2, k % 128 // 32])
        assert word >> 4 * (k % 32 // 8 + 4 * (k % 2)) & 15 == codes[n, k]

    qcompile.load(loaded := empty(SwiGLU, 256, 300).bfloat16(), tmp_path)
    assert torch.equal(loaded.up.weight.held.logical().codes, codes)
    torch.testing.assert_close(values(loaded), values(model), rtol=0, atol=0 if algorithm == "hqq" else 1e-3)


@pytest.mark.gpu
def test_the_tile_packed_layout_is_atens():
    weight = numerics.quantize_weight(
        torch.randn(64, 1024, device="cuda"), WeightFormat("int4", 128, symmetric=False)
    )
    pairs = weight.codes[:, 0::2] << 4 | weight.codes[:, 1::2]
    assert torch.equal(
        torchao.tile_packed(weight)["qdata"],
        torch.ops.aten._convert_weight_to_int4pack(pairs.contiguous(), 8),
    )


def test_groups_that_are_a_multiple_of_ours_repeat_their_scales():
    codes, scale = torch.randint(16, (3, 192), dtype=torch.uint8), torch.rand(3, 2).half()
    weight = foreign.logical("int4", codes, scale, (1, 96))
    assert torch.equal(
        numerics.dequantize_weight(weight), (codes.float() - 8) * scale.repeat_interleave(96, 1)
    )
