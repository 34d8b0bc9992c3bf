"""Models that decide on tensors' values, run on inputs that go every way."""

import copy
import warnings

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import torch2tfl
from support.converting import assert_same
from torch2tfl.fileformat.reader import read_file
from torch2tfl.model import file_of


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.dense = nn.Linear(4, 4)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))
        for name, part in parts.items():
            self.register_buffer(name, part) if isinstance(part, torch.Tensor) else setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def inputs(*shape):
    generator = torch.Generator().manual_seed(1)
    steps = [(scale, shift) for scale in (0.1, 1, 3, 10) for shift in (0, 1, -1, 0, 0, 0)]
    return [(torch.randn(shape, generator=generator) + shift) * scale for scale, shift in steps] + [torch.zeros(shape)]


def follows(module, calls=None, example=None, **options):
    """Returns how many IF operators the file has, and the notices."""
    calls = calls or inputs(3, 4)
    reference = copy.deepcopy(module).eval()
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        model = torch2tfl.convert(module, (calls[0] if example is None else example,), verify=False, **options)
    for number, x in enumerate(calls):
        with torch.no_grad():
            want = [torch.as_tensor(y) for y in tree_leaves(reference(x.clone()))]
        assert_same([torch.as_tensor(y) for y in tree_leaves(model(x))], want, label=f"call {number}")
    graphs = read_file(file_of(model).path).subgraphs
    return sum(op.name == "IF" for graph in graphs for op in graph.operators), "\n".join(
        str(n.message) for n in notices
    )
