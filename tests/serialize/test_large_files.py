"""Constants outside the flatbuffer. A lowered limit gives small files that layout."""

import pytest
import tflite
import torch
from torch import nn

import torch2tfl
from torch2tfl.fileformat.reader import read_file
from torch2tfl.serialize import buffers

MARK = "buffer_location"


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.first, self.second = nn.Embedding(300, 64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.register_buffer("total", torch.ones(64))

    def forward(self, ids):
        self.total += 1
        return self.second(self.first(self.table(ids)).tanh()) + self.total


class Twins(nn.Module):
    """Equal weights in different memory."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Linear(600, 600, bias=False) for _ in range(2))
        self.second.load_state_dict(self.first.state_dict())

    def forward(self, x):
        return self.second(self.first(x).tanh())


def written(model, path):
    model.save(path)
    return read_file(path)


@pytest.mark.parametrize("mode", [None, "fp16", "dynamic-int8", "dynamic-int4"])
def test_a_file_beyond_the_limit_loads_runs_and_verifies(mode, monkeypatch, tmp_path):
    module, ids, path = Counting(), torch.tensor([[0, 7, 299]]), tmp_path / "large.tflite"
    small = torch2tfl.convert(module, ids, quantize=mode, verify=False)
    monkeypatch.setattr(buffers, "LARGEST_FLATBUFFER", 1000)
    file = written(torch2tfl.convert(module, ids, quantize=mode, verify=False), path)
    assert bytes(file.metadata[MARK]) == b"outside flatbuffers"
    root = tflite.Model.GetRootAs(path.read_bytes())
    places = [root.Buffers(x.buffer) for graph in file.subgraphs for x in graph.tensors if x.constant]
    assert places
    assert all(one.Offset() > 1 and one.Offset() % 16 == 0 and not one.DataLength() for one in places)
    loaded = torch2tfl.load(path)
    for _ in range(2):
        assert torch.equal(loaded(ids=ids), small(ids))
    assert torch2tfl.verify(module, torch2tfl.load(path), ids)


def test_equal_constants_are_stored_once_outside(monkeypatch, tmp_path):
    monkeypatch.setattr(buffers, "LARGEST_FLATBUFFER", 1000)
    file = written(torch2tfl.convert(Twins(), torch.randn(1, 600)), tmp_path / "twins.tflite")
    assert MARK in file.metadata
    assert file.size < 1.1 * 4 * 600**2


def test_constants_that_differ_in_one_element_are_kept_apart():
    module = Twins()
    module.second.weight.data[599, 598] += 1
    assert len(bytes(torch2tfl.convert(module, torch.randn(1, 600)))) > 2 * 4 * 600**2


def test_a_file_that_fits_once_its_twins_are_merged_keeps_its_bytes(monkeypatch):
    module, x = Twins(), torch.randn(1, 600)
    plain = bytes(torch2tfl.convert(module, x, verify=False))
    monkeypatch.setattr(buffers, "LARGEST_FLATBUFFER", len(plain) - buffers.OVERREAD)
    assert bytes(torch2tfl.convert(module, x, verify=False)) == plain
    monkeypatch.setattr(buffers, "LARGEST_FLATBUFFER", len(plain) - buffers.OVERREAD - 1)
    assert MARK.encode() in bytes(torch2tfl.convert(module, x, verify=False))


def huge_linear(rows, columns):
    """Each row starts one element after the last, so they all differ and take no memory."""
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(torch.randn(rows + columns).as_strided((rows, columns), (1, 1)), requires_grad=False)
    return layer


def test_a_tensor_that_kernels_cannot_count_is_refused():
    with pytest.raises(torch2tfl.ConversionError, match="weight has 2,147,483,648 elements"):
        torch2tfl.convert(huge_linear(2**16, 2**15), torch.randn(1, 2**15), verify=False)


@pytest.mark.parametrize(("mode", "rows", "tolerance"), [(None, 9 * 8192, 1e-5), ("dynamic-int8", 33 * 8192, 0.03)])
def test_a_file_over_2_gb_runs(mode, rows, tolerance, request):
    if not request.config.getoption("--exhaustive"):
        pytest.skip("writes over 2 GB")
    layer, x = huge_linear(rows, 8192), torch.randn(1, 8192)
    model = torch2tfl.convert(layer, x, quantize=mode, verify=False)
    assert model._file.path.stat().st_size > 2**31
    want = torch.cat([x @ part.contiguous().T for part in layer.weight.split(1024)], 1)
    assert (model(x) - want).abs().max() < tolerance * want.abs().max()
