"""Running a file in LiteRT against its source in PyTorch. `judge.py` leads; importing this package loads no torch."""

from torch2tfl.verify.report import OutputReport, Report, Settings

__all__ = ["OutputReport", "Report", "Settings"]
