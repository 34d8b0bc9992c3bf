"""Python that decides on tensors' values. Each model is run on inputs that go every way."""

import math
import numbers
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch2tfl
from support.deciding import Net, follows, inputs
from torch2tfl import ConversionError
from torch2tfl.pytorch.decisions import exploration

CASES = []


def case(branches):
    """With the number of IF operators, which shows whether the ways were joined. None leaves it open."""
    return lambda function: CASES.append(pytest.param(function, branches, id=function.__name__))


# Values that do not depend on the inputs.


@case(0)
def sizes_in_a_tensor(net, x):
    sizes = torch.tensor([[1, 1], [3, 1]])
    assert sizes.prod(1).sum() == x.shape[1]
    return [part * int(sizes.max()) for part in x.split([h * w for h, w in sizes], 1)]


@case(0)
def a_tensor_as_a_size(net, x):
    y = x.new_zeros(torch.div(8, 4, rounding_mode="trunc") + 1, 4)
    y[-1] = x[0]
    return y if y.shape[0] == 3 else -y


@case(0)
def a_weight_decides(net, x):
    return x * len(range(int(net.dense.weight.abs().sum().ceil()))) if net.dense.bias.max() < 9 else -x


@case(0)
def a_constant_that_is_written_through_a_view(net, x):
    table = x.new_zeros(3)
    table[1:] += 2
    return x * {4.0: 3}[table.sum().item()] if table.tolist() == [0, 2, 2] else x


@case(0)
def a_causal_mask_is_recognised(net, x):
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    return x + 1 if nn.modules.transformer._detect_is_causal_mask(mask) and torch.equal(mask, mask.clone()) else x


# Decisions.


@case(1)
def an_expression(net, x):
    return net.dense(x / 255 if x.max() > 2 else x)


@case(2)
def elif_on_items(net, x):
    if x.mean().item() > 0.5:
        y = x.sin()
    elif float(x.mean()) < -0.5:
        y = net.dense(x)
    else:
        y = torch.zeros(3, 4)
    return y + x


@case(4)
def and_or(net, x):
    return x * 2 if (x[0, 0] > 0 and not x[0, 1] > 0) or x.sum() else x - 1


@case(5)
def in_every_layer(net, x):
    for layer in net.layers:
        x = x + layer(x)
        if x.abs().max() > 4:
            limited = x.clamp(-2, 2)
            x = limited
    return x


@case(5)
def in_a_while_loop(net, x):
    i = 0
    while i < 5:
        i += 1
        if x.sum() > 0:
            continue
        x = net.layers[i - 1](x)
    return x


