"""The shortcuts are held against export without them."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from torch2tfl.pytorch.export_shortcuts import export_shortcuts


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.bare = nn.BatchNorm2d(3), nn.BatchNorm1d(3, affine=False)

    def forward(self, x):
        y = F.hardtanh_(self.norm(x)).add_(x).relu_()
        z = F.silu(self.norm(x.contiguous(memory_format=torch.channels_last)), inplace=True).add_(x[:, :1])
        return y, z, self.bare(x.flatten(2)), self.norm(x[..., ::2]), self.norm(x[:, :, :1, :1].clone())


class Views(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 6)

    def forward(self, x):
        y = self.linear(x.permute(0, 2, 1, 3)).view(8, -1).t()
        return y.reshape(3, 6, 8), y.reshape(-1), x.transpose(1, 2).unsqueeze(0).expand(5, -1, -1, -1, -1) @ x[0, 0]


class Selection(nn.Module):
    def forward(self, x):
        return x[x > 0].relu_(), torch.cond(x.sum() > 0, lambda x: x.clone().relu_(), torch.neg, (x,))


def described(module, shortcuts, **options):
    with export_shortcuts() if shortcuts else contextlib.nullcontext(), torch.no_grad():
        program = torch.export.export(module.eval(), (torch.ones(2, 3, 4, 4),), **options)
    keys = ("stack_trace", "nn_module_stack", "unbacked_bindings")
    notes = [[str(node.meta.get(key)) for key in keys] for node in program.graph.nodes]
    text = program.graph_module.print_readable(print_output=False, include_stride=True)
    return re.sub(r"<eval_with_key>\.\d+", "", f"{text}{notes}")


@pytest.mark.parametrize(
    ("module", "options"),
    [(Block(), {}), (Block(), {"dynamic_shapes": ({0: Dim.AUTO},)}), (Views(), {}), (Selection(), {})],
)
def test_the_program_is_the_same(module, options):
    text = described(module, True, **options)
    assert __file__ in text
    assert text == described(module, False, **options)


@pytest.mark.parametrize(
    "step",
    [
        nn.BatchNorm2d(5),
        lambda x: x[:, :1].clone().add_(x),
        lambda x: x.long().add_(x),
        lambda x: x.mT.view(-1),
        lambda x: x.expand(3, 3, 4, 4),
    ],
)
def test_what_export_rejects_stays_rejected(step):
    class Faulty(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = step

        def forward(self, x):
            return self.step(x)

    with pytest.raises((RuntimeError, ValueError)) as usual:
        described(Faulty(), False)
    with pytest.raises(usual.type, match=re.escape(str(usual.value))):
        described(Faulty(), True)
