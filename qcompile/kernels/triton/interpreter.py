"""Triton's interpreter, corrected where it differs from a GPU, and usable beside the compiler.

As shipped it computes on the bit patterns of bf16, rounds wrongly to bf16 and e4m3, has no inline PTX,
and trusts every address. It works by patching `triton.language`, so launches take turns, and each undoes
its patches.
"""

import inspect
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from qcompile.kernels.triton import ptx_interpreter

LANGUAGE_LOCK = threading.Lock()
"""Held while `triton.language` is patched, during which no kernel can be traced."""

_STORED_AS_BITS = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
}


def interpret(function: Any, grid: Sequence[int], arguments: Sequence[Any]) -> None:
    """Runs a `JITFunction` on CPU tensors."""
    builder = _Builder([argument for argument in arguments if isinstance(argument, torch.Tensor)])
    sizes = (*grid, 1, 1)[:3]
    builder.set_grid_dim(*sizes)
    with LANGUAGE_LOCK, _interpreting(function, builder), np.errstate(all="ignore"):
        values = [
            argument if parameter.is_constexpr else interpreter._implicit_cvt(argument)
            for parameter, argument in zip(function.params, arguments, strict=True)
        ]
        for program in _programs(sizes):
            builder.set_grid_idx(*program)
            function(*values)


def _programs(sizes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, sizes))


@contextmanager
def _interpreting(function: Any, builder: InterpreterBuilder) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(mock.patch.object(interpreter, "interpreter_builder", builder))
        undo.enter_context(mock.patch.object(interpreter.interpreter_semantic, "builder", builder))
        undo.enter_context(mock.patch.object(triton.JITFunction, "__call__", _call))
        # Triton patches the modules that a function can see: kernels see `tl`, its own library `tl.core`.
        for viewer in (function, tl.sigmoid):
            undo.callback(interpreter._patch_lang(viewer.fn).restore)
        # Kernels run one after another here, so none has to wait.
        for name in ("gdc_wait", "gdc_launch_dependents"):
            undo.enter_context(mock.patch.object(tl.extra.cuda, name, lambda: None))
        # Triton 3.6 calls `int` on a one-element array, which NumPy 2.4 refuses.
        undo.enter_context(mock.patch.object(tl.tensor, "__index__", lambda x: int(x.handle.data.item())))
        yield


def _call(function: Any, *arguments: Any, **keywords: Any) -> Any:
    return _rewritten(function.fn)(*arguments, **keywords)


@cache
def _rewritten(function: FunctionType) -> Callable[..., Any]:
    # The rewriter adds names to the function's globals, so it is given a copy of them.
    copy = FunctionType(function.__code__, dict(function.__globals__))
    copy.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return interpreter.InterpretedFunction(copy).rewrite()


def _decode(value: TensorHandle) -> np.ndarray:
    if value.dtype.scalar not in _STORED_AS_BITS:
        return value.data
    dtype, _ = _STORED_AS_BITS[value.dtype.scalar]
    return torch.from_numpy(np.array(value.data)).view(dtype).float().numpy()


def _encode(values: np.ndarray, dtype: Any) -> TensorHandle:
    if dtype not in _STORED_AS_BITS:
        return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)
    floats = torch.from_numpy(np.array(values, np.float32))
    narrow, bits = _STORED_AS_BITS[dtype]
    if dtype == tl.float8e4nv:
        floats = floats.clamp(-448, 448)  # A GPU's conversion saturates.
    return TensorHandle(floats.to(narrow).view(bits).numpy(), dtype)


class _Builder(InterpreterBuilder):
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._extents = [(tensor.data_ptr(), tensor.data_ptr() + _span(tensor)) for tensor in tensors]

    def create_masked_load(self, pointers: TensorHandle, mask: TensorHandle, *rest: Any, **named: Any) -> Any:
        self._check_addresses(pointers, mask)
        return super().create_masked_load(pointers, mask, *rest, **named)

    def create_masked_store(
        self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> None:
        self._check_addresses(pointers, mask)
        super().create_masked_store(pointers, value, mask, *rest)

    def _check_addresses(self, pointers: TensorHandle, mask: TensorHandle) -> None:
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            low, high = int(used.min()), int(used.max())
            if not any(start <= low and high < end for start, end in self._extents):
                raise IndexError(f"Program {self.grid_idx} of a kernel reached outside its tensors.")

    def cast_impl(self, value: TensorHandle, dtype: Any) -> TensorHandle:
        return _encode(_decode(value), dtype.scalar)

    def create_fp_to_fp(self, value: TensorHandle, dtype: Any, rounding: Any) -> TensorHandle:
        return self.cast_impl(value, dtype)

    def binary_op(self, left: TensorHandle, right: TensorHandle, op: Any) -> TensorHandle:
        if left.dtype.scalar not in _STORED_AS_BITS:
            return super().binary_op(left, right, op)
        result = op(_decode(left), _decode(right))
        return _encode(result, tl.int1 if result.dtype == bool else left.dtype.scalar)

    def create_dot(
        self, a: TensorHandle, b: TensorHandle, total: TensorHandle, *precision: Any
    ) -> TensorHandle:
        # fp64 is exact for integers, and has BLAS behind it.
        product = _decode(a).astype(np.float64) @ _decode(b).astype(np.float64)
        return TensorHandle(product.astype(total.data.dtype) + total.data, total.dtype.scalar)

    def create_inline_asm(
        self, text: str, constraints: str, inputs: list[TensorHandle], types: list[Any], pure: bool, pack: int
    ) -> Any:
        if not pure:  # A prefetch or a wait, whose result nothing reads.
            return SimpleNamespace(get_result=lambda index: TensorHandle(np.zeros(1, np.int32), tl.int32))
        if pack != 1 or any(dtype.scalar != tl.int32 for dtype in types):
            raise NotImplementedError("Inline PTX is emulated only on int32 values, one at a time.")
        results = ptx_interpreter.execute(text, [value.data.view(np.uint32) for value in inputs], len(types))
        return SimpleNamespace(get_result=lambda index: TensorHandle(results[index].view(np.int32), tl.int32))


def _span(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0
