"""Runs packing jobs on all cores, within a memory bound, with a progress bar if they take a while."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from qcompile import _torch

PATIENCE_SECONDS = 2.0
WAVE_WEIGHTS = 1 << 25
"""Jobs that run together hold at most this many weights, and need about two spare bytes for each."""


class Job(NamedTuple):
    run: Callable[[], None]
    size: int
    """How many weights it works on."""
    is_on_cpu: bool

    @classmethod
    def on(cls, run: Callable[[], None], weights: Sequence[Tensor]) -> "Job":
        return cls(run, sum(map(Tensor.numel, weights)), weights[0].is_cpu)


def run_all(jobs: Sequence[Job]) -> None:
    start, done, progress = time.monotonic(), 0, _completed_sizes(jobs)
    for size in progress:
        done += size
        if time.monotonic() - start >= PATIENCE_SECONDS and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            with Progress(console=Console(stderr=True), transient=True) as bar:
                task = bar.add_task(
                    "qcompile: packing weights", total=sum(job.size for job in jobs), completed=done
                )
                for size in progress:
                    bar.advance(task, size)


def _completed_sizes(jobs: Sequence[Job]) -> Iterator[int]:
    """Small jobs get a core each. Split among cores, their many short ops would stall at any busy one."""
    with ThreadPoolExecutor(torch.get_num_threads(), initializer=_torch.use_one_core_in_this_thread) as pool:
        for wave in _waves(jobs):
            # On a GPU the work has to stay in this thread's stream.
            if wave[0].size > WAVE_WEIGHTS or not all(job.is_on_cpu for job in wave):
                yield from map(_run, wave)
            else:
                yield from pool.map(_run, wave)


def _waves(jobs: Sequence[Job]) -> list[list[Job]]:
    waves: list[list[Job]] = []
    room = 0
    for job in jobs:
        if not waves or job.size > room:
            waves.append([])
            room = WAVE_WEIGHTS
        waves[-1].append(job)
        room -= job.size
    return waves


def _run(job: Job) -> int:
    job.run()
    return job.size
