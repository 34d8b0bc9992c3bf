"""Packed sequences, whose lengths are an input of the file."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils import rnn

import torch2tfl
from support.converting import Function, assert_converts
from torch2tfl.verification import inputs

SORTED, UNSORTED = ([7, 4, 2], [7, 7, 7], [5, 1, 1]), ([4, 7, 2], [1, 3, 3], [7, 1, 7])


def check(function, lengths=UNSORTED, steps=7):
    first, *others = [(torch.randn(3, steps, 4), torch.tensor(one)) for one in lengths]
    return assert_converts(function, *first, also=others)


def pack(x, lengths, is_sorted=False):
    return rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=is_sorted)


@pytest.mark.parametrize(
    ("make", "is_sorted", "total"),
    [
        (lambda: nn.LSTM(4, 5, 2, bidirectional=True, dropout=0.5), False, 7),
        (lambda: nn.LSTM(4, 5, proj_size=3, bias=False), True, None),
        (lambda: nn.GRU(4, 5, 2, bidirectional=True), False, None),
        (lambda: nn.RNN(4, 5, nonlinearity="relu"), True, 15),
        (lambda: nn.RNN(4, 5, bidirectional=True), False, 12),
    ],
)
@pytest.mark.parametrize("steps", [7, 12])
def test_layers(make, is_sorted, total, steps):
    layer = make().eval()

    def run(x, lengths):
        y, last = layer(pack(x, lengths.cpu(), is_sorted))
        return rnn.pad_packed_sequence(y, True, -1.0, total and max(total, steps)), last

    assert "WHERE" not in check(run, SORTED if is_sorted else UNSORTED, steps)


@pytest.mark.parametrize(
    "form",
    [
        lambda n: n.tolist(),
        lambda n: list(n),
        lambda n: n.int(),
        lambda n: n.data.cpu().numpy(),
        lambda n: list(n.numpy()),
        lambda n: (torch.arange(7) < n[:, None]).float().sum(1),
        lambda n: [3, 6, 2],
    ],
)
def test_forms_of_lengths(form):
    layer = nn.GRU(4, 5, bidirectional=True)
    start = torch.randn(2, 3, 5)
    check(lambda x, n: rnn.pad_packed_sequence(layer(pack(x, form(n)), start)[0])[0].sum(0) + n[:, None])


def test_work_on_the_rows():
    first, dense, second = nn.LSTM(4, 5), nn.Linear(5, 4), nn.GRU(4, 3)

    def through(step):
        def run(x, lengths):
            y = first(pack(x, lengths))[0]
            y = rnn.PackedSequence(step(y.data), y.batch_sizes, y.sorted_indices, y.unsorted_indices)
            return rnn.pad_packed_sequence(second(y)[0], total_length=7)[0]

        return run

    assert "WHERE" not in check(through(lambda x: dense(nn.functional.dropout(x, training=False)).relu()))
    check(through(lambda x: dense(x - x.mean(0))))
    check(through(lambda x: dense(x).mul_(3)))
    check(lambda x, lengths: tuple(first(pack(x, lengths, True))[0][:2]), SORTED)


def test_a_list_of_sequences():
    layer = nn.LSTM(4, 5)

    def run(*sequences):
        return rnn.unpack_sequence(layer(rnn.pack_sequence(sequences, enforce_sorted=False))[0])

    assert_converts(run, torch.randn(2, 4), torch.randn(5, 4), torch.randn(3, 4))


@pytest.mark.parametrize("is_sorted", [True, False])
def test_dynamic_sizes_are_verified(is_sorted):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer = nn.Embedding(20, 4), nn.LSTM(4, 5, bidirectional=True)

        def forward(self, ids, lengths):
            y, (last, _) = self.layer(pack(self.table(ids), lengths, is_sorted))
            return rnn.pad_packed_sequence(y, True, total_length=ids.shape[1])[0], last

    module, batch = Classifier(), Dim("batch")
    example = torch.randint(20, (3, 7)), torch.tensor([7, 4, 2])
    model = torch2tfl.convert(module, example, dynamic_shapes=({0: batch, 1: Dim("steps")}, {0: batch}))
    for lengths in ([40, 9, 9, 1], [1]):
        other = torch.randint(20, (len(lengths), lengths[0])), torch.tensor(lengths)
        torch.testing.assert_close(model(*other), module(*other))


@pytest.mark.parametrize("example", [[9, 4, 2], [9, 9, 9]])
def test_fresh_lengths_can_be_packed(example):
    generator = torch.Generator().manual_seed(0)
    drawn = torch.stack([inputs.drawn("lengths", torch.tensor(example), [5], None, generator) for _ in range(8)])
    assert (drawn[:, 0] == 9).all() and (drawn.diff() <= 0).all() and drawn.min() >= 1 and len(drawn.unique(dim=0)) > 1


def test_a_sequence_that_comes_packed_is_refused():
    layer = nn.GRU(4, 5)
    packed = pack(torch.randn(3, 7, 4), torch.tensor([7, 4, 2]))
    with pytest.raises(torch2tfl.ConversionError, match=r"(?s)test_packed_sequences.py.*call pack_padded_sequence"):
        torch2tfl.convert(Function(lambda x: layer(x)[1]), (packed,))
