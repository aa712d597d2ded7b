import sys

import pytest

from benchmarks.memory import status
from qcompile.kernels.cpp.memory import empty_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_tensor_gives_its_pages_back_and_leaves_its_neighbours():
    first, large, last = (empty_bytes(size).fill_(7) for size in (5, 60_000_001, 4097))
    before = status("VmRSS")
    del large
    assert before - status("VmRSS") > 50e6 and (first == 7).all() and (last == 7).all()
