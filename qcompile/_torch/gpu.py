"""Takes Inductor through its Triton path on a machine with no GPU, for tests of the generated kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from triton.backends.compiler import GPUTarget


@contextmanager
def pretended_gpu(model: str, capability: int, multiprocessors: int, shared_memory: int) -> Iterator[Any]:
    """Torch and Triton see this GPU. Yields the wrappers that Inductor goes on to generate."""
    properties = SimpleNamespace(
        name=model,
        gcnArchName=model,
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=multiprocessors,
        shared_memory_per_block_optin=shared_memory,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
    )
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    wrappers: list[str] = []

    with ExitStack() as undo:
        for patch in (
            mock.patch.object(triton.runtime.driver, "_active", driver),
            mock.patch("torch.cuda.get_device_properties", lambda device=None: properties),
            mock.patch("torch.cuda.current_device", lambda: 0),
            mock.patch.object(CudaInterface, "get_device_properties", lambda device=None: properties),
            mock.patch.object(CudaInterface.Worker, "get_device_properties", lambda device=None: properties),
            mock.patch.object(CudaInterface, "is_bf16_supported", lambda **_: True),
            mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
            mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", lambda: None),
            mock.patch.object(GraphLowering, "save_output_code", wrappers.append),
            torch._inductor.config.patch(
                fx_graph_cache=False, compile_threads=1, use_static_cuda_launcher=False
            ),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            undo.enter_context(patch)
        undo.callback(DeviceProperties.create.cache_clear)
        yield wrappers


def compile_on_fake_tensors(
    function: Callable[..., Any], tensors: Sequence[torch.Tensor], device: str
) -> None:
    """Inside `pretended_gpu`: compiles for tensors like these on `device`, with the first's rows symbolic."""
    shapes = ShapeEnv()
    hint = len(tensors[0])
    source = torch._dynamo.source.ConstantSource("rows")
    rows = shapes.create_symintnode(shapes.create_symbol(hint, source, DimDynamic.DYNAMIC), hint=hint)
    with FakeTensorMode(shape_env=shapes), torch.no_grad():
        sizes = [(rows, *tensors[0].shape[1:]), *(tensor.shape for tensor in tensors[1:])]
        fakes = [
            torch.empty(size, dtype=t.dtype, device=device) for size, t in zip(sizes, tensors, strict=True)
        ]
        compile_fx(make_fx(function)(*fakes), fakes)
