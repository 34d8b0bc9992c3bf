"""Layers and losses that look things up by class or by token."""

from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.indexing import along, positions
from torch2tfl.decomps.registry import aten, register_by_name, register_decomp
from torch2tfl.decomps.scattering import tally, written
from torch2tfl.decomps.tracing import regions
from torch2tfl.decomps.tracing.symbols import item
from torch2tfl.ir.sizes import Size, known, same
from torch2tfl.ops import tfl

NONE, MEAN, SUM = range(3)  # as ATen numbers a loss's reduction
IMPOSSIBLE = -1e30  # the logarithm of 0, as a number that differences can be taken of


@register_decomp(aten.one_hot.default)
def one_hot(x: Tensor, classes: Size = -1) -> Tensor:
    classes = item(x.amax() + 1, 1) if same(classes, -1) else classes
    return (x.int()[..., None] == positions(classes)).long()


@register_decomp(aten.embedding_renorm.default)
def embedding_renorm(table: Tensor, ids: Tensor, most: float, p: float) -> Tensor:
    rows = table.index_select(0, ids.flatten())
    norm = torch.linalg.vector_norm(rows, p, 1, keepdim=True)
    return written(table, 0, ids.flatten(), torch.where(norm > most, rows * (most / (norm + 1e-7)), rows))


@register_decomp(aten.embedding_bag)
def public_embedding_bag(table: Tensor, *args: Any) -> tuple[Tensor, None, None, None]:
    """Here a negative padding index counts from the end. In the private forms it means none."""
    if len(args) == 8 and args[-1] is not None:
        args = (*args[:-1], args[-1] + table.shape[0] if args[-1] < 0 else args[-1])
    return embedding_bag(table, *args)


@register_decomp(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding: int | None = None,
) -> tuple[Tensor, None, None, None]:
    """The other results serve only the backward pass."""
    length, count = ids.shape[0], offsets.shape[0] - include_last_offset
    rows = table.index_select(0, ids) if weights is None else table.index_select(0, ids) * weights[:, None]
    bags = tally(offsets, length + 1).cumsum(0, dtype=torch.int32)[:length] - 1
    if padding is not None and not known(padding < 0):
        bags = torch.where(ids == padding, count, bags)  # a further bag, which is dropped
    empty = table.new_zeros(count + 1, table.shape[1])
    return written(empty, 0, bags, rows, ("sum", "mean", "amax")[mode], include_self=False)[:count], None, None, None


def _reduced(losses: Tensor, weights: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.sum() if reduction == SUM else losses.sum() / weights.sum()


def _at_target(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, Tensor]:
    """The weighted loss of each target, and its weight. Both are 0 where it is ignored."""
    axis, counts = min(x.ndim - 1, 1), target != ignored
    target = torch.where(counts, target, 0).int().view([*x.shape[:axis], *x.shape[axis + 1 :]])
    weights = counts.to(x.dtype) if weight is None else torch.where(counts, tfl.gather(weight, target, axis=0), 0)
    picked = x.gather(axis, target.unsqueeze(axis)).squeeze(axis)
    return torch.where(counts, -picked * weights, 0).view(target.shape), weights


@register_decomp(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss_forward(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN, ignored: int = -100
) -> tuple[Tensor, Tensor]:
    losses, weights = _at_target(x, target, weight, ignored)
    return _reduced(losses, weights, reduction), x.new_zeros(()) if reduction == NONE and x.ndim > 1 else weights.sum()


register_decomp(aten.nll_loss_nd, aten.nll_loss, aten.nll_loss2d)(lambda *args: nll_loss_forward(*args)[0])


@register_decomp(aten.cross_entropy_loss.default)
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignored: int = -100,
    smoothing: float = 0.0,
) -> Tensor:
    axis = min(x.ndim - 1, 1)
    x, classes = x.log_softmax(axis), x.shape[axis]
    weighted = x if weight is None else x * along(weight, axis, x.ndim)
    if target.is_floating_point():
        target = target * (1 - smoothing) + torch.scalar_tensor(smoothing) / classes if smoothing else target
        losses = -(weighted * target).sum(axis)
        return _reduced(losses, torch.ones_like(losses), reduction)
    losses, weights = _at_target(x, target, weight, ignored)
    if smoothing:
        losses = losses * (1 - smoothing) - torch.where(target != ignored, weighted.mean(axis), 0) * smoothing
    return _reduced(losses, weights, reduction)


@register_by_name("torch_nn::_linear_cross_entropy_batch_chunked")
def linear_cross_entropy(
    x: Tensor, matrix: Tensor, target: Tensor, bias: Tensor | None, weight: Tensor | None, reduction: str, *rest: Any
) -> tuple[Tensor, None, None, None]:
    """In one chunk, and without the gradients."""
    logits = aten.linear(x, matrix, bias)
    return cross_entropy(logits, target, weight, ["none", "mean", "sum"].index(reduction), *rest[:2]), None, None, None


register_by_name("torch_nn::_linear_cross_entropy_batch_chunked_no_reduction")(
    lambda *args: linear_cross_entropy(*args[:5], "none", args[5])[0]
)


@register_decomp(aten.ctc_loss.IntList, aten.ctc_loss.Tensor)
def ctc_loss(
    x: Tensor,
    targets: Tensor,
    frames: Any,
    lengths: Any,
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    """The forward recursion, over the targets with a blank before, between and after them."""
    shape, x = x.shape[1:-1], x if x.ndim == 3 else x[:, None]
    frames, lengths = (_vector(numbers) for numbers in (frames, lengths))
    state = positions(2 * targets.shape[-1] + 1)
    joined = targets.ndim == 1
    starts = lengths.cumsum(0, dtype=torch.int32) - lengths if joined else positions(x.shape[1]) * targets.shape[1]
    is_label = (state % 2 == 1) & (state // 2 < lengths[:, None])
    tokens = torch.cat([torch.full([1], blank, dtype=torch.int32), targets.flatten().int()])
    labels = tfl.gather(tokens, torch.where(is_label, starts[:, None] + state // 2 + 1, 0), axis=0)

    def earlier(y: Tensor, distance: int) -> Tensor:
        return tfl.gather(y, (state - distance).clamp(min=0), axis=1)

    may_skip = (state >= 2) & (labels != earlier(labels, 2))
    ways = torch.stack([mask.expand(labels.shape) for mask in (state >= 0, state >= 1, may_skip)])

    def advance(frame: Tensor, alpha: Tensor) -> list[Tensor]:
        paths = torch.where(ways, torch.stack([alpha, earlier(alpha, 1), earlier(alpha, 2)]), IMPOSSIBLE)
        later = paths.logsumexp(0) + tfl.gather(x, frame, axis=0).gather(1, labels)
        return [torch.where((frame < frames)[:, None], later.clamp(min=IMPOSSIBLE), alpha)]

    (alpha,) = regions.repeat(x.shape[0], advance, [torch.where(state == 0, 0.0, IMPOSSIBLE).expand(labels.shape)])
    losses = -torch.where((state + 1) // 2 == lengths[:, None], alpha, IMPOSSIBLE).logsumexp(1)
    losses = torch.where(losses > -IMPOSSIBLE / 2, 0.0 if zero_infinity else torch.inf, losses)
    if reduction == MEAN:
        return (losses / lengths.clamp(min=1)).mean()
    return losses.sum() if reduction == SUM else losses.view(shape)


def _vector(numbers: Any) -> Tensor:
    if isinstance(numbers, Tensor):
        return numbers.flatten().int()
    return torch.stack([torch.scalar_tensor(number, dtype=torch.int32) for number in numbers])
