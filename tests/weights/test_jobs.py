import io
import os
import sys
import threading

import pytest
import torch

from qcompile.weights import jobs
from tests.support import output_of, start_python


@pytest.mark.parametrize(
    ("terminal", "patience", "shown"), [(True, 0, True), (False, 0, False), (True, 1e9, False)]
)
def test_progress_shows_on_a_terminal_after_a_while(terminal, patience, shown, monkeypatch):
    screen, done = io.StringIO(), []
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(jobs, "PATIENCE_SECONDS", patience)
    jobs.run_all([jobs.Job.on(lambda: done.append(1), [torch.empty(5)])] * 3)
    assert len(done) == 3 and ("packing" in screen.getvalue()) == shown


def test_small_jobs_run_side_by_side_and_leave_the_thread_count_alone():
    threads, counts = torch.get_num_threads(), []
    together = threading.Barrier(threads, timeout=60)
    job = jobs.Job.on(lambda: (together.wait(), counts.append(torch.get_num_threads())), [torch.empty(5)])
    jobs.run_all([job] * threads)
    assert counts == [1] * threads and torch.get_num_threads() == threads


PEAK_MEMORY = """
import re, torch
from pathlib import Path
from qcompile.kernels import target_for
from qcompile.recipes import resolve
from qcompile.weights import store

def status(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

weights = [torch.ones(8192, 4608, dtype=torch.bfloat16) for _ in range(6)]
form = resolve({}, is_gpu=False, has_fp8=True), target_for(torch.device("cpu"), None)
pairs = [[store.Member("", weight, False) for weight in weights[i : i + 2]] for i in (0, 2, 4)]
before = status("VmRSS")
packed = store.packed([store.Request(pair, *form) for pair in pairs], holder=0)
print((status("VmHWM") - before - sum(t.nbytes for pack in packed for t in pack.tensors)) / weights[0].nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_packing_needs_about_twice_the_largest_layer():
    assert float(output_of(start_python(PEAK_MEMORY, os.environ)).split()[-1]) < 2.5
