"""Inductor: compiling a graph, building C++ in its code cache, and calling that from its wrapper."""

import importlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._inductor import config, ir, list_mode_options, lowering
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CppPythonBindingsCodeCache, write
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_compat import triton_key
from torch._inductor.virtualized import V
from torch.fx import GraphModule

from qcompile._torch.shortcut import Shortcut, finished_graphs

_IS_OLD = torch.__version__ < "2.14"


def setting_names() -> Collection[str]:
    return config.get_config_copy().keys()


def settings_of_mode(mode: str) -> dict[str, Any]:
    return dict(list_mode_options(mode))


def compile_module(module: GraphModule, inputs: Sequence[Any], settings: Mapping[str, Any], tag: str) -> Any:
    """Compiles for inference. Inductor's caches know nothing of our lowering, so `tag` has to cover it."""
    from torch._inductor.compile_fx import compile_fx

    if _IS_OLD and settings.get("cpp_wrapper", config.cpp_wrapper):
        raise ValueError("Before torch 2.14, cpp_wrapper cannot call qcompile's kernels; drop that setting.")
    compiler: Any = torch.compiler.config
    with (
        torch.no_grad(),
        compiler.patch(cache_key_tag=compiler.cache_key_tag + tag),
        finished_graphs() as graphs,
        _declaring_before_checking() if _IS_OLD else nullcontext(),
    ):
        compiled: Any = compile_fx(module, inputs, config_patches=dict(settings))
    if (
        len(graphs) == 1
        and set(graphs[0].device_types) == {"cpu"}
        and not torch._C._is_any_autocast_enabled()
    ):
        return Shortcut(compiled, graphs[0])
    return compiled


def _declaring_before_checking() -> AbstractContextManager[Any]:
    """Old Inductor checks an index above the line that defines it, as in transformers' attention masks."""
    from torch._inductor.codegen.cpp import CppKernel, cexpr

    check_bounds = CppKernel.check_bounds

    def check_in_order(kernel: Any, index: Any, *bounds: Any, **named: Any) -> None:
        is_defined = kernel.cse.try_get(cexpr(kernel.rename_indexing(index))) is not None
        with mock.patch.object(kernel, "loads", kernel.compute if is_defined else kernel.loads):
            check_bounds(kernel, index, *bounds, **named)

    return mock.patch.object(CppKernel, "check_bounds", check_in_order)


@contextmanager
def capturing_output_code(codes: list[str]) -> Iterator[None]:
    """Inductor reports its code to this hook on a cache hit too."""
    previous, GraphLowering.save_output_code = GraphLowering.save_output_code, codes.append
    try:
        yield
    finally:
        GraphLowering.save_output_code = previous


@cache
def _code_cache(headers: tuple[str, ...]) -> type[CppPythonBindingsCodeCache]:
    """Precompiles the headers that a kernel spends two thirds of its build on, rather than all of ATen."""

    class CodeCache(CppPythonBindingsCodeCache):
        @classmethod
        def _get_uncompiled_header(cls, device: str) -> str:
            includes = "".join(f"#include <{name}>\n" for name in ("Python.h", "sstream", "omp.h", *headers))
            return write(f"#define PY_SSIZE_T_CLEAN\n{includes}", "h")[1]

    return CodeCache


def build_cpp(
    code: str, types: Sequence[str], flags: Sequence[str], headers: tuple[str, ...]
) -> Callable[[], Callable[..., None]]:
    """Starts to build the function `kernel` of `code`. The cache is keyed on the code and all the flags."""
    try:
        return _code_cache(headers).load_pybinding_async(
            types, code, submit_fn=AsyncCompile.submit, extra_flags=flags
        )
    except InvalidCxxCompiler as error:
        raise RuntimeError(
            "qcompile builds its CPU kernels with a C++ compiler and found none: "
            "install g++ or clang++, or name one in the CXX environment variable."
        ) from error


