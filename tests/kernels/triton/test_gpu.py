"""On a real GPU: what neither the interpreter nor the compiler can show."""

import pytest
import torch

from qcompile.gemm import qlinear
from qcompile.kernels.triton import launch, target_for
from qcompile.kernels.triton.devices import gpu_at
from qcompile.schemes import HEAD, Scheme, WeightFormat
from tests.kernels import cases
from tests.kernels.triton.support import (
    FP8,
    SCHEMES,
    W4A16,
    W8A8,
    as_multiplied,
    assert_matches,
    fused_spec,
    lowered,
    plan_at,
)
from tests.kernels.triton.test_feeding import FED, check_feeding

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

DEVICE = torch.device("cuda", 0)


def target_with(scheme, device=DEVICE):
    target = target_for(device, None)
    if "fp8" in str(scheme) and not target.has_fp8:
        pytest.skip("no fp8 on this GPU")
    return target


def arguments_for(spec, m, device=DEVICE):
    """The arguments of `qlinear` on the CPU, and those of the kernels on the device."""
    x, weights, operands = cases.random_arguments(spec, m)
    moved = [w._make(f.to(device) if torch.is_tensor(f) else f for f in w) for w in weights]
    on_device = (
        x.to(device),
        target_for(device, None).pack(moved, spec.scheme),
        [tensor.to(device) for tensor in operands],
    )
    return (x, weights, operands), on_device


def assert_right(outputs, spec, x, weights, operands):
    outputs = [output.cpu() for output in outputs]
    if not (spec.scheme.inputs and spec.scheme.inputs.dtype == "fp8"):
        assert_matches(outputs, spec, x, weights, operands)
        return
    # Within a block the fp8 units keep about 14 bits of each of 128 products, which makes 2**-7 at the very
    # worst. A misplaced weight moves these results by about 2**-5.
    for actual, expected in zip(
        outputs, qlinear(x, as_multiplied(spec, weights), operands, spec.key), strict=True
    ):
        torch.testing.assert_close(actual, expected, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize(
    ("scheme", "dtype", "inline_ptx"),
    [
        *((scheme, torch.bfloat16, True) for scheme in SCHEMES),
        *((scheme, torch.float16, True) for scheme in (W4A16, Scheme(WeightFormat("fp8")))),
        *((scheme, torch.float32, True) for scheme in (W4A16, HEAD)),
        (W4A16, torch.bfloat16, False),
    ],
    ids=str,
)
def test_every_family(scheme, dtype, inline_ptx):
    target_with(scheme)
    spec = fused_spec(scheme, 200, 1040, dtype)
    gpu = gpu_at(DEVICE)
    for m in (0, 1, 16, 50, 300):
        arguments, on_device = arguments_for(spec, m)
        outputs = launch.run(plan_at(spec, m, gpu, inline_ptx), *on_device, launch.launcher_for(gpu, DEVICE))
        assert_right(outputs, spec, *arguments)


@pytest.mark.parametrize("scheme", [W4A16, Scheme(WeightFormat("int8")), W8A8, FP8], ids=str)
def test_a_layer_that_fills_the_gpu_is_right_every_time(scheme):
    """Races show only when many programs compete for a multiprocessor."""
    spec = cases.plain(scheme, 4096, 4096, torch.bfloat16)
    target = target_with(scheme)
    for m in (16, 64, 200, 2048):
        x, weights, _ = cases.random_arguments(spec, m, DEVICE)
        packed = target.pack(weights, scheme)
        first, *later = (torch.ops.qcompile.triton_gemm(x, packed, [], spec.key, None)[0] for _ in range(20))
        (expected,) = qlinear(x, as_multiplied(spec, weights), [], spec.key)
        torch.testing.assert_close(first, expected, rtol=2**-7, atol=2**-7)
        assert all(torch.equal(again, first) for again in later)
    assert not any("without inline PTX" in name for name in target.kernel_names(spec))


@pytest.mark.parametrize(("scheme", "family"), FED.values(), ids=FED)
def test_feeding(scheme, family):
    check_feeding(
        scheme, family, target_with(scheme).gpu, DEVICE, launch.launcher_for(gpu_at(DEVICE), DEVICE)
    )


def test_an_input_that_is_not_aligned():
    spec = cases.plain(W4A16, 64, 256, torch.bfloat16)
    arguments, (x, packed, _) = arguments_for(spec, 70)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    assert_right(torch.ops.qcompile.triton_gemm(shifted, packed, [], spec.key, None), spec, *arguments)


def test_one_compiled_graph_serves_every_m():
    spec = fused_spec(W8A8, 200, 1040, torch.bfloat16)
    compiled = torch.compile(lowered(target_with(W8A8), spec, 3), fullgraph=True, dynamic=False)
    for m in (5, 50, 300):
        arguments, (x, packed, operands) = arguments_for(spec, m)
        for tensor in (x, operands[1]):
            torch._dynamo.mark_dynamic(tensor, 0)
        with torch.no_grad(), torch.compiler.set_stance("default" if m == 5 else "fail_on_recompile"):
            assert_right(compiled(x, *packed, *operands), spec, *arguments)


def test_split_k_gives_the_same_bits_on_every_run_and_in_a_cuda_graph():
    spec = cases.plain(W4A16, 1024, 8192, torch.bfloat16)
    assert plan_at(spec, 1, target_with(W4A16).gpu).family.tile.splits > 1
    arguments, on_device = arguments_for(spec, 1)

    def product():
        return torch.ops.qcompile.triton_gemm(*on_device, spec.key, None)[0]

    first = product()
    assert_right([first], spec, *arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = product()
    for _ in range(100):
        graph.replay()
        assert torch.equal(product(), first)
        assert torch.equal(replayed, first)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current():
    other = torch.device("cuda", 1)
    spec = cases.plain(W8A8, 200, 1040, torch.bfloat16)
    arguments, (x, packed, _) = arguments_for(spec, 3, other)
    layer = lowered(target_with(W8A8, other), spec, len(packed))
    for function in (layer, torch.compile(layer)):
        assert_right(function(x, *packed), spec, *arguments)
    assert torch.cuda.current_device() == 0


def test_output_of_more_than_two_billion_values():
    if torch.cuda.mem_get_info(DEVICE)[0] < 5e9:
        pytest.skip("needs 5 GB")
    spec = cases.plain(W4A16, 65536, 64, torch.float16)
    (x, weights, _), on_device = arguments_for(spec, 32769)
    (y,) = torch.ops.qcompile.triton_gemm(*on_device, spec.key, None)
    assert_right([y[-1:]], spec, x[-1:], weights, [])
