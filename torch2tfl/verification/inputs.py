"""Fresh inputs that resemble the example enough to be valid."""

from collections.abc import Sequence

import torch
from torch import Tensor

LONGEST_SEQUENCE = 2**20


def resized(example: Tensor, shape: Sequence[int]) -> Tensor:
    """The example cut or repeated to a shape. Positions go on counting, and a triangular mask stays one."""
    if tuple(shape) == example.shape:
        return example
    if not example.numel():
        return torch.ones(tuple(shape), dtype=example.dtype)
    if _counts_up(example):
        return (example.flatten()[0] + torch.arange(shape[-1], dtype=example.dtype)).expand(*shape).clone()
    if _is_triangular(example):
        above = torch.ones(*shape[-2:], dtype=torch.bool).triu(1)
        first = example.flatten()
        return torch.where(above, first[1], first[0]).expand(*shape).clone()
    is_ordered = _is_longest_first(example)
    for axis, length in enumerate(shape):
        example = example.index_select(axis, torch.arange(length) % example.shape[axis])
    return example.sort(descending=True).values if is_ordered else example


def nudged(example: Tensor, generator: torch.Generator) -> Tensor:
    """Floats shrunk by one factor, which keeps their signs, order and symmetry. Masks and integers stay."""
    if not example.is_floating_point() or _is_two_valued(example):
        return example
    return example * (0.7 + 0.25 * torch.rand((), generator=generator))


def drawn(
    name: str, example: Tensor, shape: Sequence[int], table_rows: int | None, generator: torch.Generator
) -> Tensor:
    """New values of the example's kind. `table_rows` is the size of the embedding that the input indexes, if any."""
    if example.dtype in (torch.uint16, torch.uint32, torch.uint64):  # PyTorch has few operators for these
        return drawn(name, example.long(), shape, table_rows, generator).to(example.dtype)
    base = resized(example, shape)
    model = example if example.numel() else base
    if not base.numel() or base.is_complex() or _counts_up(model):
        return base
    if table_rows:
        return torch.randint(table_rows, base.shape, generator=generator).to(base.dtype)
    if _is_longest_first(model) and ("len" in name.lower() or model[0] > model[-1]):
        return _lengths(base, generator)
    if "mask" in name.lower() and len(model.unique()) <= 2:
        return _padding_mask(model, base, generator)
    if base.dtype == torch.bool or (base.is_floating_point() and _is_two_valued(model)):
        return base if _is_triangular(model) else _shuffled(base, generator)
    if not base.is_floating_point():
        return _integers(model, base, generator)
    return nudged(base, generator) if _is_structured(model) else _floats(model, base, generator)


def drawn_from(mean: Tensor, deviation: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Values with the statistics that the model itself has for this input."""
    noise = torch.randn(tuple(shape), generator=generator, dtype=mean.dtype)
    return resized(mean, shape) + resized(deviation, shape) * noise


def _floats(example: Tensor, base: Tensor, generator: torch.Generator) -> Tensor:
    values = example.double()
    low, high = float(values.min()), float(values.max())
    noise = torch.randn(base.shape, generator=generator, dtype=torch.float64)
    if low == high:  # zeros or ones say nothing of the range
        return (noise if low == 0 else low * (0.5 + noise.abs())).to(base.dtype)
    if low >= 0 or high <= 0:
        uniform = torch.rand(base.shape, generator=generator, dtype=torch.float64)
        return (low + (high - low) * uniform).to(base.dtype)
    return (values.mean() + values.std() * noise).to(base.dtype)


def _integers(example: Tensor, base: Tensor, generator: torch.Generator) -> Tensor:
    low, high = int(example.min()), int(example.max())
    if _is_sorted(example) and low < high:  # offsets, or boundaries
        return base
    if len(example.unique()) == example.numel() > 1:  # indices to write to must not repeat
        return _shuffled(base, generator)
    if low == high and example.dtype == torch.uint8:  # pixels
        low, high = 0, 255
    elif low == high:
        low, high = (1, high) if high > 1 else (min(low, 0), 1)
    return torch.randint(low, min(high + 1, 2**63 - 1), base.shape, generator=generator).to(base.dtype)


def _lengths(base: Tensor, generator: torch.Generator) -> Tensor:
    """The longest stays, as a model may count on its filling the batch. They repeat only if the example's do."""
    longest, count = int(base[0]), len(base) - 1
    others = torch.randint(1, longest + 1, (count,), generator=generator)
    if len(base.unique()) == len(base):
        others = 1 + torch.randperm(longest - 1, generator=generator)[:count]
    return torch.cat([base[:1], others.sort(descending=True).values.to(base.dtype)])


def _padding_mask(example: Tensor, base: Tensor, generator: torch.Generator) -> Tensor:
    """Rows that begin as the example's do, and end in padding. Masks of any other pattern are kept."""
    first = example.flatten()[0]
    if example.dim() not in (1, 2) or _is_triangular(example):
        return base
    same = example == first
    if not same[..., 0].all() or (same.int().diff() > 0).any():
        return base
    if same.all() and first not in (0, 1):
        return base
    padding = example[~same][0] if not same.all() else (first == 0).to(base.dtype)
    length = base.shape[-1]
    lengths = torch.randint((length + 1) // 2, length + 1, (*base.shape[:-1], 1), generator=generator)
    return torch.where(torch.arange(length) < lengths, first, padding)


def _shuffled(values: Tensor, generator: torch.Generator) -> Tensor:
    return values.flatten()[torch.randperm(values.numel(), generator=generator)].reshape(values.shape)


def _is_two_valued(x: Tensor) -> bool:
    return x.numel() > 2 and bool(((x == x.min()) | (x == x.max())).all()) and bool(x.min() != x.max())


def _is_sorted(x: Tensor) -> bool:
    return x.dim() > 0 and x.shape[-1] > 2 and bool((x[..., 1:] >= x[..., :-1]).all())


def _is_longest_first(x: Tensor) -> bool:
    """As the lengths of sequences are, for packing."""
    if x.dtype not in (torch.int32, torch.int64) or x.dim() != 1 or len(x) < 2:
        return False
    return bool((x.diff() <= 0).all() and x[-1] > 0 and x[0] <= LONGEST_SEQUENCE)


def _counts_up(x: Tensor) -> bool:
    return x.dtype in (torch.int32, torch.int64) and x.dim() > 0 and x.shape[-1] > 2 and bool((x.diff() == 1).all())


def _is_triangular(x: Tensor) -> bool:
    if x.dim() < 2 or x.shape[-1] != x.shape[-2] or x.shape[-1] < 2:
        return False
    below, above = x.flatten()[:2]
    return bool(below != above) and bool((x == torch.where(torch.ones(x.shape[-2:]).triu(1) > 0, above, below)).all())


def _is_structured(x: Tensor) -> bool:
    """Whether PyTorch might accept independent values in its place, yet give no defined answer for them."""
    if not x.isfinite().all():
        return True
    if x.dim() == 0 or x.min() == x.max():
        return False
    boxes = x.shape[-1] in (4, 5) and x.dim() > 1 and bool((x[..., -2:] >= x[..., -4:-2]).all())
    symmetric = x.dim() > 1 and x.shape[-1] == x.shape[-2] > 1 and torch.allclose(x, x.mT)
    return boxes or symmetric or _is_sorted(x)
