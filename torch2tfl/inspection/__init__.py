"""Describing any `.tflite` file: what it holds, costs and needs. Nothing here loads torch."""

from torch2tfl.inspection.description import describe, verdicts_on
