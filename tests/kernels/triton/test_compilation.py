"""What the kernels compile to, for GPUs that are not here."""

from dataclasses import replace

import pytest
import torch
import triton
from packaging.version import Version

from benchmarks import sass
from qcompile.kernels.triton import launch, offline
from qcompile.kernels.triton.devices import EMULATED, Gpu
from qcompile.kernels.triton.tiles import Family, Tile
from qcompile.schemes import HEAD
from tests.kernels import cases
from tests.kernels.triton.support import (
    DTYPES,
    FP8,
    H100,
    SCHEMES,
    W4A16,
    W8A8,
    fused_spec,
    plan_at,
    slow_except,
)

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


def kernels_of(spec, gpu, inline_ptx=True):
    return dict.fromkeys(
        kernel for plan in launch.all_plans(spec, gpu, inline_ptx) for kernel in plan.kernels
    )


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
    for kernel in kernels_of(spec, gpu):
        code = sass.disassemble(kernel, gpu)
        assert code.spilled_bytes == 0, kernel.name
        if kernel.name.startswith("gemm"):
            assert code.opcodes("GMMA" if architecture == "sm_90" else "MMA"), kernel.name
            assert code.opcodes(r"LDGSTS.*\.128|UTMALDG"), kernel.name
            assert not code.races, kernel.name
            assert not code.opcodes(r"^LDG\."), f"{kernel.name} waits for a load"
            assert not (in_fragment_order and code.opcodes("^STS")), f"{kernel.name} leaves registers"


@pytest.mark.parametrize("architecture", slow_except(["sm_90"], ["sm_80"]))
def test_quantizing_in_the_epilogue_does_not_spill(architecture):
    gpu, spec = EMULATED[architecture], replace(cases.plain(W8A8, 16384, 4096, torch.bfloat16), feeds=W8A8)
    plan = plan_at(spec, 2048, gpu)
    assert "fed" in sass.main_loop(plan).parameters
    assert sass.disassemble(sass.main_loop(plan), gpu).spilled_bytes == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["W4A16", "W4A16-g128"])
def test_small_m_int4_stays_within_its_instruction_budget(name, dtype):
    for gated in (False, True):
        plan = plan_at(sass.mlp_layer(sass.SCHEMES[name], dtype, gated), 16)
        code = sass.disassemble(sass.main_loop(plan), H100)
        assert code.instructions_per_weight(16 * plan.family.tile.folds) <= 3.5


@pytest.mark.parametrize("m", [16, 2048])
def test_plain_variant_has_no_inline_ptx_and_no_race(m):
    plan = plan_at(sass.mlp_layer(W4A16, torch.bfloat16), m, H100, inline_ptx=False)
    assert not any(word in kernel.source for kernel in plan.kernels for word in ("inline_asm", "gdc_"))
    assert not sass.disassemble(sass.main_loop(plan), H100).races


def test_a_write_to_a_register_that_wgmma_reads_is_a_race_until_the_wait():
    multiply = "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"
    write, wait = "LOP3.LUT R11, R2, 0xf, RZ, 0xc0, !PT", "WARPGROUP.DEPBAR.LE gsb0, 0x0"
    assert sass.races([write, multiply]) == [write]
    assert not sass.races([wait, write, multiply])


@pytest.mark.skipif(
    Version(triton.__version__) >= Version("3.9"), reason="its code for this tile has no race"
)
def test_without_its_wait_a_loop_overwrites_registers_that_wgmma_reads():
    family = Family(None, Tile(256, 128, 8, 3, tma=1))
    kernel = sass.main_loop(launch.plan_for(sass.mlp_layer(W4A16, torch.bfloat16), H100, family))
    careless = replace(kernel, source=kernel.source.replace("    wait_for_registers()", "    pass"))
    assert sass.disassemble(careless, H100).races
    assert not sass.disassemble(kernel, H100).races


@pytest.mark.parametrize(("architecture", "sums"), [("sm_90", 8), ("sm_89", 4)])
def test_fp8_sums_are_promoted_in_every_block(architecture, sums):
    gpu = EMULATED[architecture]
    plan = launch.plan_for(sass.mlp_layer(FP8, torch.bfloat16), gpu, Family(16, Tile(16, 64, 4, 4)))
    code = sass.disassemble(sass.main_loop(plan), gpu)
    # Each instruction leaves a thread that many sums, and four of them span a block.
    assert code.opcodes("^FADD") == sums * code.opcodes("^QG?MMA") // 4 > 0


@pytest.mark.parametrize("scheme", [W8A8, FP8], ids=str)
def test_inputs_are_quantized_with_correctly_rounded_steps(scheme):
    """The interpreter rounds every step correctly, so it cannot show a compiler's shortcuts."""
    kernel = plan_at(cases.plain(scheme, 16, 512), 1).kernels[0]
    ptx = offline.compile_for(kernel, H100).asm["ptx"]
    assert "div.rn.f32" in ptx
    assert not any(shortcut in ptx for shortcut in ("div.full", ".approx", "fma."))


def test_too_much_shared_memory_is_refused():
    plan = plan_at(cases.plain(W4A16, 64, 1024, torch.float16), 1)
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        offline.compile_for(plan.kernels[0], H100._replace(shared_memory=1024))


@pytest.mark.parametrize("capability", slow_except([100], [120]))
@pytest.mark.parametrize("scheme", slow_except([W4A16], SCHEMES), ids=str)
def test_newer_gpus_compile(scheme, capability):
    gpu = Gpu("newer", capability, 148, (227 if capability == 100 else 99) * 1024)
    for kernel in kernels_of(cases.plain(scheme, 128, 512, torch.bfloat16), gpu):
        assert offline.compile_for(kernel, gpu).asm["cubin"]


@pytest.mark.slow
@pytest.mark.parametrize("inline_ptx", [True, False], ids=["ptx", "plain"])
@pytest.mark.parametrize("architecture", EMULATED)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_ragged_layers_compile(scheme, architecture, inline_ptx):
    gpu = EMULATED[architecture]
    if not sass.runs_on(scheme, gpu):
        pytest.skip("no fp8 on this GPU")
    for kernel in kernels_of(fused_spec(scheme, 4001, 1100, torch.bfloat16), gpu, inline_ptx):
        assert offline.compile_for(kernel, gpu).asm["cubin"]
