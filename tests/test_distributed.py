"""Tensor parallelism, in two processes that run this file."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from torch import distributed, nn

import qcompile
from qcompile.recipes import resolve
from tests.support import EXACT, assert_close, compiled, specified, tiny_llama


def test_two_ranks_pack_only_their_shards(tmp_path):
    tiny_llama(layers=1, tie_word_embeddings=True).save_pretrained(tmp_path)
    assert on_two_ranks("-m", __name__, str(tmp_path)).count("checked") == 2


def test_the_example():
    assert "2 of 2 matrices quantized" in on_two_ranks("docs/examples/tensor_parallel.py")


def on_two_ranks(*program):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *program]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        launcher,
        env=environment,
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def check_parallelize_module():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    # A shard is 300 wide, which is no multiple of any group.
    model, x = nn.Sequential(nn.Linear(256, 600), nn.ReLU(), nn.Linear(600, 256)), torch.randn(2, 3, 256)
    recipe, expected = (
        resolve({**EXACT, "weights": "int4"}, is_gpu=False, has_fp8=True),
        model[2].bias.clone(),
    )
    for shard in (slice(300), slice(300, 600)):
        up, down = nn.Linear(256, 300), nn.Linear(300, 256, bias=False)
        up.weight.data, up.bias.data, down.weight.data = (
            model[0].weight[shard],
            model[0].bias[shard],
            model[2].weight[:, shard],
        )
        expected = expected + specified(down, specified(up, x, recipe).relu(), recipe)
    bias = model[2].bias.clone()

    parallelize_module(
        model, distributed.init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    run = compiled(model, **EXACT, weights="int4")
    assert_close(run(x) + 0, expected)
    for layer in qcompile.report(model).layers:
        assert layer.kernels and layer.float_bytes == 4 * 300 * 256 and layer.packed_bytes < 0.65 * 300 * 256
    model[2].weight.zero_()
    assert_close(run(x) + 0, bias.expand_as(x))


def check_tp_plan(folder):
    tokens = torch.arange(7)[None]
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    config = qcompile.hf.QCompileConfig(**EXACT, group_size=32)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, tp_plan="auto", quantization_config=config
    )
    actual = model(tokens).logits
    assert (actual - expected).norm() < 0.05 * expected.norm()
    layers = [layer for layer in qcompile.report(model).layers if "proj" in layer.name]
    assert len(layers) == 7 and all(
        layer.kernels and layer.packed_bytes < 0.55 * 256 * 384 for layer in layers
    )


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    with torch.no_grad():
        check_parallelize_module()
        check_tp_plan(sys.argv[1])
    print("checked")
    distributed.destroy_process_group()
