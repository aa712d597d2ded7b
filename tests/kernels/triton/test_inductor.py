"""The operator that real GPUs use, through Inductor, with a pretended GPU."""

import re

import pytest
import torch

from qcompile._torch import gpu as harness
from qcompile.kernels.triton import launch, layout, offline
from qcompile.kernels.triton.devices import gpu_at
from qcompile.kernels.triton.interpreter import interpret
from tests.kernels import cases
from tests.kernels.triton.support import H100, SCHEMES, W4A16, W8A8, assert_matches, fused_spec, slow_except

TRITON_GEMM = torch.ops.qcompile.triton_gemm.default


@pytest.fixture
def built():
    gpu_at.cache_clear()
    with harness.pretended_gpu(*H100) as built:
        yield built
    gpu_at.cache_clear()
    torch.compiler.reset()


@pytest.mark.parametrize("scheme", slow_except([W8A8], SCHEMES), ids=str)
def test_one_graph_serves_every_family(built, scheme):
    spec = fused_spec(scheme, 48, 1024, torch.bfloat16)
    key = spec.key
    launched = []

    def record(function, grid, arguments):
        if all(grid):
            launched.append(function.__name__)
        interpret(function, grid, arguments)

    def layer(x, packed, operands):
        return TRITON_GEMM(x, packed, operands, key, True)

    compiled = torch.compile(layer, fullgraph=True, dynamic=False)
    with harness.cpu_tensors_in_triton(record), torch.no_grad():
        for m in (5, 16, 17, 65):
            x, weights, operands = cases.random_arguments(spec, m)
            x = x.T.contiguous().T
            for tensor in (x, *operands[1:]):
                torch._dynamo.mark_dynamic(tensor, 0)
            launched.clear()
            assert_matches(
                compiled(x, layout.pack(weights, scheme, H100), operands), spec, x, weights, operands
            )

            families = launch.plan_for(spec, H100).families
            kernels = next(kernels for (limit, _), kernels in families.items() if m <= (limit or m))
            assert [n for n in launched if n.startswith(("gemm", "reduce"))] == [k.name for k in kernels]
    assert len(built.wrappers) == 1


@pytest.mark.parametrize("scheme", slow_except([W8A8], SCHEMES), ids=str)
def test_a_known_m_builds_one_family(built, scheme):
    """Inductor also makes an M of one a constant of the kernel."""
    spec = fused_spec(scheme, 48, 256, torch.bfloat16)
    key = spec.key
    x, weights, operands = cases.random_arguments(spec, 1)
    compiled = torch.compile(lambda *tensors: TRITON_GEMM(*tensors, key, True), fullgraph=True)
    with harness.cpu_tensors_in_triton(interpret), torch.no_grad():
        assert_matches(compiled(x, layout.pack(weights, scheme, H100), operands), spec, x, weights, operands)
    assert sum(binary.name.startswith("gemm") for binary in built.binaries) == 1


@pytest.mark.parametrize("scheme", slow_except([W4A16], SCHEMES), ids=str)
def test_cuda_code_is_our_launches_and_nothing_else(built, scheme):
    spec = cases.plain(scheme, 256, 1024, torch.bfloat16)
    key = spec.key
    x, weights, _ = cases.random_arguments(spec, 7)

    def layer(x, *packed):
        return TRITON_GEMM(x, list(packed), [], key, True)

    harness.compile_on_fake_tensors(layer, [x, *layout.pack(weights, scheme, H100)], "cuda:1")

    (wrapper,) = built.wrappers
    kernels = list(launch.plan_for(spec, H100).kernels())
    # No copy of an output that several kernels write, and no call back into Python.
    assert re.findall(r"(\w+)_\d+\.run\(", wrapper) == [kernel.name for kernel in kernels]
    assert not re.search(r"buf\d+ = torch\.ops\.", wrapper)
    assert "_DeviceGuard(1)" in wrapper
    # What the offline checks look at is what Inductor builds.
    for kernel, binary in zip(kernels, built.binaries, strict=True):
        ours = offline.compile_for(kernel, H100)
        assert binary.metadata.shared == ours.metadata.shared
        for instruction in ("wgmma.mma_async", "cp.async.cg"):
            assert binary.asm["ptx"].count(instruction) == ours.asm["ptx"].count(instruction)
