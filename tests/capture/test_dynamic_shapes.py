import io

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch2tfl
from support.converting import Apply, Function
from torch2tfl import ConversionError
from torch2tfl.capture.program import capture

N = Dim("n", max=20)
DYNAMIC = {0: Dim.DYNAMIC}


class Two(Function):
    def forward(self, x, y):
        return self.function(x, y)


def shapes_of(model):
    return [spec.shape for spec in model.signatures["serving_default"].inputs]


def assert_runs(model, module, *shapes):
    args = [torch.randn(shape) for shape in shapes]
    torch.testing.assert_close(model(*args), module(*args))


@pytest.mark.parametrize("example", [0, 1, 2, 6])
@pytest.mark.parametrize("dim", [N, Dim.DYNAMIC, Dim.AUTO], ids=["named", "dynamic", "auto"])
def test_any_example_size_gives_a_dynamic_file(example, dim):
    module = nn.Linear(3, 2)
    model = torch2tfl.convert(module, torch.randn(example, 3), dynamic_shapes={"input": {0: dim}})
    for rows in (7, 1, 4):
        assert_runs(model, module, (rows, 3))


def test_named_and_derived_sizes_are_enforced():
    module = Two(lambda x, y: x.sum(0) + y.sum(0))
    model = torch2tfl.convert(module, (torch.randn(1, 3), torch.randn(3, 3)), dynamic_shapes=({0: N}, {0: 2 * N + 1}))
    assert shapes_of(model) == [("n", 3), ("2*n + 1", 3)]
    assert_runs(model, module, (20, 3), (41, 3))
    for x, y, expected in ((21, 43, "from 1 to 20"), (0, 1, "from 1 to 20"), (2, 4, r"2\*n \+ 1"), (2, 7, "makes n 2")):
        with pytest.raises(ConversionError, match=expected):
            model(torch.randn(x, 3), torch.randn(y, 3))


def test_declared_minimum_holds():
    model = torch2tfl.convert(nn.ReLU(), torch.randn(3), dynamic_shapes=[{0: Dim("n", min=2)}])
    with pytest.raises(ConversionError, match="at least 2"):
        model(torch.randn(1))


def test_auto_leaves_static_what_cannot_grow():
    interface = capture(nn.Conv2d(1, 2, 1), (torch.randn(1, 1, 8, 8),), {}, [[Dim.AUTO] * 4]).interface
    assert list(map(str, interface.inputs.tensors[0].shape)) == ["input_dim0", "1", "input_dim2", "input_dim3"]


def test_shapes_collection_and_variadic_arguments():
    class Net(nn.Module):
        def forward(self, *args, **extra):
            return args[0] + args[1] + extra["bias"]

    args, kwargs = (torch.randn(2, 3), torch.randn(3)), {"bias": torch.randn(2, 3)}
    collection = torch.export.ShapesCollection()
    collection[args[0]] = collection[kwargs["bias"]] = {0: N}
    for spec in (collection, ({0: N}, None, {0: N}), {"args": ({0: N}, None), "bias": {0: N}}):
        leaves = capture(Net(), args, kwargs, spec).interface.inputs.tensors
        assert [list(map(str, leaf.shape)) for leaf in leaves] == [["n", "3"], ["3"], ["n", "3"]]


def test_a_size_that_is_the_sum_of_two_others():
    module = Two(lambda x, y: torch.cat(x) + y)
    example = [torch.randn(3), torch.randn(4)], torch.randn(7)
    with pytest.warns(UserWarning, match="holds only where"):
        model = torch2tfl.convert(module, example, dynamic_shapes=([DYNAMIC, DYNAMIC], DYNAMIC))
    parts = [torch.randn(1), torch.randn(8)]
    torch.testing.assert_close(model(parts, torch.ones(9)), module(parts, torch.ones(9)))
    with pytest.raises(ConversionError, match="holds only where"):
        model(parts, torch.ones(8))


def flatten_by_length(x):
    return x.reshape(len(x), -1)


def flatten_one_row(x):
    return x.reshape(3)


@pytest.mark.parametrize(("function", "rows"), [(flatten_by_length, 4), (flatten_by_length, 1), (flatten_one_row, 1)])
def test_fixed_size_is_refused_with_its_line(function, rows):
    with pytest.raises(ConversionError, match="should be dynamic") as caught:
        torch2tfl.convert(Apply(function), torch.randn(rows, 3), dynamic_shapes=[{0: N}])
    assert caught.value.problems[0].line == function.__code__.co_firstlineno + 1


@pytest.mark.parametrize("saved", [False, True])
def test_guards_are_told_stored_and_enforced(saved, tmp_path):
    source, args, spec = Apply(lambda x: x * 2 if x.shape[0] % 2 == 0 else x * 3), (torch.randn(4),), [DYNAMIC]
    if saved:
        file = io.BytesIO()
        torch.export.save(torch.export.export(source, args, dynamic_shapes=spec), file)
        source, args, spec = torch.export.load(io.BytesIO(file.getvalue())), (), None
    with pytest.warns(UserWarning, match="x_dim0 % 2 == 0"):
        torch2tfl.convert(source, args, dynamic_shapes=spec).save(tmp_path / "even.tflite")
    model = torch2tfl.load(tmp_path / "even.tflite")
    assert model(torch.ones(6)).tolist() == [2] * 6
    with pytest.raises(ConversionError, match="x_dim0 % 2 == 0, and the inputs have x_dim0 = 5"):
        model(torch.ones(5))


def test_guard_narrows_a_declared_range():
    with pytest.warns(UserWarning, match="n is from 4 to 20"):
        model = torch2tfl.convert(Apply(lambda x: x if x.shape[0] > 3 else -x), torch.randn(8), dynamic_shapes=[{0: N}])
    with pytest.raises(ConversionError, match="from 4 to 20"):
        model(torch.randn(3))


