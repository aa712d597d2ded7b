"""A torch.compile backend that runs unmodified models on generated int4, int8 and fp8 kernels."""

import importlib
from types import ModuleType

from qcompile.calibration import calibrate
from qcompile.checkpoints.directories import load, save
from qcompile.checkpoints.release import release
from qcompile.reporting import report
from qcompile.weights.store import refresh

__all__ = ["calibrate", "load", "refresh", "release", "report", "save"]


def __getattr__(name: str) -> ModuleType:
    """`qcompile.hf` needs transformers, so it is imported when it is first used."""
    if name != "hf":
        raise AttributeError(f"module 'qcompile' has no attribute {name!r}")
    return importlib.import_module("qcompile.hf")
