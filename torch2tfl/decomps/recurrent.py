"""Recurrent layers. The inputs of all steps are projected in one product, which leaves one product for each step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torch2tfl.decomps.registry import aten, register_by_name, register_decomp
from torch2tfl.decomps.tracing import regions
from torch2tfl.ir.sizes import static

LONGEST_UNROLLED = 8  # XNNPACK packs a copy of the weights for each unrolled step, and these fall out of the cache


@dataclass(frozen=True)
class Weights:
    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


# From the projected input of one step, the weights and the state: the new state, whose first tensor is the output.
Cell = Callable[[Tensor, Weights, Sequence[Tensor]], list[Tensor]]


def _lstm(projected: Tensor, weights: Weights, state: Sequence[Tensor]) -> list[Tensor]:
    hidden, memory = state
    keep_in, keep, candidate, show = (projected + F.linear(hidden, weights.hidden, weights.hidden_bias)).chunk(4, -1)
    memory = keep.sigmoid() * memory + keep_in.sigmoid() * candidate.tanh()
    hidden = show.sigmoid() * memory.tanh()
    return [hidden if weights.projection is None else F.linear(hidden, weights.projection), memory]


def _gru(projected: Tensor, weights: Weights, state: Sequence[Tensor]) -> list[Tensor]:
    (hidden,), sizes = state, [2 * state[0].shape[-1], state[0].shape[-1]]
    gates, candidate = projected.split(sizes, -1)
    own_gates, own_candidate = F.linear(hidden, weights.hidden, weights.hidden_bias).split(sizes, -1)
    reset, keep = (gates + own_gates).sigmoid().chunk(2, -1)
    candidate = (candidate + reset * own_candidate).tanh()
    return [candidate + keep * (hidden - candidate)]


def _plain(activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda projected, weights, state: [
        activation(projected + F.linear(state[0], weights.hidden, weights.hidden_bias))
    ]


def _one_way(
    cell: Cell, x: Tensor, weights: Weights, state: list[Tensor], backward: bool, valid: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """A sequence's state stays as it is at the steps that are not `valid`."""
    # One bias does for both, except in a GRU, whose reset gate scales the hidden one.
    if cell is not _gru and weights.input_bias is not None and weights.hidden_bias is not None:
        weights = replace(weights, input_bias=weights.input_bias + weights.hidden_bias, hidden_bias=None)
    projected, length = F.linear(x, weights.input, weights.input_bias), x.shape[0]
    masks = [] if valid is None else [valid.to(x.dtype), (~valid).to(x.dtype)]  # XNNPACK has no SELECT

    def body(state: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        new = cell(rows[0], weights, state)
        if masks:
            new = [y * rows[1] + old * rows[2] for y, old in zip(new, state, strict=True)]
        return new, new[:1]

    if static(length) and length <= LONGEST_UNROLLED:
        rows, outputs = [part.flatten(0, 1).chunk(length) for part in (projected, *masks)], {}
        for step in reversed(range(length)) if backward else range(length):
            state, (outputs[step],) = body(state, [part[step] for part in rows])
        return torch.cat([outputs[step] for step in range(length)]).unflatten(0, x.shape[:2]), state

    state, (stacked,) = regions.scan(body, state, [projected, *masks], backward)
    return stacked, state


def _network(cell: Cell) -> Callable[..., tuple[Tensor, ...]]:
    def rule(
        x: Tensor,
        start: Tensor | Sequence[Tensor],
        parameters: Sequence[Tensor],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
        valid: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        starts, ways = [start] if isinstance(start, Tensor) else start, 1 + bidirectional
        each = len(parameters) // (layers * ways)
        x, finals = x.transpose(0, 1) if batch_first else x, []
        for layer in range(layers):
            x, outputs = torch.dropout(x, dropout, train and layer > 0), []
            for position in range(layer * ways, (layer + 1) * ways):
                own = parameters[position * each : (position + 1) * each]
                weights = Weights(*own) if has_biases else Weights(own[0], own[1], None, None, *own[2:])
                output, state = _one_way(
                    cell, x, weights, [s[position] for s in starts], position > layer * ways, valid
                )
                outputs.append(output)
                finals.append(state)
            x = torch.cat(outputs, -1)
        return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))

    return rule


_CELLS = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _plain(torch.tanh), "rnn_relu": _plain(torch.relu)}
for _kind, _cell in _CELLS.items():
    register_decomp(getattr(aten, _kind).input)(_network(_cell))


@register_by_name("torch2tfl_capture::packed_rnn")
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
    valid = (torch.arange(x.shape[0], dtype=torch.int32)[:, None] < lengths.int())[..., None]
    x = torch.where(valid, x, 0)  # the padding may hold anything, and NaN would pass the masks
    output, *last = _network(_CELLS[kind])(x, start, weights, has_biases, layers, 0, False, bidirectional, False, valid)
    return [torch.where(valid, output, 0), *last]
