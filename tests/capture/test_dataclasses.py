"""Dataclasses that are not registered with PyTorch, in and out."""

import dataclasses
import enum

import pytest
import torch
from torch.export import Dim
from torch.utils._pytree import SUPPORTED_NODES

import torch2tfl
from support.converting import Apply


class Mode(enum.Enum):
    SUM = 1
    PRODUCT = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    left: torch.Tensor
    right: torch.Tensor | None = None


@dataclasses.dataclass
class Batch:
    pairs: list[Pair]
    weight: torch.Tensor
    mode: Mode = Mode.SUM
    scale: float = 2.0

    def __post_init__(self):
        self.weight = self.weight + 1
        self.doubled = self.weight * 2

    def first(self):
        return self.pairs[0].left


@dataclasses.dataclass(kw_only=True)
class Result:
    pair: Pair
    extras: dict
    label: str = "done"
    loss: torch.Tensor | None = None


def combine(batch):
    assert isinstance(batch, Batch) and batch.pairs[0].right is None and batch.mode is Mode.SUM
    y = batch.first() * batch.weight + batch.pairs[1].right * batch.scale
    return Result(pair=Pair(y), extras={"more": dataclasses.replace(batch.pairs[1], left=batch.doubled - y)})


def batch_of(rows=2, **settings):
    a, b, c = torch.randn(3, rows, 4)
    return Batch([Pair(a), Pair(b, c)], torch.randn(4), **settings)


def test_nested_dataclasses_in_and_out(tmp_path):
    model, batch = torch2tfl.convert(Apply(combine), batch_of()), batch_of()
    got, want = model(batch), combine(batch)
    assert (type(got), type(got.pair), got.label, got.loss, got.pair.right) == (Result, Pair, "done", None, None)
    torch.testing.assert_close(got.pair.left, want.pair.left)
    torch.testing.assert_close(got.extras["more"].left, want.extras["more"].left)
    assert not {Pair, Batch, Result} & SUPPORTED_NODES.keys()
    with pytest.raises(torch2tfl.ConversionError, match="mode"):
        model(batch_of(mode=Mode.PRODUCT))

    model.save(tmp_path / "model.tflite")
    torch.testing.assert_close(torch2tfl.load(tmp_path / "model.tflite")(batch).pair.left, want.pair.left)


def test_dynamic_sizes_and_calibration_by_field():
    module, rows = Apply(lambda x: Pair(x.left + x.right)), {0: Dim("rows", max=64)}
    samples = [Pair(*torch.randn(2, 3, 4)) for _ in range(8)]
    model = torch2tfl.convert(module, samples[0], dynamic_shapes={"x": {"left": rows, "right": rows}})
    pair = Pair(*torch.randn(2, 7, 4))
    torch.testing.assert_close(model(pair).left, pair.left + pair.right)
    assert torch2tfl.verify(module, model)
    model = torch2tfl.convert(module, samples[0], quantize="int8", calibration=samples)
    torch.testing.assert_close(model(samples[1]).left, module(samples[1]).left, atol=0.1, rtol=0)
