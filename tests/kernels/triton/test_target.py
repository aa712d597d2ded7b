"""The target as the compiler uses it, under emulation."""

import inspect
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from qcompile.kernels.triton import target_for
from qcompile.kernels.triton.dispatch import dispatcher_for
from qcompile.kernels.triton.interpreter import interpret
from qcompile.schemes import HEAD, Scheme, WeightFormat
from tests.kernels import cases
from tests.kernels.triton.support import FP8, W4A16, W8A8, assert_matches, check, fused_spec, lowered

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("architecture", "scheme"), [("sm_80", W8A8), ("sm_89", FP8), ("sm_90", HEAD)], ids=str
)
def test_emitted_graph_runs(architecture, scheme):
    target = target_for(CPU, architecture)
    spec = fused_spec(scheme, 40, 200, torch.float16)
    for m in (0, 1, 3):
        x, weights, operands = cases.random_arguments(spec, m)
        packed = target.pack(weights, scheme)
        assert_matches(lowered(target, spec, len(packed))(x, *packed, *operands), spec, x, weights, operands)


def test_only_fp8_units_allow_fp8():
    assert [target_for(CPU, name).has_fp8 for name in ("sm_80", "sm_89", "sm_90")] == [False, True, True]


def test_old_gpus_are_refused_with_a_remedy(monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(name="T4", major=7))
    with pytest.raises(RuntimeError, match="which T4 is not; move the model"):
        target_for(torch.device("cuda", 99), None)


def test_other_devices_are_refused():
    with pytest.raises(ValueError, match="on meta"):
        target_for(torch.device("meta"), None)


def test_every_reported_kernel_has_source_and_ptx():
    target = target_for(CPU, "sm_90")
    spec = cases.plain(W4A16, 128, 512, torch.bfloat16)
    sources, names = target.sources(spec), target.kernel_names(spec)
    x, weights, _ = cases.random_arguments(spec, 2)
    lowered(target, spec, 3)(x, *target.pack(weights, W4A16))
    assert names
    assert sources.keys().isdisjoint(target.sources(cases.plain(W4A16, 128, 640, torch.bfloat16)))
    for name in names:
        for suffix, marker in ((".py", f"def {name}("), (".ptx", f".entry {name}(")):
            assert any(file.endswith(suffix) and marker in text for file, text in sources.items())


def test_kernels_build_side_by_side_before_their_first_call(monkeypatch):
    both_building, built = threading.Barrier(2, timeout=60), queue.Queue()

    def compile_with_another(source, **_):
        both_building.wait()
        built.put(source.fn.src)
        return SimpleNamespace(metadata=SimpleNamespace(shared=0))

    monkeypatch.setattr(triton, "compile", compile_with_another)
    with ThreadPoolExecutor(2) as pool:
        monkeypatch.setattr("torch._inductor.async_compile.AsyncCompile.submit", pool.submit)
        specs = [cases.plain(W4A16, n, 128, torch.bfloat16) for n in (1111, 2222)]
        target_for(CPU, "sm_90").prepare([*specs, *specs], rows=3)
        first = {built.get(timeout=60) for _ in specs}
        # One layer meets a new M, and its companion's kernel is built too.
        dispatcher_for(specs[0].key, "cpu", "sm_90").plan(3000)
        second = {built.get(timeout=60) for _ in specs}
    assert len(first | second) == 4
    assert built.empty()


def test_int4_in_groups_of_64_takes_four_and_a_half_bits():
    _, weights, _ = cases.random_arguments(cases.plain(W4A16, 256, 1024), 1)
    packed = target_for(CPU, "sm_90").pack(weights, W4A16)
    assert sum(tensor.nbytes for tensor in packed) == 256 * 1024 * 4.5 / 8 + 256 * 4


def test_interpreting_leaves_triton_as_it_was():
    def state():
        owners = tl, tl.core, tl.math, tl.standard, tl.tensor, tl.dtype, triton.JITFunction
        # Python gives a class its annotations when they are first read.
        return [dict(inspect.getmembers_static(owner), __annotations__=None) for owner in owners]

    before = state()
    check(cases.everything_fused(W8A8, 8, 32), 1)
    assert state() == before


def test_threads_can_emulate_at_once():
    specs = [cases.plain(Scheme(WeightFormat("int8")), 8, k) for k in (100, 200, 300, 400)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda spec: check(spec, 2), specs))


@triton.jit
def fill_eight(x):
    tl.store(x + tl.arange(0, 8), 1.0)


def test_interpreter_refuses_a_stray_address():
    memory = torch.zeros(8)
    with pytest.raises(IndexError, match="outside its tensors"):
        interpret(fill_eight, (1,), [memory[:7]])
    assert not memory.any()
