"""Chooses a spec's kernels by M at run time, so that one graph serves every M."""

import threading
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch

from qcompile.gemm import GemmSpec, spec_for
from qcompile.kernels.triton import launch, offline, selfcheck, tiles
from qcompile.kernels.triton.arithmetic import Arithmetic
from qcompile.kernels.triton.devices import EMULATED, Gpu, gpu_at

_REMEMBERED_SIZES = 256


class Dispatcher:
    """Called with x, the packed tensors, the operands and the outputs, all contiguous, and then with M.

    A family's kernels are checked and compiled when an M first needs them.
    """

    def __init__(self, spec: GemmSpec, gpu: Gpu, device: torch.device) -> None:
        self.arithmetic, self._device = Arithmetic(spec, gpu), device
        self._is_emulated = device.type == "cpu"
        self._launcher = launch.launcher_for(gpu, device)
        first_operand = 1 + len(self.arithmetic.layout.dtypes)
        self._from_the_model = 0, *range(first_operand, first_operand + len(spec.operands))
        self._plans: dict[tiles.Family, launch.Plan] = {}
        self._started: set[tiles.Family] = set()
        self._lock = threading.Lock()
        self._bound = lru_cache(_REMEMBERED_SIZES)(self._bind)
        self.kernel_names: list[str] = []
        """Of the kernels that have been needed so far."""
        self.companions: set[Dispatcher] = set()
        """Those that some graph calls with the same M. When one meets a new family, all are about to."""

    def __call__(self, *arguments: Any) -> None:
        *tensors, m = arguments
        for index in self._from_the_model:
            tensors[index] = launch.aligned(tensors[index])
        if m:
            self._bound(m)(*tensors)

    def start_building(self, m: int) -> None:
        spec, gpu = self.arithmetic.spec, self.arithmetic.gpu
        family = tiles.family_for(self.arithmetic, m)
        if family not in self._started:
            self._started.add(family)
            trial = [] if self._is_emulated else selfcheck.kernels_to_try(spec, gpu, family)
            kernels = [*trial, *launch.plan_for(spec, gpu, family).kernels]
            offline.start_building(kernels, gpu, None if self._is_emulated else self._device)

    def plan(self, m: int) -> launch.Plan:
        spec, gpu = self.arithmetic.spec, self.arithmetic.gpu
        family = tiles.family_for(self.arithmetic, m)
        with self._lock:
            if family not in self._plans:
                for dispatcher in (self, *self.companions):
                    dispatcher.start_building(m)
                inline_ptx = self._is_emulated or selfcheck.may_use_inline_ptx(
                    spec, gpu, family, self._device, self._launcher
                )
                self._plans[family] = launch.plan_for(spec, gpu, family, inline_ptx)
                note = "" if inline_ptx else " (without inline PTX, which failed its self-check)"
                self.kernel_names += [kernel.name + note for kernel in self._plans[family].kernels]
        return self._plans[family]

    def _bind(self, m: int) -> Callable[..., None]:
        return launch.bind(self.plan(m), m, self._launcher)


@cache
def dispatcher_for(key: str, device: str, emulate: str | None) -> Dispatcher:
    gpu = EMULATED[emulate] if emulate else gpu_at(torch.device(device))
    return Dispatcher(spec_for(key), gpu, torch.device(device))
