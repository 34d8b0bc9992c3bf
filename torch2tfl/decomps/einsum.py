"""`einsum` and its relatives, planned as matrix products."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch2tfl.decomps.operands import promote
from torch2tfl.decomps.registry import aten, register_complex, register_decomp
from torch2tfl.decomps.tracing.tensor import is_constant
from torch2tfl.ir.sizes import Size, is_one, numel, static

Labels = list[Any]  # one for each axis: a letter, or a number for an axis under an ellipsis
GUESSED_SIZE = 64  # for planning with a dynamic size


@dataclass(eq=False)
class Term:
    x: Tensor
    labels: Labels

    @property
    def sizes(self) -> dict[Any, Size]:
        return dict(zip(self.labels, self.x.shape, strict=True))

    def grouped(self, groups: Sequence[Labels]) -> Tensor:
        """With an axis for each group of labels. A label that the term lacks counts as an axis of size 1."""
        sizes = self.sizes
        ordered = self.x.permute([self.labels.index(label) for group in groups for label in group if label in sizes])
        return ordered.reshape([numel([sizes.get(label, 1) for label in group]) for group in groups])

    def spread(self, labels: Labels) -> Tensor:
        return self.grouped([[label] for label in labels])

    def summed(self, kept: Labels) -> "Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return Term(self.x.sum(axes, dtype=self.x.dtype), _among(self.labels, kept)) if axes else self


@dataclass
class Product:
    """left[batch, rows, inner] @ right[batch, inner, columns]"""

    left: Term
    right: Term
    batch: Labels
    rows: Labels
    inner: Labels
    columns: Labels

    @property
    def labels(self) -> Labels:
        return self.batch + self.rows + self.columns

    def _orders(self, term: Term, free: Labels) -> list[Labels]:
        """The kernel reads a matrix either way round."""
        return [_among(self.batch, term.labels) + matrix for matrix in (free + self.inner, self.inner + free)]

    def cost(self, wanted: Labels | None) -> tuple[int, ...]:
        """The elements to transpose. Among equals, larger matrices and weights on the right run faster."""
        sides = (self.left, self.rows), (self.right, self.columns)
        moved = [t.labels for t, free in sides if not is_constant(t.x) and t.labels not in self._orders(t, free)]
        moved += [self.labels] if wanted not in (None, self.labels) else []
        sizes = self.left.sizes | self.right.sizes
        turned = self.left.labels != self._orders(self.left, self.rows)[0]
        return sum(_volume(labels, sizes) for labels in moved), len(self.batch), is_constant(self.left.x), turned

    def computed(self) -> Term:
        def matrix(term: Term, first: Labels, second: Labels) -> Tensor:
            batch = [[label] for label in self.batch] if _among(self.batch, term.labels) else []
            if term.labels == _among(self.batch, term.labels) + second + first and first and second:
                return term.grouped([*batch, second, first]).mT
            return term.grouped([*batch, first, second])

        sizes = self.left.sizes | self.right.sizes
        product = matrix(self.left, self.rows, self.inner) @ matrix(self.right, self.inner, self.columns)
        return Term(product.reshape([sizes[label] for label in self.labels]), self.labels)


def _among(labels: Labels, others: Labels) -> Labels:
    return [label for label in dict.fromkeys(labels) if label in others]


def _without(labels: Labels, others: Labels) -> Labels:
    return [label for label in labels if label not in others]


def _volume(labels: Labels, sizes: dict[Any, Size]) -> int:
    return math.prod(sizes[label] if static(sizes[label]) else GUESSED_SIZE for label in set(labels))


def _products(a: Term, b: Term, kept: Labels) -> Iterator[Product]:
    """Ways to write the contraction. An axis of one side alone may be a batch axis too, which is broadcast."""
    shared, both = _among(a.labels, b.labels), a.labels + b.labels
    for (left, right), order in itertools.product([(a, b), (b, a)], [a.labels, b.labels, kept]):
        order = _among(_among(order, kept), both)
        own = [_without(term.labels, shared) for term in (left, right)]
        for cut, source in itertools.product(range(len(order) + 1), (left, right)):
            batch = _among(order[:cut] + _among(order, shared), kept)
            for rows, columns in (
                [_without(_among(first + free, free), batch) for free in own] for first in ([], kept)
            ):
                if bool(rows) == bool(own[0]) and bool(columns) == bool(own[1]):
                    yield Product(left, right, batch, rows, _without(_among(source.labels, shared), kept), columns)


def _paired(a: Term, b: Term, kept: Labels, last: bool) -> Term:
    if _without(a.labels, kept):
        return min(_products(a, b, kept), key=lambda product: product.cost(kept if last else None)).computed()
    labels = kept if last else _among(a.labels + b.labels, kept)
    return Term(a.spread(labels) * b.spread(labels), labels)


def _diagonal(x: Tensor, labels: Labels) -> Term:
    for first, second in itertools.combinations(range(len(labels)), 2):
        if labels[first] == labels[second]:
            return _diagonal(x.diagonal(0, first, second), [*_drop(labels, first, second), labels[first]])
    return Term(x, labels)


def _drop(labels: Labels, *axes: int) -> Labels:
    return [label for axis, label in enumerate(labels) if axis not in axes]


def contract(tensors: Sequence[Tensor], inputs: Sequence[Labels], output: Labels) -> Tensor:
    terms = list(map(_diagonal, promote(*tensors), inputs))
    sizes = {label: size for term in terms for label, size in term.sizes.items() if not is_one(size)}
    for position, term in enumerate(terms):  # an axis that is broadcast is as good as absent
        labels = [label for label, size in term.sizes.items() if not (is_one(size) and label in sizes)]
        terms[position] = Term(term.x.reshape([term.sizes[label] for label in labels]), labels)

    def needed(*by: Term) -> Labels:
        return output + [label for term in terms if term not in by for label in term.labels]

    def cost(pair: tuple[Term, Term]) -> tuple[bool, int]:
        """Pairs that share an axis come first, and of those the one with the least work and the smallest result."""
        labels, sizes = pair[0].labels + pair[1].labels, pair[0].sizes | pair[1].sizes
        outer = all(term.labels for term in pair) and len(set(labels)) == len(labels)
        return outer, _volume(labels, sizes) + 16 * _volume(_among(labels, needed(*pair)), sizes)

    terms = [term.summed(needed(term)) for term in terms]
    while len(terms) > 1:
        a, b = min(itertools.combinations(terms, 2), key=cost)
        terms = [*_without(terms, [a, b]), _paired(a, b, needed(a, b), last=len(terms) == 2)]
    return terms[0].spread(output)


@register_decomp(aten.einsum.default)
@register_complex(aten.einsum.default)
def einsum(equation: str, tensors: Sequence[Tensor], *, path: Any = None) -> Tensor:
    def labelled(text: str, rank: int) -> Labels:
        before, _, after = text.partition("...")
        return [*before, *range(len(before + after) - rank, 0), *after]

    left, arrow, right = equation.replace(" ", "").partition("->")
    inputs = [labelled(text, x.ndim) for text, x in zip(left.split(","), tensors, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    unnamed = len({label for labels in inputs for label in labels if isinstance(label, int)})
    return contract(tensors, inputs, labelled(right, len(right) - 3 + unnamed if "..." in right else len(right)))


@register_decomp(aten.tensordot.default)
def tensordot(x: Tensor, y: Tensor, x_dims: Sequence[int], y_dims: Sequence[int]) -> Tensor:
    partners = {theirs % y.ndim: ours % x.ndim for ours, theirs in zip(x_dims, y_dims, strict=True)}
    left, right = list(range(x.ndim)), [partners.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    return contract([x, y], [left, right], _without(left + right, list(partners.values())))


@register_decomp(aten.bilinear.default)
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = einsum("...i,oij,...j->...o", [x, weight, y])
    return product if bias is None else product + bias
