"""An archive that fails its checksum is refused, whoever reads it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

from support.model_files import NET, folder, write  # noqa: F401
from torch2tfl.cli import main

WEIGHT = torch.arange(12.0).reshape(4, 3)
STATE = {"fc.weight": WEIGHT, "fc.bias": torch.ones(4)}
LOADS = "def get_model(): (net := Net()).load_state_dict(torch.load({})); return net, (torch.ones(2, 3),)"


def convert(*words):
    return CliRunner().invoke(main, ["convert", *words, "out.tflite", "--no-verify"], catch_exceptions=False)


def checkpoint():
    torch.save(STATE, "data.pt")
    return "data.pt", write(NET), "--input", "2x3", "--weights", "data.pt"


def checkpoint_that_the_model_loads():
    torch.save(STATE, "data.pt")
    return "data.pt", write(NET, LOADS.format("'data.pt'"))


def checkpoint_that_the_model_opens():
    torch.save(STATE, "data.pt")
    return "data.pt", write(NET, LOADS.format("open('data.pt', 'rb')"))


def program():
    layer = nn.Linear(3, 4)
    layer.weight.data = WEIGHT
    torch.export.save(torch.export.export(layer, (torch.ones(2, 3),)), "data.pt2")
    return "data.pt2", "data.pt2"


def calibration():
    np.savez("data.npz", x=WEIGHT.numpy())
    return "data.npz", write(NET), "--input", "2x3", "--quantize", "int8", "--calibration", "data.npz"


@pytest.mark.parametrize(
    "make", [checkpoint, checkpoint_that_the_model_loads, checkpoint_that_the_model_opens, program, calibration]
)
def test_one_wrong_bit_is_refused(make):
    name, *words = make()
    assert convert(*words).exit_code == 0
    data = bytearray(Path(name).read_bytes())
    data[data.index(WEIGHT.numpy().tobytes()) + 9] ^= 1
    Path(name).write_bytes(data)
    result = convert(*words)
    assert result.exit_code == 1 and f"{name} is damaged" in result.stderr and "checksum" in result.stderr


def test_checkpoints_without_checksums_are_taken():
    _, *words = checkpoint()
    torch.save(STATE, "data.pt", _use_new_zipfile_serialization=False)
    assert convert(*words).exit_code == 0
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(STATE, "data.pt")
    assert convert(*words).exit_code == 0