def test_guards_about_strides_do_not_limit_the_file():
    module = nn.Sequential(nn.Conv2d(2, 2, 3, 2, 1), nn.Conv2d(2, 2, 3, 2, 1), nn.Flatten())
    result = capture(module, (torch.randn(1, 2, 16, 16),), {}, [{2: Dim("height"), 3: Dim("width")}])
    assert result.notices == []
    assert result.interface.sizes_of({"input": (1, 2, 1, 3)}) == {"height": 1, "width": 3}


def test_verification_catches_a_branch_on_size_one():
    module = Apply(lambda x: x * 2 if x.shape[0] > 1 else x * 3)
    with pytest.raises(ConversionError, match=r"(?s)On n = 1.*min=2"):
        torch2tfl.convert(module, torch.randn(4, 3), dynamic_shapes=[{0: N}])
    assert_runs(torch2tfl.convert(module, torch.randn(4, 3), dynamic_shapes=[{0: Dim("n", min=2)}]), module, (2, 3))


def test_verification_finds_the_smallest_size_that_runs():
    def picky(x):
        assert x.shape[0] >= 5
        return x.relu()

    model = torch2tfl.convert(nn.ReLU(), torch.randn(12, 3), dynamic_shapes=[{0: N}], verify=False)
    report = torch2tfl.verify(Apply(picky), model)
    tried = sorted(sizes["n"] for sizes in report.sizes)
    assert report and tried[0] == 5 and 12 in tried and tried[-1] == 20


def test_a_size_as_output_is_a_number():
    model = torch2tfl.convert(Apply(lambda x: (x + 1, x.shape[0] * 2)), torch.randn(3), dynamic_shapes=[{0: N}])
    assert [spec.shape for spec in model.signatures["serving_default"].outputs] == [("n",), ()]
    doubled = model(torch.randn(7))[1]
    assert (type(doubled), doubled) == (int, 14)


@pytest.mark.parametrize(
    "layer",
    [nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), nn.GRU(3, 4), nn.RNN(3, 4), nn.RNN(3, 4, 1, "relu")],
    ids=lambda layer: layer.mode,
)
@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_recurrent_layers_stay_whole_and_torch_is_left_as_it_was(layer):
    x, operator = torch.randn(2, 3, 3), getattr(torch.ops.aten, layer.mode.lower()).input
    torch.export.export(layer, (x,))
    kernels = dict(operator.py_kernels)
    program = capture(layer, (x,), {}, [{0: Dim("a"), 1: Dim("b")}]).program
    (node,) = program.graph.find_nodes(op="call_function", target=operator)
    assert [isinstance(n, torch.SymInt) for n in node.meta["val"][0].shape] == [True, True, False]
    assert operator.py_kernels == kernels
    torch.testing.assert_close(torch.export.export(layer, (x,)).run_decompositions().module()(x), layer(x))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"z": DYNAMIC}, "names 'z'"),
        ([DYNAMIC], "1 entries"),
        ({"x": {5: N}}, "axis 5"),
        ({"x": {0: "batch"}}, "torch.export.Dim"),
        ({"x": {0: N, 1: N}}, "both 4 and 3"),
        ({"x": {0: Dim("n", max=3)}}, "above its declared maximum"),
        ({"x": {0: Dim("n", min=5)}}, "below its declared minimum"),
        ({"x": {1: 2 * N}}, r"not of the form 2\*n"),
        ({"y": Dim.DYNAMIC}, "not a tensor"),
    ],
)
def test_bad_dynamic_shapes(spec, expected):
    with pytest.raises(ConversionError, match=expected):
        torch2tfl.convert(Two(torch.mul), (torch.randn(4, 3), 2), dynamic_shapes=spec)


def test_a_guard_with_a_number_beyond_int64():
    module = Two(lambda x, y: nn.functional.conv3d(x, y, padding="same", dilation=2))
    args, every = (torch.randn(1, 1, 10, 11, 12), torch.randn(1, 1, 1, 2, 5)), dict.fromkeys(range(5), Dim.AUTO)
    with pytest.raises(ConversionError, match="dynamic size"):
        torch2tfl.convert(module, args, dynamic_shapes=(every, every))


def halved_twice_and_written(x):
    x = x.clone()
    x.chunk(2)[-1].chunk(2)[-1].mul_(2)
    return x


@pytest.mark.filterwarnings("ignore:The file holds only")
@pytest.mark.parametrize(
    ("function", "example", "others"),
    [
        (lambda x: x.chunk(2), 2, (3, 4, 9)),
        (lambda x: x.chunk(4), 6, (9,)),  # three parts
        (lambda x: x.split(4), 8, (6, 7)),
        (lambda x: x.split(x.shape[0] // 2), 8, (4, 30)),
        (halved_twice_and_written, 16, (9, 10, 11)),
    ],
)
def test_parts_of_a_dynamic_axis(function, example, others):
    model = torch2tfl.convert(Function(function), torch.randn(example, 3), dynamic_shapes=(({0: Dim("n")},),))
    for x in (torch.randn(n, 3) for n in others):
        torch.testing.assert_close(model(x), function(x))


def test_an_output_that_empties_after_it_had_rows():
    def but_the_last(x):
        return x[:, :-1].repeat_interleave(2, -1), x[:, :-1].tanh().permute(2, 0, 1)

    model = torch2tfl.convert(Function(but_the_last), torch.randn(2, 6, 4), dynamic_shapes=(({1: Dim("n")},),))
    for x in (torch.randn(2, n, 4) for n in (5, 1, 3)):
        torch.testing.assert_close(model(x), but_the_last(x))
