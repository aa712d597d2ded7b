"""The first-use check, with launchers that stand for sound and faulty GPUs."""

import pytest
import torch

from qcompile.kernels.triton import launch, selfcheck
from qcompile.kernels.triton.target import TritonTarget
from tests.kernels import cases
from tests.kernels.triton.support import (
    H100,
    SCHEMES,
    W4A16,
    fused_spec,
    interpret_only,
    lowered,
    slow_except,
)

SPEC = cases.plain(W4A16, 64, 256, torch.bfloat16)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    selfcheck.may_use_inline_ptx.cache_clear()


def verdict(launcher, spec=SPEC, gpu=H100):
    return selfcheck.may_use_inline_ptx(spec, gpu, torch.device("cpu"), launcher)


def faulty(is_affected):
    """A GPU on which some kernels swap two words of one weight row."""

    def launcher(kernel, grid, arguments):
        names = list(dict(kernel.tensors))
        if "codes" in names and is_affected(kernel):
            codes = arguments[names.index("codes")] = arguments[names.index("codes")].clone()
            codes[0, 0, :2] = codes[0, 0, :2].flip(0)
        interpret_only(kernel, grid, arguments)

    return launcher


@pytest.mark.parametrize("scheme", slow_except([], SCHEMES), ids=str)
def test_every_scheme_passes_on_a_sound_gpu(scheme):
    assert verdict(interpret_only, fused_spec(scheme, 4096, 4096, torch.bfloat16))


def test_verdict_is_kept_for_the_gpu_model_across_shapes_and_processes():
    def unusable(*_):
        raise ConnectionError

    assert verdict(interpret_only)
    selfcheck.may_use_inline_ptx.cache_clear()
    assert verdict(unusable, cases.plain(W4A16, 50, 384, torch.bfloat16))
    with pytest.raises(ConnectionError):
        verdict(unusable, gpu=H100._replace(model="another"))


def test_wrong_inline_ptx_is_replaced_and_reported(monkeypatch):
    monkeypatch.setattr(launch, "launch_now", faulty(lambda kernel: "inline_asm" in kernel.source))
    monkeypatch.setattr(TritonTarget, "_is_emulated", False)
    target = TritonTarget(H100, torch.device("cpu"))
    assert all("without inline PTX" in name for name in target.prepare(SPEC))
    (call,) = lowered(target, SPEC, 3).graph.find_nodes(
        op="call_function", target=torch.ops.qcompile.triton_gemm.default
    )
    assert call.args[-1] is False


def test_wrong_plain_kernels_raise():
    with pytest.raises(RuntimeError, match="give wrong results on NVIDIA H100"):
        verdict(faulty(lambda kernel: True))
