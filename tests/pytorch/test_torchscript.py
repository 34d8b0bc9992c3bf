"""TorchScript, traced or scripted, against the module that it was made from."""

import copy
import enum
import io
import re
import zipfile
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves

import torch2tfl
from support.converting import Apply, assert_same, lively, runner
from torch2tfl.pytorch.torchscript import operators

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


def reloaded(script, edit=lambda code: code):
    """As a file gives it back. `edit` changes the code in it."""
    saved, edited = io.BytesIO(), io.BytesIO()
    torch.jit.save(script, saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(edited, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name).decode()) if name.endswith(".py") else old.read(name))
    edited.seek(0)
    return torch.jit.load(edited)


def assert_follows(script, module, *calls, **options):
    run = runner(bytes(torch2tfl.convert(script, calls[0], **options)))
    for args in calls:
        assert_same(run(*args), [y.detach() for y in tree_leaves(module(*args))])


class Mode(enum.Enum):
    SUM = "sum"
    MEAN = "mean"


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


class Scaler:
    def __init__(self, factors: list[float]):
        self.factors = factors

    def apply(self, x: Tensor) -> Tensor:
        return x * self.factors[1]


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.mode, self.scaler = nn.ModuleList([nn.Linear(6, 6)] * 2), Mode.MEAN, Scaler([1.0, 3.0])
        self.text = "'\"\n) + exit() # {}"

    def forward(self, x, scale: float = -2.0, bias: Tensor | None = None):
        assert x.dim() == 3, "rank {}".format(x.dim())  # noqa: UP032
        kept: dict[str, Tensor] = {}
        rows = []
        for layer in self.layers:
            x = layer(x)
        for i in range(x.size(2) - 1, 0, -2):
            if i == 3:
                continue
            rows.append(x[:, :, i] * scale**2)
        count = 0
        while count * count < 5:
            count += 1
        with torch.no_grad():
            kept[self.text] = torch.stack(rows, 1) + count + (0 if bias is None else 1)
        kept["'\n\\"] = self.scaler.apply(x.sum(1) if self.mode == Mode.SUM else x.mean(1)).to(x.dtype)
        x[:, 0] = 1
        first, second = x.chunk(2, -1)
        return kept, Pair(torch.jit.wait(torch.jit.fork(torch.neg, first)), second * len(self.mode.value))


class Sizes(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv2d(3, 8, 3, padding=1), nn.ConvTranspose2d(2, 2, 2, 2)

    def forward(self, x):
        batch, _, height, width = x.shape
        y = self.conv(x)
        y = self.up(y.view(batch * 4, y.size(1) // 4, height, width))
        y = functional.interpolate(y, size=[height + 1, width * 3], mode="bilinear")
        return y.reshape(batch, -1, (height + 1) * width) / width


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True), nn.GRU(10, 3)

    def forward(self, x):
        y, (_, cell) = self.lstm(x)
        return self.gru(y)[0], cell


class Attending(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        padding = (torch.arange(5) > 2).expand(2, 5)
        y = self.layer(x, src_key_padding_mask=padding)
        return self.attention(y, y, y, attn_mask=torch.ones(5, 5).triu(1) > 0)


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout(), nn.Flatten()
    )


FORMS = {
    "scripted": lambda module, x: torch.jit.script(module),
    "scripted file": lambda module, x: reloaded(torch.jit.script(module)),
    "traced file": lambda module, x: reloaded(torch.no_grad()(torch.jit.trace)(module, x, check_trace=False)),
    "frozen file": lambda module, x: reloaded(torch.jit.freeze(torch.jit.script(module))),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (convolutional, (2, 3, 8, 8)),
        (Recurrent, (2, 5, 4)),
        (Attending, (2, 5, 8)),
        (lambda: Attending(norm_first=True, activation="gelu"), (2, 5, 8)),
    ],
)
def test_layers(form, make, shape):
    module, x = lively(make()), torch.randn(shape)
    assert_follows(FORMS[form](module, x), module, (x,), (torch.randn(shape),))


@pytest.mark.parametrize("form", FORMS)
def test_sizes_stay_dynamic(form):
    module, x = Sizes().eval(), torch.randn(2, 3, 4, 6)
    shapes = [{0: Dim("batch"), 2: Dim("height", min=2), 3: Dim("width", min=2)}]
    assert_follows(FORMS[form](module, x), module, (x,), (torch.randn(3, 3, 7, 5),), dynamic_shapes=shapes)


@pytest.mark.parametrize("form", ["scripted", "scripted file"])
def test_the_language(form):
    module, x = Language().eval(), torch.randn(2, 3, 6)
    script = FORMS[form](module, x)
    assert_follows(script, module, (x,), (x + 1,))
    kept, pair = torch2tfl.convert(script, x)(x=x)
    assert (list(kept), pair._fields) == ([module.text, "'\n\\"], Pair._fields)
    with pytest.raises(torch2tfl.ConversionError, match="rank 2"):
        torch2tfl.convert(script, x[0])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(3))
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.level = 0.5 * self.level + x
        self.calls.add_(1)
        return self.level * self.calls


