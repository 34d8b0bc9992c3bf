"""Python state that only some ways through `forward` write or read."""

import pytest
import torch
from torch import nn

import torch2tfl
from support.deciding import Net, follows
from torch2tfl import ConversionError


def counted_when_loud(net, x):
    if x.abs().max() > 1e4:
        net.count += 1
    return x * net.count


def counted_and_read_when_loud(net, x):
    if x.abs().max().item() > 1e5:
        net.count += 1
        return x * net.count
    return x


def read_when_loud(net, x):
    net.count += 1
    return x * net.count if x.abs().max() > 1e4 else x


def muted_after_a_hundred(net, x):
    level = float(x.mean())
    if level < -1e5:
        net.count += 1
    elif level > 1e5 and net.count > 100:
        return x * 0
    return x


def reset_when_quiet(net, x):
    net.count = net.count + 1 if (x == 7).all() else 1
    return x * (net.count > 3)


def kept_when_loud(net, x):
    if x.abs().max() > 1e4:
        net.kept = x
    return x if net.kept is None else x + net.kept


def a_like_frame_is_skipped(net, x):
    if net.kept is None or (x - net.kept).abs().max() > 0.1:
        net.kept, net.count = x, net.count + 1
    return net.dense(net.kept)


@pytest.mark.parametrize(
    "function",
    [counted_when_loud, counted_and_read_when_loud, read_when_loud, muted_after_a_hundred, reset_when_quiet],
)
def test_a_counter_that_matters_is_refused(function):
    with pytest.raises(ConversionError, match=r"changes self\.count, and later calls depend on it"):
        torch2tfl.convert(Net(function, count=1), (torch.ones(3, 4),), verify=False)


def test_a_like_frame_is_skipped():
    calls = [torch.ones(3, 4) * level for level in (0.05, 0.1, 1, 1.05, 3, 0)]
    follows(Net(a_like_frame_is_skipped, count=1, kept=None), calls, example=torch.ones(3, 4))


def test_a_tensor_that_appears_on_one_way_is_refused():
    with pytest.raises(ConversionError, match=r"changes .*self\.kept"):
        torch2tfl.convert(Net(kept_when_loud, kept=None), (torch.ones(3, 4),), verify=False)


def test_a_way_that_no_eager_call_reaches_gets_a_notice():
    def function(net, x):
        if len(x[x == 7]) == 5:
            net.count += 1
        return x * net.count

    with pytest.warns(UserWarning, match="could not be tried"):
        torch2tfl.convert(Net(function, count=1), (torch.ones(3, 4),), verify=False)


def test_statistics_and_caches_convert():
    def function(net, x):
        for layer in net.layers[:3]:
            x = layer(x)
            if x.sum() > 0:
                if net.table is None:
                    net.table = torch.arange(4.0)
                net.count += 1
                x = x + net.table
        net.loudest = max(net.loudest, x.max().item())
        return x

    assert follows(Net(function, count=0, table=None, loudest=0.0))[1] == ""


def test_a_statistic_beside_a_buffer_that_is_written_in_place():
    def function(net, x):
        net.count += 1
        net.total += x
        return net.total * 2

    follows(Net(function, count=0, total=torch.zeros(3, 4)))


def test_a_result_that_is_remembered_for_the_same_input_converts():
    def function(net, x):
        if net.kept is None or not torch.equal(x, net.kept[0]):
            net.kept = [x, net.dense(x), "filled"]
        return net.kept[1]

    follows(Net(function, kept=None))


def test_a_plain_tensor_that_one_way_replaces():
    def function(net, x):
        if x.abs().max() > 20:
            net.peak = x.abs().amax(0)
        return x / net.peak

    module = Net(function)
    module.peak = torch.ones(4)
    follows(module)


class Leaves(torch.fx.Tracer):
    def is_leaf_module(self, module, name):
        return True


def graph_module(*layers):
    root = nn.Sequential(*layers)
    return torch.fx.GraphModule(root, Leaves().trace(root))


def test_a_graph_module_whose_layers_decide():
    gates = [Net(lambda net, x: net.dense(x) if x.sum() > 0 else x) for _ in range(3)]
    assert follows(graph_module(*gates))[0] == 3


def test_a_graph_module_whose_layer_counts():
    def function(net, x):
        net.count += 1
        return x * net.count

    with pytest.raises(ConversionError, match="later calls depend on it"):
        torch2tfl.convert(graph_module(Net(function, count=0)), (torch.ones(3, 4),), verify=False)
