"""The operator that lowered graphs call, through Inductor: emulated, and for a pretended GPU."""

import re

import pytest
import torch

from qcompile._torch import gpu as harness
from qcompile.kernels.triton import dispatch, layout, target_for
from qcompile.kernels.triton.devices import gpu_at
from tests.kernels import cases
from tests.kernels.triton.support import (
    H100,
    SCHEMES,
    W8A8,
    assert_matches,
    fused_spec,
    lowered,
    plan_at,
    slow_except,
)
from tests.support import graph_count


@pytest.mark.parametrize("scheme", slow_except([W8A8], SCHEMES), ids=str)
def test_one_graph_serves_every_family_and_builds_each_when_needed(scheme):
    dispatch.dispatcher_for.cache_clear()
    spec, target = fused_spec(scheme, 48, 1024, torch.bfloat16), target_for(torch.device("cpu"), "sm_90")
    reported, expected = target.kernel_names(spec), set()
    layer = lowered(target, spec, len(layout.Layout(scheme, spec.k, spec.widths, H100).dtypes))
    compiled = torch.compile(layer, fullgraph=True, dynamic=False)
    for m in (5, 16, 17, 65):
        x, weights, operands = cases.random_arguments(spec, m)
        x = x.T.contiguous().T
        for tensor in (x, *operands[1:]):
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_matches(compiled(x, *target.pack(weights, scheme), *operands), spec, x, weights, operands)
        expected |= {kernel.name for kernel in plan_at(spec, m).kernels}
        assert set(reported) == expected
    assert graph_count() == 1


@pytest.fixture
def wrappers():
    gpu_at.cache_clear()
    with harness.pretended_gpu(*H100) as generated:
        yield generated
    gpu_at.cache_clear()
    dispatch.dispatcher_for.cache_clear()


def test_cuda_code_is_one_direct_call_on_the_right_device(wrappers):
    spec = cases.plain(W8A8, 256, 1024, torch.bfloat16)
    key = spec.key
    x, weights, _ = cases.random_arguments(spec, 7)

    def layer(x, *packed):
        return torch.ops.qcompile.triton_gemm(x, list(packed), [], key, None)

    harness.compile_on_fake_tensors(layer, [x, *layout.pack(weights, W8A8, H100)], "cuda:1")

    (wrapper,) = wrappers
    # No copy of an input or an output, and no trip through torch's dispatcher.
    assert len(re.findall(r"^ +qcompile_triton_\w+\(", wrapper, re.MULTILINE)) == 1
    assert not re.search(r"buf\d+ = torch\.ops\.|\.run\(", wrapper)
    assert "_DeviceGuard(1)" in wrapper
