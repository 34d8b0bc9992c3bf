"""Scans as loops: rounds of several steps, blocks, both directions at once, and only what is read."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torch2tfl
from support.converting import assert_converts, convert, operators, snr
from support.deciding import Net
from support.made_files import read

ANY = Dim.DYNAMIC


def bodies(content):
    """The operators of each subgraph that multiplies matrices, but for the main one."""
    nested = ([op.name for op in graph.operators] for graph in read(content).subgraphs[1:])
    return [names for names in nested if {"FULLY_CONNECTED", "BATCH_MATMUL"} & set(names)]


def products(module, *args, name="FULLY_CONNECTED", **options):
    assert_converts(module, *args, **options)
    return sorted(names.count(name) for names in bodies(convert(module, *args, dynamic=options.get("dynamic"))))


@pytest.mark.parametrize(
    ("length", "steps"), [(10, [1]), (40, [5]), (47, [1, 4]), (51, [3]), (400, [5]), (401, [1, 4])]
)
def test_a_round_takes_several_steps(length, steps):
    assert products(nn.GRU(8, 96), torch.randn(length, 1, 8)) == steps


def test_a_round_reads_and_writes_once():
    (body,) = bodies(convert(nn.LSTM(8, 80), torch.randn(40, 1, 8)))
    assert body.count("GATHER") == body.count("DYNAMIC_UPDATE_SLICE") == 1


def test_wide_layers_take_one_step_at_a_time():
    assert products(nn.LSTM(2, 320), torch.randn(40, 2, 2)) == [1]


def test_rounds_cost_a_small_file_little():
    layer, x = nn.GRU(8, 32), torch.randn(2, 2, 8)
    assert products(layer, x, dynamic=[{0: ANY}]) == [1]


@pytest.mark.parametrize("length", [47, 403])
def test_rounds_backwards(length):
    assert products(nn.GRU(4, 96, bidirectional=True), torch.randn(length, 5, 4)) == [1, 1, 4, 4]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 96, 2, bidirectional=True),
        lambda: nn.LSTM(4, 96, bidirectional=True, proj_size=24, bias=False),
        lambda: nn.GRU(4, 96, bidirectional=True),
        lambda: nn.RNN(4, 96, bidirectional=True, nonlinearity="relu"),
    ],
)
def test_both_directions_share_a_loop(make):
    layer = make()
    assert products(layer, torch.randn(40, 2, 4)) == [0] * layer.num_layers


def test_rounds_of_any_length_and_batch():
    layer = nn.LSTM(160, 64, bidirectional=True)
    others = [(torch.randn(length, batch, 160),) for length, batch in [(1, 1), (3, 2), (4, 1), (64, 3), (201, 1)]]
    x, sizes = torch.randn(50, 2, 160), [{0: ANY, 1: ANY}]
    assert products(layer, x, name="BATCH_MATMUL", also=others, dynamic=sizes) == [1, 4]


def test_both_directions_from_a_given_state():
    layer, state = nn.LSTM(4, 16, bidirectional=True), (torch.randn(2, 3, 16), torch.randn(2, 3, 16))
    assert assert_converts(layer, torch.randn(20, 3, 4), state).count("WHILE") == 1


def test_packed_padding_may_hold_nan():
    def run(net, x):
        packed = pack_padded_sequence(x, x[..., 0].isfinite().sum(0), enforce_sorted=False)
        y, (hidden, memory) = net.rnn(packed)
        return pad_packed_sequence(y, total_length=len(x))[0], hidden, memory

    x = torch.randn(40, 3, 4)
    x[7:, 0] = x[33:, 2] = torch.nan
    net = Net(run, rnn=nn.LSTM(4, 64, bidirectional=True))
    assert_converts(net, x)
    assert not any("SELECT_V2" in names for names in bodies(convert(net, x)))


@pytest.mark.parametrize("dynamic", [None, [{0: ANY, 1: ANY}]])
@pytest.mark.parametrize("row", [0, -1])
def test_one_end_needs_one_direction_and_no_stack(row, dynamic):
    net = Net(lambda net, x: net.rnn(x)[0][:, row], rnn=nn.LSTM(4, 8, batch_first=True, bidirectional=True))
    x, others = torch.randn(2, 20, 4), [(torch.randn(3, 1, 4),)] if dynamic else []
    assert_converts(net, x, also=others, dynamic=dynamic)
    (body,) = bodies(convert(net, x, dynamic=dynamic))
    assert "FULLY_CONNECTED" in body and "DYNAMIC_UPDATE_SLICE" not in body


def test_a_row_in_the_middle_needs_the_stack():
    net = Net(lambda net, x: net.rnn(x)[0][7], rnn=nn.GRU(4, 8, bidirectional=True))
    assert_converts(net, torch.randn(20, 2, 4))


def test_the_final_state_needs_no_stack():
    net, x = Net(lambda net, x: net.rnn(x)[1], rnn=nn.GRU(4, 8, bidirectional=True)), torch.randn(200, 2, 4)
    assert assert_converts(net, x).count("WHILE") == 1
    assert all("DYNAMIC_UPDATE_SLICE" not in names for names in bodies(convert(net, x)))


def test_weights_that_are_also_used_alone_are_stored_once():
    net = Net(lambda net, x: net.rnn(x)[0][:3] + net.rnn(x[:3])[0], rnn=nn.GRU(4, 128, bidirectional=True))
    weights = 4 * sum(x.numel() for x in net.parameters())
    assert len(convert(net, torch.randn(20, 1, 4))) < 1.2 * weights


def test_a_scan_of_other_dtypes_and_ranks():
    def run(x, numbers):
        def step(total, rows):
            total = total * 0.5 + rows[0]
            return total, (total.sum(), total > 0, rows[1] + 1, total[None] * 2)

        return scan(step, torch.zeros(64), (x, numbers))

    assert_converts(run, torch.randn(83, 64), torch.arange(83))
    assert "WHILE" in operators(convert(run, torch.randn(83, 64), torch.arange(83)))


@pytest.mark.parametrize("mode", ["dynamic-int8", "int8"])
def test_quantized_at_any_length(mode):
    layer, data = nn.GRU(8, 32, bidirectional=True).eval(), [(torch.randn(20, 2, 8),) for _ in range(4)]
    model = torch2tfl.convert(layer, data[0], quantize=mode, calibration=data, dynamic_shapes=[{0: ANY}], verify=False)
    x = torch.randn(70, 2, 8)
    assert snr(model(x)[0], layer(x)[0].detach()) > 18


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_wide_step_of_one_row_takes_short_sums(kind, bidirectional):
    layer, x = kind(8, 128, bidirectional=bidirectional), torch.randn(12, 1, 8)
    assert_converts(layer, x)
    body = operators(convert(layer, x), 2)
    assert "CONV_2D" in body and not {"FULLY_CONNECTED", "BATCH_MATMUL"} & set(body)
