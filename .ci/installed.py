"""Uses the installed wheel as a user would. The argument is the checkout, which must play no part."""

import importlib.util
import sys
import tempfile
from pathlib import Path

import torch

model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256))
x = torch.randn(4, 256)
with tempfile.TemporaryDirectory() as dump:
    for options in ({"dump": dump}, {"emulate": "sm_90"}):
        error = (torch.compile(model, backend="qcompile", options=options)(x) - model(x)).abs().max()
        assert 0 < error < 0.02, error
    assert (Path(dump) / "000" / "index.html").exists()

qcompile = sys.modules["qcompile"]
assert all(layer.kernels for layer in qcompile.report(model).layers)
assert not Path(qcompile.__file__).is_relative_to(sys.argv[1])
assert importlib.util.find_spec("patterns") is None
print("The installed wheel works.")
