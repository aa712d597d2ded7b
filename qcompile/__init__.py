"""A torch.compile backend that runs unmodified models on generated int4, int8 and fp8 kernels."""

from qcompile.calibration import calibrate
from qcompile.reporting import report
from qcompile.weights.store import refresh

__all__ = ["calibrate", "refresh", "report"]
