"""Decisions together with the other things that export cannot do itself."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torch2tfl
from support.deciding import Net, follows, inputs


def test_a_hidden_state_that_one_way_resets():
    def function(net, x):
        y, net.hidden = net.lstm(x, net.hidden)
        if x.mean() > 1:
            net.hidden = tuple(torch.zeros_like(one) for one in net.hidden)
        return y

    follows(Net(function, lstm=nn.LSTM(4, 4), hidden=None))


def test_a_numpy_detour_on_one_way_and_in_the_condition():
    def function(net, x):
        array = x.numpy()
        if np.abs(array).max() > 2:
            array = np.clip(array, -1, 1) * 2
        while array.sum() > 1:
            array = array / 2
        return net.dense(torch.from_numpy(array))

    follows(Net(function))


def test_a_packed_sequence_across_a_decision():
    def function(net, x):
        packed = pack_padded_sequence(x[..., None], (x > 0).sum(1).clamp(min=1), True, enforce_sorted=False)
        if x.sum() > 0:
            packed = net.gru(packed)[0]
        return pad_packed_sequence(packed, batch_first=True, total_length=4)[0]

    follows(Net(function, gru=nn.GRU(1, 1)))


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(4, 4)

    def forward(self, x):
        rounds = 0
        while x.norm() > 1:
            x = x / 2
            rounds += 1
        for _ in range(3):
            if x.sum() > 0.5:
                break
            x = self.dense(x)
        return x * rounds if bool(x[0, 0] > 0) else x


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_with_branches_and_loops():
    follows(torch.jit.script(Scripted()))


@pytest.mark.filterwarnings("ignore")
def test_quantized_layers_on_one_way():
    def function(net, x):
        y = net.quantize(x)
        if x.sum() > 0:
            y = net.dense(y)
        if x[0, 0] > 0:
            y = y.relu()
        return net.dequantize(net.layers[0](y))

    torch.manual_seed(0)
    module = Net(function, quantize=quantization.QuantStub(), dequantize=quantization.DeQuantStub()).eval()
    module.qconfig, calls = quantization.default_qconfig, inputs(3, 4)[6:12]
    quantization.prepare(module, inplace=True)
    for x in calls:
        module(x)
    quantization.convert(module, inplace=True)
    model = torch2tfl.convert(module, (calls[0],), verify=False)
    for x in calls:
        torch.testing.assert_close(model(x), module(x), rtol=0, atol=1.5 * module.layers[0].scale)
