"""Samples from the installed torch's OpInfo database, as functions of tensors that have one right answer."""

import math
import random
import re
import warnings
import zlib
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

FILE_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
# Only the shapes and dtypes of these are compared: they draw, or leave memory as it was.
UNREPEATABLE = re.compile(
    r"empty|^rand|dropout|rrelu|bernoulli|multinomial|^(log_)?normal|uniform|cauchy|exponential|geometric|lowrank"
    r"|fractional_max_pool|^resize_"
)
# The kernels promise nothing for NaN, so only these are given it, and only where they do away with it.
ABOUT_NAN = re.compile("nan|^fmax|^fmin|^is")
# Among equal elements, PyTorch picks an index by no rule.
TIES = re.compile(r"^(topk|kthvalue|median|nanmedian|mode|sort|argsort)$")
# These need their last two axes sorted, definite, well conditioned or free of duplicates, so only batches are resized.
STRUCTURED = re.compile(
    r"searchsorted|bucketize|cholesky|\blu|solve|inv(erse|_ex|$)|det|qr|unpool|linalg\.(cond|matrix_[prs]|lstsq|pinv)"
)


@dataclass(frozen=True)
class Sample:
    """A call. The tensors at the positions `free` among its flattened arguments are inputs, and the rest constants."""

    operator: object
    leaves: list
    spec: object
    free: list[int]
    summary: str

    @property
    def inputs(self):
        return tuple(self.leaves[position].clone() for position in self.free)

    @property
    def repeatable(self):
        args, kwargs = tree_unflatten(self.leaves, self.spec)
        dropout = args[10] if "multi_head_attention" in self.operator.name else kwargs.get("dropout_p")
        return not (dropout or UNREPEATABLE.search(self.operator.name))

    def __call__(self, *inputs):
        given = dict(zip(self.free, inputs, strict=True))
        args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(self.leaves)], self.spec)
        results = tree_leaves(self.operator.op(*args, **kwargs))
        return [torch.view_as_real(x.resolve_conj()) if _is_complex(x) else x for x in results]

    def answer(self, inputs):
        """What eager PyTorch gives, or None if that is no fair demand on a file."""
        if TIES.match(self.operator.name) and inputs[0].unique().numel() < inputs[0].numel():
            return None
        try:
            with torch.no_grad():
                outputs = self(*(x.clone() for x in inputs))
        except Exception:
            return None
        if not outputs or not all(map(_fits_a_file, outputs)):
            return None
        given = [x for x in (*self.leaves, *inputs) if isinstance(x, torch.Tensor)]
        if any(x.isnan().any() for x in given) and (
            any(x.isnan().any() for x in outputs) or not ABOUT_NAN.search(self.operator.name)
        ):
            return None
        return [x.detach().clone() for x in outputs]

    def resized(self, shapes):
        """Inputs of other shapes, filled with the sample's own elements so that they stay in the operator's domain."""
        if self.operator.name == "_segment_reduce":  # eager PyTorch trusts that the lengths add up
            return None
        inputs = []
        for x, shape in zip(self.inputs, shapes, strict=True):
            if x.shape != shape and STRUCTURED.search(self.operator.name):
                if x.shape[-2:] != shape[-2:]:
                    return None
                for axis, size in enumerate(shape[:-2]):
                    x = x.index_select(axis, torch.arange(size) % x.shape[axis])
            elif x.shape != shape:
                count = math.prod(shape)
                x = x.flatten()[torch.randperm(max(count, x.numel()))[:count] % x.numel()].view(shape)
                if x.is_floating_point() and TIES.match(self.operator.name):
                    x = x + torch.rand(shape)
            inputs.append(x)
        return tuple(inputs)


def operators(dtype):
    return {op.full_name: op for op in op_db if dtype in op.supported_dtypes("cpu")}


def samples(operator, dtype, seed, constants):
    """The usable samples, in a seeded order. With `constants`, every other one has only its first tensor as input."""
    seed = zlib.crc32(f"{operator.full_name} {seed}".encode())
    torch.manual_seed(seed)
    drawn = list(operator.sample_inputs("cpu", dtype, set_seed=False))
    random.Random(seed).shuffle(drawn)
    count = 0
    for one in drawn:
        leaves, spec = tree_flatten(((one.input, *one.args), one.kwargs))
        tensors = [position for position, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
        if tensors and all(_fits_a_file(leaves[i]) and leaves[i].dtype != torch.float64 for i in tensors):
            leaves = [x.detach().contiguous().clone() if i in tensors else x for i, x in enumerate(leaves)]
            sample = Sample(operator, leaves, spec, tensors[:1] if constants and count % 2 else tensors, one.summary())
            if sample.answer(sample.inputs) is not None:
                count += 1
                yield sample


def _is_complex(x):
    return isinstance(x, torch.Tensor) and x.is_complex()


def _fits_a_file(x):
    return isinstance(x, torch.Tensor) and x.layout == torch.strided and x.dtype in FILE_DTYPES and x.numel() > 0
