"""Packed sequences during export, with the lengths left as a tensor.

A packed sequence's `data` and `batch_sizes` are what they are in eager PyTorch, so any code may use them. Their sizes
depend on the lengths, though, so the padded batch is kept beside them, and recurrent layers run on that. In most models
nothing else reads `data`, and the file does not compute it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode

from torch2tfl.errors import Unsupported

_LAYERS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "rnn_tanh", torch.rnn_relu: "rnn_relu"}
_ROW_BY_ROW = {F.linear, F.dropout, F.embedding, F.relu, F.gelu, F.leaky_relu, Tensor.contiguous, Tensor.float}
_ROW_BY_ROW |= {getattr(owner, name) for owner in (torch, Tensor) for name in ("relu", "tanh", "sigmoid")}
_AS_NUMBER = (Tensor.item, Tensor.__int__, Tensor.__index__)


@torch.library.custom_op("torch2tfl_capture::packed_rnn", mutates_args=())
def packed_rnn(
    x: Tensor,
    lengths: Tensor,
    start: Sequence[Tensor],
    weights: Sequence[Tensor],
    kind: str,
    has_biases: bool,
    layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    """A recurrent layer on a padded batch with the steps first: its output, zero in the padding, and its last state."""
    data, sizes, *_ = rnn.pack_padded_sequence(x, lengths)
    state = start if kind == "lstm" else start[0]
    data, *last = getattr(torch, kind)(data, sizes, state, weights, has_biases, layers, 0.0, False, bidirectional)
    return [rnn.pad_packed_sequence(rnn.PackedSequence(data, sizes), total_length=len(x))[0], *last]


@packed_rnn.register_fake
def _(x: Tensor, lengths: Tensor, start: Sequence[Tensor], *options: Any) -> list[Tensor]:
    output = x.new_empty(*x.shape[:2], start[0].shape[2] * (2 if options[-1] else 1))
    return [output, *(part.new_empty(part.shape) for part in start)]


@contextlib.contextmanager
def unchecked_packed_arguments() -> Iterator[None]:
    """A layer's check of a packed input would fix the batch size."""
    with contextlib.ExitStack() as stack:
        for kind in (nn.RNNBase, nn.LSTM):

            def check(layer: Any, x: Tensor, state: Any, sizes: Any, own: Any = kind.check_forward_args) -> None:
                return layer.check_input(x, sizes) if isinstance(sizes, FakeTensor) else own(layer, x, state, sizes)

            stack.enter_context(mock.patch.object(kind, "check_forward_args", check))
        yield


@dataclass(frozen=True)
class _Layout:
    batch_sizes: Tensor
    lengths: Tensor  # the longest first
    valid: Tensor  # by step and sequence
    rows: Tensor  # where each row of `data` is among the flattened steps and sequences


@dataclass(frozen=True)
class _Rows:
    data: Tensor
    version: int  # a write to `data` outdates `padded`
    layout: _Layout
    padded: Tensor  # the padding holds anything


