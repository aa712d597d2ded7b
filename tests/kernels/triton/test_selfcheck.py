"""The first-use check, with launchers that stand for sound and faulty GPUs."""

from functools import partial

import pytest
import torch

from qcompile.kernels.triton import dispatch, layout, selfcheck
from tests.kernels import cases
from tests.kernels.triton.support import (
    H100,
    SCHEMES,
    W4A16,
    assert_matches,
    fused_spec,
    interpret_only,
    plan_at,
    slow_except,
)

SPEC = cases.plain(W4A16, 64, 256, torch.bfloat16)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def verdict(launcher, spec=SPEC, gpu=H100):
    return selfcheck.may_use_inline_ptx(spec, gpu, plan_at(spec, 1).family, torch.device("cpu"), launcher)


def faulty(is_affected):
    """A GPU on which some kernels swap two words of one weight row."""

    def launch(kernel, grid, *arguments):
        named = dict(zip([*kernel.parameters, "M"], arguments, strict=True))
        if "codes" in named and is_affected(kernel):
            codes = named["codes"] = named["codes"].clone()
            codes[0, 0, :2] = codes[0, 0, :2].flip(0)
        interpret_only(kernel, grid)(*named.values())

    return lambda kernel, grid: partial(launch, kernel, grid)


@pytest.mark.parametrize("scheme", slow_except([], SCHEMES), ids=str)
def test_every_scheme_passes_on_a_sound_gpu(scheme):
    assert verdict(interpret_only, fused_spec(scheme, 4096, 4096, torch.bfloat16))


def test_verdict_is_kept_for_the_gpu_model_across_shapes_and_processes():
    def unusable(*_):
        raise ConnectionError

    assert verdict(interpret_only)
    assert verdict(unusable, cases.plain(W4A16, 50, 384, torch.bfloat16))
    with pytest.raises(ConnectionError):
        verdict(unusable, gpu=H100._replace(model="another"))


def test_wrong_inline_ptx_is_replaced_and_reported():
    dispatcher = dispatch.Dispatcher(SPEC, H100, torch.device("cpu"))
    dispatcher._is_emulated, dispatcher._launcher = (
        False,
        faulty(lambda kernel: "inline_asm" in kernel.source),
    )
    x, weights, _ = cases.random_arguments(SPEC, 3)
    outputs = SPEC.empty_outputs(x)
    dispatcher(x, *layout.pack(weights, W4A16, H100), *outputs, len(x))
    assert_matches(outputs, SPEC, x, weights, [])
    assert {"without inline PTX" in name for name in dispatcher.kernel_names} == {True}


def test_wrong_plain_kernels_raise():
    with pytest.raises(RuntimeError, match="give wrong results on NVIDIA H100"):
        verdict(faulty(lambda kernel: True))
