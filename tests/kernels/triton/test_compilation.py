"""What the kernels compile to, for GPUs that are not here."""

import pytest
import torch
import triton

from benchmarks import sass
from qcompile.kernels.triton import launch, offline
from qcompile.kernels.triton.devices import EMULATED, Gpu
from qcompile.kernels.triton.tiles import Family, Tile
from qcompile.schemes import HEAD
from tests.kernels import cases
from tests.kernels.triton.support import DTYPES, FP8, H100, SCHEMES, W4A16, W8A8, fused_spec, slow_except

LAYERS = [
    (architecture, name, dtype, gated)
    for architecture, gpu in EMULATED.items()
    for name, scheme in sass.SCHEMES.items()
    for dtype in DTYPES
    for gated in (False, True)
    if sass.runs_on(scheme, gpu) and not (gated and scheme == HEAD)
]
QUICK_LAYERS = [
    ("sm_90", "W4A16", torch.bfloat16, False),
    ("sm_90", "W8A8", torch.bfloat16, True),
    ("sm_89", "FP8", torch.float16, True),
    ("sm_80", "W8A16", torch.float16, True),
]


def small_m_kernel(scheme, dtype=torch.bfloat16, inline_ptx=True):
    plan = launch.plan_for(sass.mlp_layer(scheme, dtype), H100, inline_ptx)
    return next(iter(plan.families.values()))[0]


@pytest.mark.parametrize(
    "layer", slow_except(QUICK_LAYERS, LAYERS), ids=lambda layer: "-".join(map(str, layer))
)
def test_main_loops(layer):
    architecture, name, dtype, gated = layer
    gpu = EMULATED[architecture]
    spec = sass.mlp_layer(sass.SCHEMES[name], dtype, gated)
    # For 8-bit operands of `mma`, Triton 3.6 gives a thread eight consecutive K values, and we pack four.
    in_fragment_order = gpu.has_wgmma or not (
        name.startswith("W4A8") and triton.__version__.startswith("3.6.")
    )
    for kernel in launch.plan_for(spec, gpu).kernels():
        code = sass.disassemble(kernel, gpu)
        assert code.spilled_bytes == 0, kernel.name
        if kernel.name.startswith("gemm"):
            assert code.opcodes("GMMA" if architecture == "sm_90" else "MMA"), kernel.name
            assert code.opcodes(r"LDGSTS.*\.128"), kernel.name
            assert not code.opcodes(r"^LDG\."), f"{kernel.name} waits for a load"
            assert not (in_fragment_order and code.opcodes("^STS")), f"{kernel.name} leaves registers"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["W4A16", "W4A16-g128"])
def test_small_m_int4_stays_within_its_instruction_budget(name, dtype):
    assert (
        sass.disassemble(small_m_kernel(sass.SCHEMES[name], dtype), H100).instructions_per_weight(16) <= 3.5
    )


def test_plain_variant_has_no_inline_ptx_and_pays_for_it():
    kernel = small_m_kernel(W4A16, inline_ptx=False)
    assert "inline_asm" not in kernel.source
    assert sass.disassemble(kernel, H100).instructions_per_weight(16) > 3.5


def test_fp8_sums_are_promoted_in_every_block():
    code = sass.disassemble(small_m_kernel(FP8), H100)
    # A 64 x 16 wgmma leaves a thread eight sums, and four of them span a block.
    assert code.opcodes("^FADD") == 8 * code.opcodes("QGMMA.64x16x32") // 4 > 0


@pytest.mark.parametrize("scheme", [W8A8, FP8], ids=str)
def test_inputs_are_quantized_with_correctly_rounded_steps(scheme):
    """The interpreter rounds every step correctly, so it cannot show a compiler's shortcuts."""
    kernel = launch.plan_for(cases.plain(scheme, 16, 512), H100).input_kernel
    ptx = offline.compile_for(kernel, H100).asm["ptx"]
    assert "div.rn.f32" in ptx
    assert not any(shortcut in ptx for shortcut in ("div.full", ".approx", "fma."))


def test_too_much_shared_memory_is_refused():
    plan = launch.plan_with(
        cases.plain(W4A16, 64, 1024, torch.float16), H100, [Family(16, Tile(16, 64, 4, 3))]
    )
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        offline.compile_for(next(plan.kernels()), H100._replace(shared_memory=1024))


@pytest.mark.parametrize("capability", slow_except([100], [120]))
@pytest.mark.parametrize("scheme", slow_except([W4A16], SCHEMES), ids=str)
def test_newer_gpus_compile(scheme, capability):
    gpu = Gpu("newer", capability, 148, (227 if capability == 100 else 99) * 1024)
    for kernel in launch.plan_for(cases.plain(scheme, 128, 512, torch.bfloat16), gpu).kernels():
        assert offline.compile_for(kernel, gpu).asm["cubin"]


@pytest.mark.slow
@pytest.mark.parametrize("inline_ptx", [True, False], ids=["ptx", "plain"])
@pytest.mark.parametrize("architecture", EMULATED)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_ragged_layers_compile(scheme, architecture, inline_ptx):
    gpu = EMULATED[architecture]
    if not sass.runs_on(scheme, gpu):
        pytest.skip("no fp8 on this GPU")
    for kernel in launch.plan_for(fused_spec(scheme, 4001, 1100, torch.bfloat16), gpu, inline_ptx).kernels():
        assert offline.compile_for(kernel, gpu).asm["cubin"]