class PackedSequences(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # All are by the id of a tensor, which they keep alive.
        self._layouts: dict[int, _Layout] = {}
        self._rows: dict[int, _Rows] = {}
        self._batches: dict[int, tuple[Tensor, Any]] = {}  # `batch_sizes[0]`, which is the size of the batch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch._pack_padded_sequence:
            return self._pack(*args, **kwargs)
        if func is torch._pad_packed_sequence:
            return self._pad(*args, **kwargs)
        if func in _LAYERS and len(args) == 9 and not isinstance(args[3], bool):
            return self._layer(_LAYERS[func], *args)
        if func is torch.as_tensor and args and _has_traced_numbers(args[0]):  # as lengths in a list are
            return torch.stack([_as_tensor(x) for x in args[0]]).to(args[1] if args[1:] else kwargs.get("dtype"))
        if not self._layouts or not args:
            return func(*args, **kwargs)
        if func in _AS_NUMBER and id(args[0]) in self._batches:
            size = self._batches[id(args[0])][1]
            return size if func is Tensor.item else int(size)
        if func in (torch.zeros, Tensor.new_zeros):
            args = [self._batches.get(id(x), (x, x))[1] for x in args]
        result = func(*args, **kwargs)
        if func is Tensor.__getitem__ and id(args[0]) in self._layouts and type(args[1]) is int and args[1] == 0:
            self._batches[id(result)] = result, self._layouts[id(args[0])].valid.shape[1]
        elif func in _ROW_BY_ROW and (rows := self._known(args[0])) and not _mixes_rows(func, args, kwargs):
            self._note(result, rows.layout, func(rows.padded, *args[1:], **kwargs))
        return result

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        torch._check(lengths.ndim == 1, lambda: "lengths should have one axis")
        torch._check(lengths.shape[0] == x.shape[1], lambda: "there should be one length for each sequence")
        valid = torch.arange(x.shape[0])[:, None] < lengths
        longest: Any = lengths.max().item()
        torch._check(longest >= 1)
        torch._check(longest <= x.shape[0])
        layout = _Layout(valid.sum(1).narrow(0, 0, longest), lengths.clone(), valid, valid.flatten().nonzero()[:, 0])
        self._layouts[id(layout.batch_sizes)] = layout
        if not x.is_floating_point():  # the padding of token ids may be no row of the table
            x = torch.where(_along(valid, x), x, x.new_zeros(()))
        return self._packed(x.clone(), layout), layout.batch_sizes

    def _pad(self, data: Tensor, sizes: Tensor, batch_first: bool, filler: Any, length: Any) -> tuple[Tensor, Tensor]:
        layout = self._layout(sizes)
        x = self._padded(data, layout)
        x = torch.where(_along(layout.valid, x), x, x.new_full((), filler))
        if guard_or_false(length <= x.shape[0]):
            x = x.narrow(0, 0, length)
        else:
            x = F.pad(x, [0, 0] * (x.ndim - 1) + [0, length - x.shape[0]], value=filler)
        return x.transpose(0, 1) if batch_first else x, layout.lengths.clone()

    def _layer(self, kind: str, data: Tensor, sizes: Tensor, state: Any, weights: Any, *options: Any) -> Any:
        has_biases, layers, dropout, train, bidirectional = options
        if train and dropout and layers > 1:
            raise Unsupported("Dropout between the layers is not followed for a packed sequence. Set it to 0.")
        layout, start = self._layout(sizes), [state] if isinstance(state, Tensor) else list(state)
        for part in start:
            torch._check(part.shape[1] == layout.valid.shape[1], lambda: "the state's batch size is not the input's")
        x = self._padded(data, layout)
        x, *last = packed_rnn(x, layout.lengths, start, weights, kind, has_biases, layers, bidirectional)
        return self._packed(x, layout), *last

    def _layout(self, batch_sizes: Tensor) -> _Layout:
        if id(batch_sizes) not in self._layouts:
            raise Unsupported(
                "A packed sequence is followed only if `forward` packs it, and keeps its batch_sizes.\n"
                "Take the padded batch and the lengths, and call pack_padded_sequence in the model."
            )
        return self._layouts[id(batch_sizes)]

    def _packed(self, padded: Tensor, layout: _Layout) -> Tensor:
        data = padded.flatten(0, 1).index_select(0, layout.rows)
        self._note(data, layout, padded)
        return data

    def _padded(self, data: Tensor, layout: _Layout) -> Tensor:
        if (rows := self._known(data)) and rows.layout is layout:
            return rows.padded
        # The first row is always valid, and the padding repeats the valid row before it.
        return data.index_select(0, layout.valid.flatten().cumsum(0) - 1).unflatten(0, layout.valid.shape)

    def _note(self, data: Tensor, layout: _Layout, padded: Tensor) -> None:
        self._rows[id(data)] = _Rows(data, data._version, layout, padded)

    def _known(self, data: Tensor) -> _Rows | None:
        rows = self._rows.get(id(data))
        return rows if rows and rows.version == data._version else None


def _mixes_rows(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Or is random, so that a second call would give other values."""
    return (func is F.linear and args[0].ndim < 2) or (func is F.dropout and kwargs["training"])


def _along(valid: Tensor, x: Tensor) -> Tensor:
    return valid.view(*valid.shape, *[1] * (x.ndim - 2))


def _has_traced_numbers(data: Any) -> bool:
    if type(data) not in (list, tuple) or all(isinstance(x, int) for x in data):
        return False
    return all(isinstance(x, int | torch.SymInt) or (isinstance(x, Tensor) and x.ndim == 0) for x in data)


def _as_tensor(number: Any) -> Tensor:
    return number if isinstance(number, Tensor) else torch.scalar_tensor(number, dtype=torch.int64)
