"""The only package that uses private torch APIs, so that a new torch release has one place to break."""

import ctypes
import gc
import mmap
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor


def may_use_amx() -> bool:
    """Asks the operating system, without whose leave the first tile instruction would kill the process."""
    return torch.cpu._init_amx()


def lacks_cpu_products(dtype: torch.dtype) -> bool:
    """Whether oneDNN, to which torch leaves its 16-bit products, has none for this CPU."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    has_onednn = torch.backends.mkldnn.is_available()
    return bool(name and has_onednn) and not getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def use_one_core_in_this_thread() -> None:
    """Unlike `torch.set_num_threads`, it leaves other threads alone."""
    torch.get_num_threads()  # torch sets a new thread's count on first use, which would undo ours
    with suppress(AttributeError):  # a build of torch with no OpenMP in sight
        ctypes.CDLL(None).omp_set_num_threads(1)


def trim_heap() -> None:
    """Frees what only cycles hold, and has the allocators hand it all back to the system."""
    gc.collect()
    with suppress(AttributeError):  # a C library other than GNU's
        ctypes.CDLL(None).malloc_trim(0)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def drop_pages(tensor: Tensor) -> None:
    """For a tensor in a file mapping that nobody has written to. Reading it again would read the file."""
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    start += -start % mmap.PAGESIZE
    if (tensor.is_contiguous() or tensor.t().is_contiguous()) and (
        length := (end - start) // mmap.PAGESIZE * mmap.PAGESIZE
    ) > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


storage_id = torch._C._storage_id  # type: ignore[attr-defined]
is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def mark_copy_on_write(tensor: Tensor) -> bool:
    """Fails for memory that torch's allocator does not own. The clone dies at once, so no write copies."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def move_to_own_memory(tensor: Tensor) -> None:
    storage = tensor.untyped_storage()
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(storage.clone())  # keeps other views of the storage attached
    else:
        # At the same offset, which a trace may have seen already.
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = _like(tensor, storage.clone())


def borrow(tensor: Tensor) -> Tensor:
    """The same memory under another storage, so that reading it leaves the copy-on-write mark alone.

    It does not keep the memory alive.
    """
    address, size = torch._C._data_address(tensor), tensor.untyped_storage().nbytes()  # type: ignore[attr-defined]
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, size)
    with torch.inference_mode(False):
        return _like(tensor, storage)


def _like(tensor: Tensor, storage: Any) -> Tensor:
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def version_counter(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def trace_artifact(name: str, text: Callable[[], str]) -> None:
    """Adds text to the `TORCH_TRACE` log that tlparse shows. Without such a log, `text` is not called."""
    torch._logging.trace_structured("artifact", lambda: {"name": name, "encoding": "string"}, payload_fn=text)


def is_registered_op(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def writes_arguments(target: Any) -> bool:
    """Whether a registered op's schema says so. Of an ATen op with overloads, its name does."""
    if isinstance(target, torch._ops.OpOverloadPacket) and not str(target).startswith("aten."):
        return any(writes_arguments(getattr(target, overload)) for overload in target.overloads())
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable
