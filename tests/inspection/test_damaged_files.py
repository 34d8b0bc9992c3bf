"""Seeded mutations of our own files, through the whole command. Each must give a description or a refusal."""

import json
import random
import struct

import numpy as np
import pytest
import torch
from torch import nn

import torch2tfl
from support.made_files import code, model_bytes, schema
from torch2tfl import ConversionError
from torch2tfl.inspection.description import describe
from torch2tfl.report import print_description

NUMBERS = [0, 1, -1, 2, 3, 4, 8, 127, 255, 2**15, 2**16, 2**31 - 1, -(2**31)]


def with_bytes_changed(content, rng):
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(data) // 4) * 4
        match rng.randrange(4):
            case 0:
                data[at + rng.randrange(4)] ^= 1 << rng.randrange(8)
            case 1:
                struct.pack_into("<i", data, at, rng.choice(NUMBERS))
            case 2:
                struct.pack_into("<I", data, at, (struct.unpack_from("<I", data, at)[0] + rng.randint(-8, 8)) % 2**32)
            case 3:
                data[at : at + 4] = rng.randbytes(4)
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


def with_sense_lost(content, rng):
    """Still well formed, so that it gets past the reader to the rules."""
    model = schema.ModelT.InitFromPackedBuf(content)
    for _ in range(rng.choice([1, 2, 4])):
        graph = rng.choice([graph for graph in model.subgraphs if graph.operators])
        op, x = rng.choice(graph.operators), rng.choice(graph.tensors)
        indices = rng.choices(range(-1, len(graph.tensors)), k=rng.randrange(5))
        match rng.randrange(10):
            case 0:
                op.inputs = rng.choice([indices, list(op.inputs)[:-1]])
            case 1:
                op.outputs = indices
            case 2 | 3:
                op.opcodeIndex = len(model.operatorCodes)
                model.operatorCodes.append(code(rng.randrange(215)))
            case 4:
                other = rng.choice(graph.operators)
                op.builtinOptionsType, op.builtinOptions = other.builtinOptionsType, other.builtinOptions
            case 5:
                x.shape = rng.choices([0, 1, 1, 2, 3, 2**20], k=rng.randrange(8))
            case 6:
                x.type = rng.randrange(25)
            case 7:
                x.buffer = rng.choice([0, rng.randrange(len(model.buffers))])
            case 8:
                x.quantization = schema.QuantizationParametersT()
                x.quantization.scale = rng.choices([0.0, -1.0, 0.5, np.inf, np.nan], k=rng.randrange(3))
            case 9 if numbers := [k for k, v in vars(op.builtinOptions or op).items() if type(v) is int]:
                setattr(op.builtinOptions or op, rng.choice(numbers), rng.choice([0, 1, 2, 100]))
    return model_bytes(model)


def is_described(path, content):
    path.unlink(missing_ok=True)  # the last one may still be mapped
    path.write_bytes(content)
    try:
        description = describe(path, graph=True)
    except ConversionError:
        return False
    json.dumps(description.to_dict(), allow_nan=False)
    print_description(description, verbose=len(content) % 8 == 0)
    return True


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.embedding, self.gru = nn.Embedding(4, 2), nn.GRU(2, 2)

    def forward(self, ids):
        self.total.add_(1)
        return self.gru(self.embedding(ids))[0].softmax(-1) * self.total


@pytest.fixture(scope="module")
def originals():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 2, 2), nn.Conv2d(2, 2, 1, groups=2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2, 2)
    cnn, x = nn.Sequential(*layers).eval(), torch.randn(2, 2, 3, 3)
    models = [
        torch2tfl.convert(cnn, x, dynamic_shapes=[{0: torch.export.Dim("n")}], channels_last=True, verify=False),
        torch2tfl.convert(cnn, x, quantize="int8", calibration=[(x,)], verify=False),
        torch2tfl.convert(Recurrent().eval(), torch.ones(70, 1, dtype=torch.int64), verify=False),
    ]
    return [*map(bytes, models)]


@pytest.mark.parametrize(("mutate", "count"), [(with_bytes_changed, 400), (with_sense_lost, 200)])
def test_mutations(originals, tmp_path, capsys, pytestconfig, mutate, count):
    described = []
    for seed in range(count * (25 if pytestconfig.getoption("--exhaustive") else 1)):
        content = mutate(originals[seed % len(originals)], random.Random(seed))
        described.append(is_described(tmp_path / "m.tflite", content))
        assert capsys.readouterr().out.replace("\n", "").isprintable(), seed
    assert 0.1 < np.mean(described) < 0.95
