"""Convert a function, run the file in the real interpreter with XNNPACK on and off, and compare with eager PyTorch."""

import copy

import tflite
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from torch.utils._pytree import tree_leaves

import torch2tfl

RESOLVERS = {"XNNPACK": OpResolverType.AUTO, "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES}
HUGE = 3e38  # builtin kernels give the largest float for infinity
NAMES = {code: name for name, code in vars(tflite.BuiltinOperator).items() if isinstance(code, int)}
TYPES = {code: name for name, code in vars(tflite.TensorType).items() if name.isupper()}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Apply(Function):
    """With one named argument, so that `dynamic_shapes` and input names are those of an ordinary module."""

    def forward(self, x):
        return self.function(x)


def convert(function, *args, dynamic=None, **options):
    """The file's bytes. `dynamic` has an entry for each argument, as `dynamic_shapes` has."""
    module = Function(function).eval()
    shapes = dynamic and (tuple(dynamic),)
    return bytes(torch2tfl.convert(module, args, dynamic_shapes=shapes, verify=False, **options))


def runner(content, resolver=OpResolverType.AUTO):
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver)

    def run(*args):
        inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        details = interpreter.get_input_details()
        for detail, x in zip(details, inputs, strict=True):
            interpreter.resize_tensor_input(detail["index"], list(x.shape), strict=True)
        interpreter.allocate_tensors()
        for detail, x in zip(details, inputs, strict=True):
            interpreter.set_tensor(detail["index"], x.detach().contiguous().numpy())
        interpreter.invoke()
        return [torch.from_numpy(interpreter.get_tensor(d["index"])[...]) for d in interpreter.get_output_details()]

    return run


def operators(content, subgraph=0):
    """The names of the file's operators, in order."""
    model = tflite.Model.GetRootAs(content)
    graph = model.Subgraphs(subgraph)
    codes = (model.OperatorCodes(graph.Operators(i).OpcodeIndex()) for i in range(graph.OperatorsLength()))
    return [NAMES[code.BuiltinCode()] for code in codes]


def assert_same(got, want, tolerance=1e-4, label=""):
    assert len(got) == len(want)
    for actual, expected in zip(got, want, strict=True):
        atol = rtol = 0
        if expected.is_floating_point():
            finite = expected[expected.isfinite()].abs().float()
            atol, rtol = tolerance * max(float(finite.median()) if finite.numel() else 0, 0.1), tolerance
            actual, expected = actual.clamp(-HUGE, HUGE), expected.float().clamp(-HUGE, HUGE)
        torch.testing.assert_close(
            actual, expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda m: f"{label}: {m}"
        )


def assert_converts(function, *args, also=(), dynamic=None, tolerance=1e-4, **options):
    """Check the file on `args`, then on each tuple in `also`. Returns the names of its operators."""
    content = convert(function, *args, dynamic=dynamic, **options)
    trials = [args, *also]
    with torch.no_grad():
        wanted = [
            [torch.as_tensor(x).clone() for x in tree_leaves(function(*copy.deepcopy(trial))) if x is not None]
            for trial in trials
        ]
    for label, resolver in RESOLVERS.items():
        run = runner(content, resolver)
        for trial, want in zip(trials, wanted, strict=True):
            assert_same(run(*trial), want, tolerance, label)
    return operators(content)


def snr(got, want):
    return float(20 * torch.log10(want.detach().norm() / (got - want.detach()).norm()))


def tensor_types(content, subgraph=0):
    return [[TYPES[x.Type()] for x in tensors] for tensors in inputs_of(content, subgraph)]


def lively(module):
    with torch.no_grad():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point() and tensor.min() == tensor.max():
                tensor.add_(torch.rand_like(tensor))
    return module.eval()


def inputs_of(content, subgraph=0):
    """For each operator, its input tensors."""
    graph = tflite.Model.GetRootAs(content).Subgraphs(subgraph)
    steps = map(graph.Operators, range(graph.OperatorsLength()))
    return [
        [graph.Tensors(step.Inputs(i)) for i in range(step.InputsLength()) if step.Inputs(i) >= 0] for step in steps
    ]
