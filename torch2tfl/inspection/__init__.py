"""The `inspect` command: what any `.tflite` file holds, costs and needs. Nothing here loads torch."""

from torch2tfl.inspection.description import describe
from torch2tfl.inspection.printing import print_description

__all__ = ["describe", "print_description"]