def warm_up_cpp_toolchain(flags: Sequence[str], headers: tuple[str, ...]) -> None:
    """In the background, probes the CPU, precompiles Inductor's headers and ours, and hashes Triton."""
    # An import gives up the GIL at every file, and would take seconds in a thread beside Dynamo.
    importlib.import_module("torch.utils.cpp_extension")

    def build_headers() -> None:
        CppPythonBindingsCodeCache.load_pybinding_async([], "")
        _code_cache(headers).load_pybinding_async([], "", extra_flags=flags)

    # Inductor's cache keys cover Triton's library, which takes almost half a second to hash.
    for step in (build_headers, triton_key):
        threading.Thread(target=_quietly, args=[step], name="qcompile warm-up").start()


def in_background(step: Callable[[], object]) -> None:
    """In the threads that build Inductor's own kernels, of which `compile_threads` sets the number."""
    AsyncCompile.submit(partial(_quietly, step))


def _quietly(step: Callable[[], object]) -> None:
    """Whatever fails here fails again, and is reported, where it is needed."""
    with suppress(Exception):
        step()


class DirectCall(NamedTuple):
    """The call `name(*inputs, *outputs, *sizes)`, where `name = loader(*loader_arguments)` at import."""

    name: str
    loader: Callable[..., Callable[..., None]]
    loader_arguments: tuple[str | None, ...]
    inputs: list[Any]
    """As `contiguous` or `with_contiguous_rows` gives them."""
    outputs: list[tuple[tuple[Any, ...], torch.dtype]]
    sizes: list[Any]


def contiguous(tensor: Any) -> Any:
    return ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(tensor))


def with_contiguous_rows(tensor: Any) -> Any:
    """The tensor in memory, with settled strides. It is copied only if its last dimension has gaps."""
    tensor = ir.ExternKernel.realize_input(tensor)
    ir.as_storage_and_layout(tensor, freeze=True)
    return tensor if tensor.get_size()[-1] == 1 or tensor.get_stride()[-1] == 1 else contiguous(tensor)


def lowers_to_direct_call(op: Any) -> Callable[[Callable[..., DirectCall]], None]:
    """Has Inductor call a kernel on buffers of its own, with no dispatcher in between."""

    def register(describe: Callable[..., DirectCall]) -> None:
        through_dispatcher = lowering.fallback_handler(op, add_to_fallback_set=False)

        @lowering.register_lowering(op, type_promotion_kind=None)
        def lower(*arguments: Any) -> Any:
            if V.graph.cpp_wrapper:
                return through_dispatcher(*arguments)
            call = describe(*arguments)
            device = call.inputs[0].get_device()
            outputs = [
                lowering.empty_strided(size, None, dtype=dtype, device=device) for size, dtype in call.outputs
            ]
            _DirectCallKernel(call, outputs)
            return outputs

        # Our lowering picks the input layouts; by default Inductor would first restore the eager ones.
        lowering.add_layout_constraint(op, None)  # type: ignore[arg-type]

    return register


class _DirectCallKernel(ir.ExternKernel):
    """Fills its outputs as mutations, which is how Inductor runs user-written Triton kernels too."""

    def __init__(self, call: DirectCall, outputs: list[Any]) -> None:
        buffers = self.unwrap_storage([*call.inputs, *map(self.realize_input, outputs)])
        nothing = ir.NoneLayout(device=outputs[0].get_device())
        super().__init__(None, nothing, buffers, tuple(call.sizes))
        self.call = call._replace(inputs=[], outputs=[])
        self.mutation_outputs = [ir.MutationOutput(nothing, output, self) for output in outputs]
        V.graph.register_operation(self)

    def get_outputs(self) -> list[ir.Buffer]:
        return list(self.mutation_outputs)

    def should_allocate(self) -> bool:
        return False

    def get_unbacked_symbol_defs(self) -> Any:
        return ir.OrderedSet()

    def codegen(self, wrapper: Any) -> None:
        name, loader = self.call.name, self.call.loader
        if name not in wrapper.src_to_kernel:
            wrapper.src_to_kernel[name] = name
            wrapper.add_import_once(f"from {loader.__module__} import {loader.__name__}")
            wrapper.define_kernel(name, f"{loader.__name__}{self.call.loader_arguments!r}", gpu=False)
        wrapper.writeline(f"{name}({', '.join(self.codegen_args())})")