class Gate(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x.cos()
        return x


@case(4)
def modules_within_an_expression(net, x):
    return torch.cat([Gate()(x - i) for i in range(4)])


@case(None)
def a_difference_that_only_the_stack_holds(net, x):
    y = x + 1
    return (x if x.sum() > 0 else y) * (2 if x[0, 0] > 0 else 3) * Gate()(x[:1])


@case(None)
def an_early_exit_with_its_depth(net, x):
    for depth, layer in enumerate(net.layers):  # noqa: B007
        x = layer(x) * 2
        if x.max().item() > 2:
            break
    return x, depth, depth > 2


@case(4)
def a_stop_token(net, x):
    tokens = []
    for layer in net.layers:
        x = 3 * layer(x).tanh()
        tokens.append(x[:1].argmax(-1))
        if tokens[-1] == 2:
            break
    return net.dense.weight[torch.cat(tokens)]


@case(6)
def a_counter(net, x):
    hits, scale = 0, 1.0
    for layer in net.layers:
        x = layer(x)
        if x.sum() > 0:
            hits, scale = hits + 1, scale * 0.5
    return x * hits + scale if hits > 1 else x


@case(None)
def a_flag(net, x):
    seen = False
    for layer in net.layers[:3]:
        x = layer(x)
        if x.sum() > 0:
            seen = True
    return x + 1 if seen is True else x


@case(None)
def none_on_one_way(net, x):
    mask = x > 3
    if not mask.any():
        mask = None
    for layer in net.layers[:2]:
        x = Gate()(layer(x if mask is None else x.masked_fill(mask, 0)))
    return x


@case(1)
def the_same_flag_twice(net, x):
    large, extra = (x > 3).any(), None
    if large:
        extra = x * 2
    x = net.dense(x)
    if large:
        x = x + extra
    return x


@case(2)
def lists_dicts_and_closures(net, x):
    parts, named, total = [x, x], {"a": (x, 1)}, x

    def change():
        nonlocal total
        if x[0, 0] > 0:
            parts[0], named["a"], total = x + 1, (x * 3, 1), -x

    change()
    return Gate()(parts[0] + parts[1] * named["a"][0] + total)


@case(2)
def writes_in_place(net, x):
    y, count = net.dense(x), torch.tensor(0)
    row = y[0]
    if x.sum() > 0:
        y[:2] += 1
        count += 1
    else:
        row.mul_(2)
    return y + row if count else y - row


@case(1)
def an_alias_that_is_kept(net, x):
    y = residual = net.dense(x)
    if x.sum() > 0:
        y = y.sin()
    return y * 2 + residual


@case(2)
def a_later_change_of_shape(net, x):
    y = net.dense(x)
    if x.sum() > 0:
        x = x + y
    y.unsqueeze_(0)
    return Gate()(x) + y


@case(1)
def a_tensor_from_outside_torch(net, x):
    y = torch.Tensor([1, 2, 3, 4])
    y.mul_(2)
    if x.sum() > 0:
        x = x + y
    return x * y


@case(1)
def within_with_and_try(net, x):
    y = x
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            if x.sum() > 0:
                y = x * 2
                raise StopIteration
            y = x - 1
        except StopIteration:
            y = y + 5
    return y


@case(None)
def in_a_generator(net, x):
    def steps(y):
        for layer in net.layers[:3]:
            y = layer(y) if y.sum() > 0 else y - 1
            yield y

    total = x
    for step in steps(x):
        total = total + step
    return total + any(row.sum() > 3 for row in x)


@case(1)
def comparisons_of_whole_tensors(net, x):
    return x + 1 if torch.allclose(x, torch.zeros_like(x), atol=1) else x


@case(1)
def through_math(net, x):
    return x / math.sqrt(x.square().sum().item() + 1) if math.isfinite(x[0, 0].log()) else x


@case(1)
def nan_is_neither_less_nor_more(net, x):
    return x if x.sum().log().item() < 1 else -x


@case(None)
def identity_after_a_decision(net, x):
    y = Gate()(x)
    return x * 3 if y is x else y


@case(None)
def the_type_of_a_number(net, x):
    size = 2 if x.sum() > 0 else 3
    x, level = Gate()(x), x.mean().item()
    return x * size + level if isinstance(size, int) and isinstance(level, numbers.Real) else x


@case(None)
def a_write_in_finally(net, x):
    y = x * 1
    try:
        x = Gate()(Gate()(x) - 1)
    finally:
        y += 1
    return x + y


@case(1)
def in_inference_mode(net, x):
    with torch.inference_mode():
        total = x.sum()
        before = total.item()
        total += 1
        return x * before if total.item() > 0 else x


# Integers and sizes that come from data.


@case(3)
def a_layer_chosen_by_argmax(net, x):
    return net.layers[x[0].argmax()](x)


@case(None)
def a_list_indexed_from_both_ends(net, x):
    return [x, x * 2, net.dense(x)][int(x.sum().clamp(-3, 2))]


@case(3)
def a_dict_keyed_by_an_item(net, x):
    return x * {0: 1.5, 1: 2.5, 2: -1.0, 3: 7.0}[x.sum(0).argmax().item()]


@case(None)
def layers_named_by_found_rows(net, x):
    heads = {f"head_{i}": layer for i, layer in enumerate(net.layers)}
    for found in (x[:, 0] > 0).nonzero():
        x = heads[f"head_{found[0]}"](x)
    return heads["head_" + str(x[0].argmax().item())](x)


@case(None)
def a_position_that_is_changed_in_place(net, x):
    position = x[0, :2].argmax()
    position += 2
    return net.layers[position](x)


@case(3)
def a_count_is_bounded_by_its_mask(net, x):
    return torch.cat([x] * (x[:, 0] > 0).sum().item() + [x]).sum(0)


@case(0)
def an_int_as_a_size(net, x):
    return x[:, : int((x[0] > 0).sum()) + 1].sum(1)


@case(1)
def nothing_was_found(net, x):
    hits = (x > 2).nonzero()
    return hits.float().mean(0) if len(hits) > 0 else torch.full((2,), -1.0)


@case(2)
def a_shortcut_for_no_rows(net, x):
    rows = x[x[:, 0] > 0]
    y = x.new_zeros(0, 4) if rows.numel() == 0 else net.dense(rows)
    return y + rows if x.sum() > 0 else y


@case(5)
def experts_that_no_row_chose(net, x):
    choice, y = net.dense(x).argmax(-1), torch.zeros_like(x)
    for index, expert in enumerate(net.layers):
        (rows,) = torch.where(choice == index)
        if rows.numel() == 0:
            continue
        y.index_add_(0, rows, expert(x[rows]))
    return y


@case(None)
def experts_that_were_chosen(net, x):
    chosen, y = nn.functional.one_hot(net.dense(x).argmax(-1), 4).T[:3], torch.zeros_like(x)
    for expert in (chosen.sum(-1) > 0).nonzero():
        (rows,) = torch.where(chosen[expert].squeeze(0))
        y.index_add_(0, rows, net.layers[expert[0]](x[None, rows].reshape(-1, 4)).to(x.dtype))
    return Gate()(y)


@case(3)
def a_loop_over_found_rows(net, x):
    total = x[0]
    for row in x[x[:, 0] > 0]:
        total = net.dense(total + row)
    return total


@case(None)
def a_range_that_an_index_error_ends(net, x):
    total = x[0]
    for step in range((x[:, 0] > 0).sum()):
        total = net.dense(total + x[step])
    return total


@case(None)
def sizes_that_differ_before_further_decisions(net, x):
    if x.sum() > 0:
        x = x[:2]
    for layer in net.layers[:3]:
        x = Gate()(layer(x))
    return x


@case(None)
def one_way_learns_a_size(net, x):
    rows = x[x[:, 0] > 0]
    y = rows.view(2, 4)[1] if rows.shape[0] == 2 else x[0] * rows.shape[0]
    return y + rows.shape[0]


@case(None)
def a_length_that_was_static_before(net, x):
    for _ in range(2):
        x = x + len(x) + int(x.new_ones(()))
        x = x[x[:, 0] > 1]
    return x.sum(0)


@pytest.mark.parametrize(("function", "branches"), CASES)
def test_follows(function, branches):
    torch.manual_seed(0)
    count, _ = follows(Net(function))
    assert branches is None or count == branches


def test_a_check_is_named_and_not_made():
    def careful(net, x):
        if torch.isnan(x).any():
            raise ValueError(f"NaN, with {x.max():.2f} at most")
        assert x.abs().max().item() < 1e6, "too large"
        torch._assert(x.min() > -1e6, "too small")
        return net.dense(x)

    count, notices = follows(Net(careful))
    assert count == 0
    assert all(text in notices for text in ("raise ValueError", "too large", "too small", "test_decisions.py:"))


def test_a_buffer_that_changes_later_is_no_constant():
    def warm_up(net, x):
        y = x * 2 if net.step > 2 else x
        net.step += 1
        return y

    assert follows(Net(warm_up, step=torch.tensor(0)))[0] == 1


def test_state_that_changes_on_one_way():
    def keep_the_loudest(net, x):
        if x.norm() > net.best.norm():
            net.best = x
            net.count.add_(1)
        return net.best * net.count

    assert follows(Net(keep_the_loudest, best=torch.zeros(3, 4), count=torch.zeros(())))[0] == 1


def test_a_stride_in_a_plain_attribute():
    module = Net(lambda net, x: x[:, :: int(net.stride.max())] * (2 if net.stride[0] == 1 else 3))
    module.stride = torch.tensor([1.0, 2.0])
    assert follows(module)[0] == 0


def test_a_recurrent_layer_on_one_way():
    def twice(net, x):
        for _ in range(3):
            if x.sum() > 0:
                x = net.gru(x)[0]
        return x

    assert follows(Net(twice, gru=nn.GRU(4, 4)))[0] == 3


def test_dynamic_sizes():
    def function(net, x):
        if x.sum() > x.shape[0]:
            x = net.dense(x).reshape(x.shape[0], 4)
        return Gate()(x).reshape(x.shape[0] * 2, 2)

    calls = [x for rows in (3, 1, 7) for x in inputs(rows, 4)]
    assert follows(Net(function), calls, dynamic_shapes=({0: Dim("rows")},))[0] == 2


def test_a_transformer_with_its_own_causal_mask():
    def translate(net, x):
        return net.core(x, x[:, :2], tgt_mask=nn.Transformer.generate_square_subsequent_mask(2))

    assert follows(Net(translate, core=nn.Transformer(4, 2, 1, 1, 8, batch_first=True)), inputs(2, 3, 4)[6:9])[0] == 0


def test_the_process_is_left_as_it_was():
    def function(net, x):
        return x * int(x.sum()) if x.sum() > 0 else x

    tracer, names = sys.gettrace(), set(globals())
    follows(Net(function))
    assert (sys.gettrace(), set(globals())) == (tracer, names)


def test_the_same_model_gives_the_same_bytes():
    (function,) = (one.values[0] for one in CASES if one.id == "a_counter")
    module = Net(function)
    assert len({bytes(torch2tfl.convert(module, (torch.ones(3, 4),), verify=False)) for _ in range(2)}) == 1


def endless(net, x):
    found = []
    while x.norm() > 1:
        x = x / 2
        found.append(x)
    return torch.stack([x, *found])


def unlike(net, x):
    return x if x.sum() > 0 else None


def plain_number(net, x):
    return torch.cat([x] * x.sum().long().item())


def branching(net, x):
    return torch.stack([x + i if x[i % 3, i % 4] > i else x for i in range(12)])


@pytest.mark.parametrize(
    ("function", "reason", "line"),
    [
        (endless, "loop with no bound", "while x.norm()"),
        (unlike, "results of different kinds", "return x if"),
        (plain_number, "plain Python number", "return torch.cat"),
        (branching, "decisions to follow", "return torch.stack"),
    ],
)
def test_refusals_name_the_line(function, reason, line, monkeypatch):
    monkeypatch.setattr(exploration, "DEEPEST", 16)
    monkeypatch.setattr(exploration, "MOST_DECISIONS", 32)
    with pytest.raises(ConversionError, match=reason) as caught:
        torch2tfl.convert(Net(function), (torch.ones(3, 4),))
    assert caught.value.problems[0].code.startswith(line)


def test_a_constant_that_one_way_may_write_to_is_no_constant():
    def function(net, x):
        zero = torch.zeros(())
        either = zero if x.sum() > 0 else torch.ones(())
        either += 5
        return x * 2 if zero.item() > 1 else x

    with pytest.raises(ConversionError, match="in-place write may have changed"):
        torch2tfl.convert(Net(function), (torch.ones(3, 4),), verify=False)
