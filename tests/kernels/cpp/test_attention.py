import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from qcompile.kernels.cpp import attention
from qcompile.kernels.cpp.isa import AVX2, AVX512, NEON_DOT, PORTABLE, native_isa
from tests.kernels.attention_cases import COVERING, MASKS, assert_attends, random_tensors
from tests.kernels.cpp.machines import kernel_for


def run(case, tensors, isa=None):
    return attention.call(kernel_for(case.spec, isa or native_isa(), attention), case.spec, tensors)


@pytest.mark.parametrize("case", COVERING, ids=str)
@seed(0)
@settings(max_examples=60, deadline=None, database=None)
@given(
    sizes=st.tuples(
        st.integers(1, 3), st.integers(1, 3), st.integers(1, 3) | st.integers(1, 120), st.integers(1, 700)
    ),
    mask=st.sampled_from(MASKS),
)
def test_any_sizes_and_masks(case, sizes, mask):
    tensors = random_tensors(case, *sizes, mask)
    assert_attends(run(case, tensors), case, tensors)


@pytest.mark.parametrize("isa", [AVX512, AVX2, NEON_DOT, PORTABLE], ids=lambda isa: isa.name)
@pytest.mark.parametrize(
    "case",
    [COVERING[0], COVERING[1], *(pytest.param(c, marks=pytest.mark.slow) for c in COVERING[2:])],
    ids=str,
)
def test_every_vector_width(case, isa):
    for queries, keys in ((1, 301), (37, 101)):
        tensors = random_tensors(case, 2, 1, queries, keys, "left padding")
        assert_attends(run(case, tensors, isa), case, tensors)


@pytest.mark.parametrize("queries", [1, 40])
def test_a_slice_of_a_cache_is_read_in_place_and_its_unused_part_not_at_all(queries):
    case = COVERING[0]
    whole = random_tensors(case, 2, 2, queries, 900)
    tensors = [whole[0], *(tensor[:, :, 100:] for tensor in whole[1:5]), whole[5][..., 100:]]
    clean = [tensor.clone() for tensor in tensors]
    for scales in whole[3:5]:
        scales[:, :, ~whole[5].any(2)[0, 0]] = torch.nan
    assert whole[4].isnan().any()
    assert_attends(run(case, tensors), case, clean)


@pytest.mark.parametrize("queries", [1, 40])
def test_a_nan_stays_in_its_query(queries):
    case = COVERING[0]
    tensors = random_tensors(case, 2, 2, queries, 600)
    tensors[0][1, 2, 0, 5] = torch.nan
    (result,) = run(case, tensors)
    assert result[1, 0, 2].isnan().all() and result.isnan().sum() == case.value_depth


@pytest.mark.parametrize("queries", [1, 40])
def test_the_bits_do_not_depend_on_threads(queries):
    case, before, results = COVERING[0], torch.get_num_threads(), []
    tensors = random_tensors(case, 1, 3, queries, 1500)
    try:
        for threads in (1, 7):
            torch.set_num_threads(threads)
            results += run(case, tensors)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize("sizes", [(0, 1, 1, 9), (1, 1, 0, 9), (1, 1, 1, 0), (1, 1, 30, 0)])
def test_empty_sizes(sizes):
    case = COVERING[0]
    (result,) = run(case, random_tensors(case, *sizes))
    assert result.shape == (sizes[0], sizes[2], 3, 64) and not result.any()