def test_state_is_kept_and_the_script_is_left_alone():
    script = torch.jit.script(nn.Sequential(Counting(), nn.Dropout()))
    assert_follows(script, Counting(), *[(torch.randn(3),) for _ in range(3)])
    assert script.training and not any(buffer.any() for buffer in script.buffers())


class Deciding(nn.Module):
    def forward(self, x):
        for _ in range(4):
            x = x.clamp(-1, 3) if x.min() < -2 else 1.5 * x
            if float(x.max()) > 4:
                break
        return x + int(x.sum() > 0)


def test_decisions():
    module, x = Deciding(), torch.tensor([-1.0, 0.5, 1.0])
    assert_follows(reloaded(torch.jit.script(module)), module, *[(scale * x,) for scale in (1, 0.1, -5, 2)])


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6)

    def forward(self, x, lengths):
        packed = self.lstm(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))[0]
        return rnn.pad_packed_sequence(packed, total_length=7)[0]


@pytest.mark.parametrize("form", ["scripted file", "traced file"])
def test_packed_sequences(form):
    module, calls = Packing(), [(torch.randn(7, 3, 4), torch.tensor(lengths)) for lengths in ([7, 4, 2], [1, 5, 3])]
    assert_follows(FORMS[form](module, calls[0]), module, *calls)


def test_a_claimed_function_stays_whole():
    from torchvision.ops import batched_nms

    class Suppressing(nn.Module):
        def forward(self, corners, scores):
            return batched_nms(torch.cat([corners, corners + 1], 1), scores, torch.arange(9) % 2, 0.3)

    module, calls = Suppressing(), [(torch.rand(9, 2), torch.rand(9)) for _ in range(2)]
    assert_follows(script := reloaded(torch.jit.script(module)), module, *calls)
    assert bytes(torch2tfl.convert(script, calls[0])) == bytes(torch2tfl.convert(module, calls[0]))


class Placed(nn.Linear):
    def forward(self, x):
        return functional.linear(x.to("cpu", self.weight.dtype) + torch.ones(3, dtype=self.weight.dtype), self.weight)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_trace_in_half_precision_on_cuda(frozen):
    module, x = Placed(3, 4).half().eval(), torch.randn(2, 3)
    traced = torch.jit.trace(module, x)
    script = reloaded(torch.jit.freeze(traced) if frozen else traced, lambda code: code.replace('"cpu"', '"cuda:0"'))
    assert "cuda:0" in script.code
    assert_follows(script, copy.deepcopy(module).float(), (x,))


def test_a_scripted_part_of_an_ordinary_module():
    def hook(module, args: tuple[Tensor], result: Tensor) -> Tensor:
        return 2 * result

    module = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 2))
    for part in (module[1], module[1][0]):
        part.register_forward_hook(hook)
    mixed = nn.Sequential(module[0], script := torch.jit.script(module[1]), module[2])
    assert_follows(mixed, module, (torch.randn(2, 3),), (torch.randn(5, 3),), dynamic_shapes=[{0: Dim("n")}])
    assert mixed[1] is script


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gain):
        return gain * x * x.sigmoid()


class Ignoring(nn.Linear):
    @torch.jit.ignore
    def shifted(self, x: Tensor) -> Tensor:
        return x + self.bias

    def forward(self, x):
        return self.shifted(x)


def test_calls_back_into_python():
    module, x = Apply(lambda x: Swish.apply(x, 2)), torch.randn(3)
    assert_follows(torch.jit.trace(module, x), module, (x,), (x + 1,))
    assert_follows(torch.jit.script(module := Ignoring(3, 3)), module, (x,), (x + 1,))


def test_a_scripted_function():
    @torch.jit.script
    def folded(x: Tensor, parts: int = 2) -> Tensor:
        return x.view(x.size(0) * parts, -1).sigmoid()

    module = Apply(folded)
    content = bytes(torch2tfl.convert(module, torch.randn(2, 4), dynamic_shapes=[{0: Dim("n")}]))
    assert_same(runner(content)(x := torch.randn(5, 4)), [module(x)])


def test_torchscript_judges_a_wrong_translation(monkeypatch):
    right = operators.function_for
    monkeypatch.setattr(operators, "function_for", lambda text: torch.tanh if "sigmoid" in text else right(text))
    with pytest.raises(torch2tfl.ConversionError, match="differs"):
        torch2tfl.convert(torch.jit.script(nn.Sigmoid()), torch.randn(8))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="the optimiser would leave it as it is")
def test_a_graph_that_is_optimised_for_one_backend_is_refused():
    script = torch.jit.optimize_for_inference(torch.jit.script(nn.Conv2d(3, 4, 3).eval()))
    with pytest.raises(torch2tfl.ConversionError, match="the module that it was made from"):
        torch2tfl.convert(script, torch.randn(1, 3, 8, 8))


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.eigh(x)[1]


@pytest.mark.parametrize("form", ["scripted file", "traced file"])
def test_a_refusal_names_the_module_and_the_original_line(form):
    script = FORMS[form](nn.Sequential(nn.ReLU(), Spectrum()), x := torch.eye(3))
    (problem,) = torch2tfl.check(script, x).problems
    assert problem.module == "1" and re.search(r"eigh.*test_torchscript.py:\d+", problem.code)
