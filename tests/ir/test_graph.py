"""Graphs as text, and the packages that load without torch."""

import subprocess
import sys

import torch

from torch2tfl.ir import Builder, Constant, Encoding, Graph, Value
from torch2tfl.ops import tfl


def test_a_graph_prints_with_its_types_and_encodings():
    x = Value([2, 8], torch.float32)
    with Builder() as builder:
        y = tfl.fully_connected(tfl.mul(x, 2.0), Constant.of(torch.ones(3, 8), "dense.weight"), activation="RELU")
        z = tfl.reshape(tfl.quantize(y, encoding=Encoding("int8", 0.5, -3)), shape=[6])
    assert str(Graph([x], builder.nodes, [z])).split("\n  ") == [
        "graph(%0: float32[2, 8])",
        "%1: float32[2, 8] = mul(%0, 2.0)",
        "%2: float32[2, 3] = fully_connected(%1, dense.weight: float32[3, 8], None, activation=RELU)",
        "%3: int8<0.5, -3>[2, 3] = quantize(%2)",
        "%4: int8<0.5, -3>[6] = reshape(%3, shape=[6])",
        "return %4",
    ]


def test_the_lower_layers_and_the_tables_load_without_torch():
    packages = ", ".join(f"torch2tfl.{name}" for name in ("ir", "fileformat", "ops.tfl", "targets", "inspection"))
    assert not subprocess.run(
        [sys.executable, "-c", f"import sys, {packages}; sys.exit('torch' in sys.modules)"]
    ).returncode
