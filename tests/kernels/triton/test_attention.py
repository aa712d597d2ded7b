import re

import pytest
import torch

from benchmarks import sass
from qcompile._torch import gpu as harness
from qcompile.kernels.triton.attention import attention_on
from qcompile.kernels.triton.devices import EMULATED, gpu_at
from tests.kernels.attention_cases import COVERING, FP8, MASKS, Case, assert_attends, random_tensors
from tests.kernels.triton.support import H100, slow_except

LLAMA = [
    Case(stored, 4, torch.bool, 128, 128, torch.bfloat16) for stored in (torch.int8, FP8, torch.bfloat16)
]
CASES = [*COVERING, *LLAMA, Case(torch.int8, 20, torch.bool, dtype=torch.float16)]


def check(case, sizes, mask, device="cpu"):
    tensors = random_tensors(case, *sizes, mask)
    emulate = "sm_90" if device == "cpu" else None
    (result,) = torch.ops.qcompile.triton_attention([t.to(device) for t in tensors], case.spec.key, emulate)
    # The weights are rounded to 16 bits before they meet the values, which reach about 6.
    assert_attends([result.cpu()], case, tensors, rounding=2 * torch.finfo(case.dtype).eps)


@pytest.mark.parametrize("case", slow_except(CASES[:6], CASES), ids=str)
def test_interpreted(case):
    for sizes, mask in zip([(1, 2, 1, 300), (2, 1, 5, 131), (2, 1, 2, 7)], MASKS, strict=True):
        check(case, sizes, mask)


def test_a_program_may_take_many_blocks():
    check(COVERING[0], (1, 1, 1, 64 * 70), "used part")


@pytest.mark.gpu
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_a_gpu(case, mask):
    if case.stored == FP8 and not gpu_at(torch.device("cuda", 0)).has_fp8:
        pytest.skip("needs fp8 units")
    for sizes in ((1, 8, 1, 4096), (33, 8, 1, 700), (2, 1, 8, 131)):
        check(case, sizes, mask, "cuda")


def test_the_unused_part_of_a_cache_is_not_read():
    case = COVERING[0]
    tensors = random_tensors(case, 1, 1, 1, 300)
    clean = [tensor.clone() for tensor in tensors]
    tensors[4][:, :, ~tensors[5][0, 0, 0]] = torch.nan
    assert_attends(torch.ops.qcompile.triton_attention(tensors, case.spec.key, "sm_90"), case, clean)


COMPILED = [
    (name, case) for name, gpu in EMULATED.items() for case in LLAMA if gpu.has_fp8 or case.stored != FP8
]


@pytest.mark.parametrize(
    "pair", slow_except([COMPILED[0], COMPILED[-2]], COMPILED), ids=lambda p: f"{p[0]}-{p[1]}"
)
def test_it_compiles_to_tensor_cores_and_wide_loads_without_spills(pair):
    architecture, case = pair
    kernels = attention_on(case.spec.key, "cpu", architecture).kernels
    attend, merge = (sass.disassemble(kernel, EMULATED[architecture]) for kernel in kernels)
    assert attend.spilled_bytes == merge.spilled_bytes == 0
    assert attend.opcodes("MMA") and attend.opcodes(r"LDG.*\.128") and not attend.races


def test_cuda_code_reads_the_cache_in_place():
    case = LLAMA[0]
    key, tensors = case.spec.key, [t.contiguous() for t in random_tensors(case, 1, 2, 1, 64)]
    gpu_at.cache_clear()
    with harness.pretended_gpu(*H100) as wrappers:
        harness.compile_on_fake_tensors(
            lambda _, *given: torch.ops.qcompile.triton_attention(list(given), key, None),
            [torch.ones(2), *tensors],
            "cuda",
        )
    gpu_at.cache_clear()
    attention_on.cache_clear()
    assert len(re.findall(r"^ +qcompile_attention_\w+\(arg", wrappers[0], re.MULTILINE)) == 1
    assert not re.search(r"buf\d+ = torch\.ops\.|\.run\(", wrappers[0])
