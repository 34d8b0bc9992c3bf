import collections
import dataclasses
import io

import pytest
import torch
from torch import nn

import torch2tfl
from support.converting import Apply, assert_converts
from torch2tfl import ConversionError
from torch2tfl.capture.exportable import as_arguments, as_exportable
from torch2tfl.capture.program import capture

X = torch.randn(2, 3)
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Detections:
    boxes: torch.Tensor
    scores: torch.Tensor


torch.export.register_dataclass(Detections, serialized_type_name="test_capture.Detections")


def captured(source, args=(), kwargs=None):
    return capture(as_exportable(source), *as_arguments(args, kwargs))


def names(tree):
    return [leaf.name for leaf in tree.tensors]


def refusal(source, args=(), kwargs=None):
    with pytest.raises(ConversionError) as caught:
        captured(source, args, kwargs)
    return caught.value


def test_inputs_carry_parameter_names():
    class Net(nn.Module):
        def forward(self, image, pair, *rest, scale=1.0, **extra):
            return image + pair[0] + pair[1]["a"] + rest[0] * scale + extra["bias"]

    interface = captured(Net(), (X, [X, {"a": X}], X), {"bias": X, "scale": 2.0}).interface
    assert names(interface.inputs) == ["image", "pair_0", "pair_1_a", "rest_0", "bias"]


def test_colliding_input_names_are_made_unique():
    class Net(nn.Module):
        def forward(self, x, x_0):
            return x[0] + x_0

    assert names(captured(Net(), ([X], X)).interface.inputs) == ["x_0", "x_0_1"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x + 1, ["output"]),
        (lambda x: (x, None, (x + 1, 3)), ["output_0", "output_1"]),
        (lambda x: {"logits": x, "hidden": [x + 1, x + 2]}, ["logits", "hidden_0", "hidden_1"]),
        (lambda x: Pair(x - 1, x + 1), ["low", "high"]),
        (lambda x: x.max(1), ["values", "indices"]),
        (lambda x: Detections(x, x + 1), ["boxes", "scores"]),
        (lambda x: [{"box": x}, {"box": x + 1}], ["box", "box_1"]),
    ],
)
def test_output_names(function, expected):
    assert names(captured(Apply(function), X).interface.outputs) == expected


def test_one_tensor_passed_twice_is_two_inputs():
    class Net(nn.Module):
        def forward(self, a, b):
            return a - b

    program = captured(Net(), [X, X]).program
    assert torch.equal(program.module()(X, 3 * X), X - 3 * X)


def test_example_layout_and_grad_do_not_matter():
    example = torch.randn(3, 2, requires_grad=True).t()
    (placeholder,) = captured(Apply(torch.sin), example).program.graph.find_nodes(op="placeholder")
    assert placeholder.meta["val"].is_contiguous()
    assert not placeholder.meta["val"].requires_grad


def test_module_arguments_and_random_state_are_left_as_they_were():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.dropout, self.seen = nn.BatchNorm1d(3), nn.Dropout(), []
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            self.last = x
            self.seen.append(x)
            return self.dropout(self.norm(x.mul_(2))) + torch.rand(3)

    net, example = Net(), X.clone()
    net.dropout.eval()
    calls, state = net.calls, torch.get_rng_state()
    result = captured(net, example)
    assert (net.training, net.norm.training, net.dropout.training) == (True, True, False)
    assert net.calls is calls and calls == 0 and net.seen == [] and not hasattr(net, "last")
    assert torch.equal(example, X) and not vars(example)
    assert torch.equal(state, torch.get_rng_state())
    (norm,) = result.program.graph.find_nodes(op="call_function", target=torch.ops.aten.batch_norm.default)
    assert norm.args[5] is False  # training


def test_forward_runs_once_and_weights_are_shared():
    calls = io.StringIO()  # a list would be put back as it was
    net = nn.Linear(3, 4)
    net.register_forward_pre_hook(lambda _, args: args * calls.write("x"))
    program = captured(net, X).program
    assert calls.getvalue() == "x"
    assert program.state_dict["weight"].data_ptr() == net.weight.data_ptr()


def test_saved_program_keeps_its_names():
    class Net(nn.Module):
        def forward(self, image, *, gain):
            return {"scaled": image * gain}

    file = io.BytesIO()
    torch.export.save(torch.export.export(Net(), (X,), {"gain": X + 1}), file)
    interface = captured(torch.export.load(io.BytesIO(file.getvalue()))).interface
    assert (names(interface.inputs), names(interface.outputs)) == (["image", "gain"], ["scaled"])


def test_a_decision_that_cannot_be_followed_names_the_line_and_prints_nothing(capfd):
    def gate(x):
        return x if x.sum() > 0 else None

    error = refusal(nn.Sequential(collections.OrderedDict(head=Apply(gate))), X)
    (problem,) = error.problems
    assert (problem.module, problem.line) == ("head", gate.__code__.co_firstlineno + 1)
    assert problem.file.endswith("test_capture.py") and "x.sum() > 0" in problem.code
    assert "as many tensors on both ways" in str(error)
    assert capfd.readouterr().err == ""


def test_rejected_shape_is_told_in_pytorchs_own_words(capfd):
    error = refusal(Apply(nn.Linear(5, 2)), X)
    assert "float32[2, 3]" in str(error) and "cannot be multiplied" in str(error)
    assert error.problems[0].module == "function"
    assert capfd.readouterr().err == ""


class DynamicCache:
    pass


@pytest.mark.parametrize(
    ("source", "args", "expected"),
    [
        (nn.ReLU(), (), "no example input"),
        (nn.ReLU(), (X, X), r"takes \(input\)"),
        (nn.ReLU(), X.numpy(), "ndarray"),
        (nn.ReLU(), X.to_sparse(), "sparse"),
        (nn.ReLU, X, "is a class"),
        (torch.relu, X, "expected a torch.nn.Module"),
        (nn.Linear(3, 3, device="meta"), X, "on meta"),
        (nn.LazyLinear(3), X, "not initialised"),
        (Apply(lambda x: None), X, "returns no tensor"),
        (Apply(lambda x: (x, DynamicCache())), X, "use_cache=False"),
    ],
)
def test_bad_input(source, args, expected):
    with pytest.raises(ConversionError, match=expected):
        captured(source, args)


def test_wrappers_are_taken_off():
    net = nn.Linear(3, 3)
    assert as_exportable(torch.compile(net, backend="eager")) is net
    assert as_exportable(nn.DataParallel(net)) is net


def test_distributions_in_forward(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    assert_converts(lambda x: torch.distributions.Normal(x, x.exp()).log_prob(x * 2), torch.randn(3))
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


@pytest.mark.parametrize(("args", "hint"), [((1, 4), r"torch.randn\(1, 4\)"), (X.numpy(), "torch.from_numpy")])
def test_what_is_not_a_tensor_gets_a_way_forward(args, hint):
    with pytest.raises(ConversionError, match=hint):
        torch2tfl.convert(nn.ReLU(), args)
