"""Constants in slabs, and half-precision checkpoints that stay so."""

import copy
import random

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch2tfl
from torch2tfl.ir.builder import Builder
from torch2tfl.ir.values import SLAB, Constant, SlabReader
from torch2tfl.ops import tfl
from torch2tfl.pytorch import HalfWeights, replace_tensors
from torch2tfl.quantize import rounding
from torch2tfl.sources.hubs import hf
from torch2tfl.sources.weights import load_weights

ROWS, COLUMNS = 4096, 512


class Allocations(TorchDispatchMode):
    """The most elements of any new tensor in memory."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        old = {x.untyped_storage().data_ptr() for x in tree_leaves(args) if type(x) is torch.Tensor}
        for x in tree_leaves(result):
            if type(x) is torch.Tensor and not x.is_meta and x.untyped_storage().data_ptr() not in old:
                self.largest = max(self.largest, x.numel())
        return result


class Computed(nn.Module):
    """Its weights are scaled, joined and transposed in `forward`, and take in a norm's gain and shift."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(COLUMNS)
        self.left, self.right = (nn.Parameter(torch.randn(COLUMNS, ROWS // 2)) for _ in range(2))
        for parameter in self.norm.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)

    def forward(self, x):
        return self.norm(x) @ torch.cat([self.left * 0.1, self.right], 1)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ROWS, COLUMNS)

    def forward(self, ids):
        return nn.functional.linear(self.table(ids).tanh(), self.table.weight)


def narrow(module):
    replace_tensors(module, lambda x: HalfWeights.of(x.bfloat16()) if x.ndim == 2 else x, parameters=True)
    return module


@pytest.mark.parametrize("mode", [None, "fp16", "dynamic-int8", "dynamic-int4"])
@pytest.mark.parametrize("build", [Computed, Tied])
def test_no_weight_is_worked_out_whole(build, mode, monkeypatch):
    module = narrow(build())
    x = torch.randn(1, COLUMNS) if build is Computed else torch.tensor([1, ROWS - 1])
    program, whole, tensor = torch.export.export(module, (x,)), [0], Constant.tensor

    def noted(constant):  # lowering runs where no dispatch mode can see it
        whole.append(0 if constant.stored is not None and constant.stored.dtype == constant.dtype else constant.numel())
        return tensor(constant)

    with monkeypatch.context() as patch, Allocations() as seen:
        patch.setattr(Constant, "tensor", noted)
        model = torch2tfl.convert(program, quantize=mode, verify=False)
    assert 0 < max(seen.largest, *whole) <= SLAB
    want = module(x)
    assert (model(x) - want).norm() < {None: 1e-5, "fp16": 1e-3, "dynamic-int8": 0.03}.get(mode, 0.15) * want.norm()


def random_step(x, plain, rng):
    axis = rng.randrange(x.ndim)
    match rng.randrange(6):
        case 0:
            perm = rng.sample(range(x.ndim), x.ndim)
            return tfl.transpose(x, perm=perm), plain.permute(perm)
        case 1:
            shape = [x.numel()]
            for _ in range(rng.randrange(4)):
                factor = rng.choice([n for n in range(1, 31) if shape[-1] % n == 0])
                shape[-1:] = factor, shape[-1] // factor
            return tfl.reshape(x, shape=shape), plain.reshape(shape)
        case 2:
            return tfl.reverse(x, axis=axis), plain.flip(axis)
        case 3:
            return tfl.concatenation([x, tfl.neg(x)], axis=axis), torch.cat([plain, -plain], axis)
        case 4:
            begin = [rng.randrange(n // 4 + 1) for n in x.shape]
            size = [n - start for n, start in zip(x.shape, begin, strict=True)]
            return tfl.slice(x, begin=begin, size=size), plain[tuple(slice(start, None) for start in begin)]
    factors = torch.randn([n if at == axis else 1 for at, n in enumerate(x.shape)])
    return tfl.mul(x, Constant.of(factors)), plain * factors


def test_any_box_of_any_recipe_is_that_of_the_whole():
    rng = random.Random(0)
    for _ in range(150):
        half = torch.randn(12, 10, 6, 30).bfloat16()
        x, plain = Constant.of(half, dtype=torch.float32), half.float()
        with Builder():
            for _ in range(4):
                x, plain = random_step(x, plain, rng)
        box = tuple(slice(*sorted(rng.sample(range(n + 1), 2))) for n in x.shape)
        assert torch.equal(SlabReader()(x, box), plain[box])
        x.slab = rng.randrange(2000, 9000)
        assert torch.equal(torch.cat([slab.flatten() for _, slab in x.slabs()]), plain.flatten())


def test_a_transpose_of_a_reshape_that_mixes_rows():
    plain = torch.randn(2048, 1024)
    with Builder():
        x = tfl.transpose(tfl.reshape(tfl.neg(Constant.of(plain)), shape=[1024, 2048]), perm=[1, 0])
    assert torch.equal(x.tensor(), -plain.view(1024, 2048).T)


def test_weights_of_several_signatures_are_rounded_once(monkeypatch):
    module, counted, nearest = Computed(), [], rounding.nearest
    monkeypatch.setattr(rounding, "nearest", lambda x, *rest: counted.append(x.numel()) or nearest(x, *rest))
    programs = {str(n): torch.export.export(module, (torch.randn(n, COLUMNS),)) for n in (1, 3)}
    assert len(bytes(torch2tfl.convert(programs, quantize="dynamic-int8"))) < 1.1 * ROWS * COLUMNS
    assert sum(counted) == ROWS * COLUMNS


def test_signatures_that_treat_a_weight_differently_keep_their_own():
    class Scaled(Tied):
        def forward(self, x, factor):
            return nn.functional.linear(x, self.table.weight * factor)

    module, x = Scaled(), torch.randn(1, COLUMNS)
    programs = {str(factor): torch.export.export(module, (x, factor)) for factor in (2.0, -3.0)}
    model = torch2tfl.convert(programs, quantize="dynamic-int8", verify=False)
    for factor in (2.0, -3.0):
        assert (model.signatures[str(factor)](x, factor) - module(x, factor)).norm() < 0.03 * module(x, factor).norm()


def test_a_write_to_a_widened_view_reaches_its_base():
    half = torch.randn(8, 6).half()
    x, want = HalfWeights.of(half), half.float()
    twin = copy.deepcopy(x)
    for tensor in (x, want):
        tensor.T[2:4].mul_(1.001)
    assert torch.equal(x, want)
    assert torch.equal(twin, half.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_checkpoint_stays_half_and_gives_the_float32_file(dtype, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 72, "intermediate_size": 64, "head_dim": 16, "vocab_size": 200}  # no half holds sqrt(72)
    config = transformers.Gemma3TextConfig(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, **sizes)
    transformers.Gemma3ForCausalLM(config).to(dtype).save_pretrained(tmp_path)
    source = hf.load(str(tmp_path), {}, pretrained=True)
    assert source.model.lm_head.weight.held().dtype == dtype
    plain = transformers.Gemma3ForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, use_cache=False)
    want = bytes(torch2tfl.convert(plain, kwargs=source.kwargs, verify=False))
    assert bytes(torch2tfl.convert(source.model, kwargs=source.kwargs)) == want
    assert hf.load(str(tmp_path), {"dtype": dtype}, pretrained=True).model.dtype == dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_given_weights_replace_widened_ones(dtype, tmp_path):
    module, given = narrow(Tied()), torch.randn(ROWS, COLUMNS).to(dtype)
    safetensors.torch.save_file({"table.weight": given}, tmp_path / "weights")
    load_weights(module, tmp_path / "weights")
    assert module.table.weight.held().dtype == dtype
    assert torch.equal(module.table.weight, given.float())
