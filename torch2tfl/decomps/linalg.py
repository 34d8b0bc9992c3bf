"""Dense linear algebra by elimination, a column a step and the whole batch at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.tracing import regions
from torch2tfl.ir.sizes import Size, broadcast_shapes, least, same_shape, static
from torch2tfl.ops import tfl

MOST_UNROLLED = 6
Step = Any  # an int, or in a loop a tensor of rank 0


def sweep(count: Size, body: Callable[..., Sequence[Tensor]], *state: Tensor) -> Sequence[Tensor]:
    """`for k in range(count): state = body(k, *state)`"""
    if not static(count) or count > MOST_UNROLLED:
        return regions.repeat(count, body, state)
    for k in range(count):
        state = tuple(body(k, *state))
    return state


def line(a: Tensor, k: Step, dim: int) -> Tensor:
    """A row or a column, which keeps its axis."""
    return a.narrow(dim, k, 1) if isinstance(k, int) else tfl.gather(a, k[None], axis=dim % a.ndim)


def positions(a: Tensor) -> tuple[Tensor, Tensor]:
    return torch.arange(a.shape[-2], dtype=torch.int32)[:, None], torch.arange(a.shape[-1], dtype=torch.int32)


def identity(n: Size, like: Tensor) -> Tensor:
    at = torch.arange(n, dtype=torch.int32)
    return (at[:, None] == at).float().expand(*like.shape[:-2], n, n)


def same_batch(*matrices: Tensor) -> list[Tensor]:
    batch = broadcast_shapes(*(x.shape[:-2] for x in matrices))
    return [x.expand(*batch, *x.shape[-2:]) for x in matrices]


def is_vector(b: Tensor, a: Tensor) -> bool:
    """Whether the right-hand side `b` of equations with the matrices `a` holds vectors."""
    return b.ndim == 1 or same_shape(b.shape, a.shape[:-1])


def _diagonal(a: Tensor) -> Tensor:
    return a.diagonal(0, -2, -1)


def _first(failed: Tensor) -> Tensor:
    """LAPACK's `info`: the first position that failed, counted from 1, or else 0."""
    return torch.cat([torch.zeros_like(failed[..., :1]), failed], -1).int().argmax(-1).int()


def _swapped(a: Tensor, k: Step, other: Tensor) -> Tensor:
    rows, _ = positions(a)
    chosen = torch.where(rows == other, a, 0).sum(-2, keepdim=True)
    return torch.where(rows == k, chosen, torch.where(rows == other, line(a, k, -2), a))


def _eliminated(a: Tensor, count: Size, pivot: bool = True) -> tuple[Tensor, Tensor]:
    """L and U in one matrix, and the row that each step swapped in. Columns past `count` just follow along."""
    (rows, columns), steps = positions(a), torch.arange(count, dtype=torch.int32)

    def step(k: Step, a: Tensor, swaps: Tensor) -> list[Tensor]:
        if pivot:
            best = torch.where(rows >= k, line(a, k, -1).abs(), -1).argmax(-2, keepdim=True).int()
            a, swaps = _swapped(a, k, best), torch.where(steps == k, best[..., 0], swaps)
        row = line(a, k, -2)
        corner = line(row, k, -1)
        factors = line(a, k, -1) * (rows > k) / corner.masked_fill(corner == 0, 1)
        return [torch.where((rows > k) & (columns == k), factors, a - factors * (row * (columns > k))), swaps]

    a, swaps = sweep(least(count, a.shape[-2] - 1), step, a, steps.expand(*a.shape[:-2], count))
    return a, swaps


def _permutation(pivots: Tensor, n: Size) -> Tensor:
    """The matrix that does LAPACK's swaps to the rows of another."""
    swaps = pivots[..., None, :] - 1
    return sweep(pivots.shape[-1], lambda k, p: [_swapped(p, k, line(swaps, k, -1))], identity(n, swaps))[0]


@register_decomp(aten.linalg_solve_triangular.default)
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    n, (rows, columns) = a.shape[-1], positions(a)
    diagonal = torch.ones(1) if unitriangular else _diagonal(a)
    factors = torch.where(rows < columns if upper else rows > columns, a, 0) / diagonal[..., None, :]

    def step(k: Step, x: Tensor) -> list[Tensor]:
        k = n - 1 - k if upper else k
        return [x - line(factors, k, -1) * line(x, k, -2)]

    return sweep(n - 1, step, same_batch(a, b)[1])[0] / diagonal[..., None]


@register_decomp(aten.triangular_solve.default)
def triangular_solve(b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False) -> Any:
    x = solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return x, same_batch(a, b)[0]


@register_decomp(aten.linalg_lu_factor_ex.default)
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    lu, swaps = _eliminated(a, least(*a.shape[-2:]), pivot)
    return lu, swaps + 1, _first(_diagonal(lu) == 0)


@register_decomp(aten.lu_unpack.default)
def lu_unpack(lu: Tensor, pivots: Tensor, data: bool = True, order: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    (rows, columns), count, nothing = positions(lu), least(*lu.shape[-2:]), torch.zeros(0)
    lower = torch.where(rows > columns, lu, (rows == columns).float()).narrow(-1, 0, count)
    factors = (lower, lu.triu().narrow(-2, 0, count)) if data else (nothing, nothing)
    return _permutation(pivots, lu.shape[-2]).mT if order else nothing, *factors


@register_decomp(aten.linalg_lu.default)
def lu(a: Tensor, *, pivot: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    return lu_unpack(*lu_factor(a, pivot=pivot)[:2], order=pivot)


@register_decomp(aten.linalg_lu_solve.default)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return lu_solve(lu, pivots, b.mT, adjoint=not adjoint).mT
    order = _permutation(pivots, lu.shape[-1])
    if adjoint:
        halfway = solve_triangular(lu.mT, b, upper=False)
        return order.mT @ solve_triangular(lu.mT, halfway, upper=True, unitriangular=True)
    return solve_triangular(lu, solve_triangular(lu, order @ b, upper=False, unitriangular=True), upper=True)


@register_decomp(aten.linalg_solve_ex.default)
def solve_ex(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    vector, n = is_vector(b, a), a.shape[-1]
    a, b = (a, b[..., None] if vector else b) if left else (a.mT, b.mT)
    both, _ = _eliminated(torch.cat(same_batch(a, b), -1), n)
    x = solve_triangular(both.narrow(-1, 0, n), both.narrow(-1, n, b.shape[-1]), upper=True)
    return x[..., 0] if vector else x if left else x.mT, lu_factor(a)[2]


@register_decomp(aten.linalg_inv_ex.default)
def inv_ex(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    return solve_ex(a, identity(a.shape[-1], a))


def _determinant_factors(a: Tensor) -> Tensor:
    lu, swaps = _eliminated(a, a.shape[-1])
    return torch.where(swaps == positions(a)[1], _diagonal(lu), -_diagonal(lu))


@register_decomp(aten.linalg_slogdet.default)
def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    factors = _determinant_factors(a)
    return factors.sign().prod(-1), factors.abs().log().sum(-1)


@register_decomp(aten.linalg_cholesky_ex.default)
def cholesky_ex(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    rows, _ = positions(a)

    def step(k: Step, a: Tensor) -> list[Tensor]:
        corner, below = line(line(a, k, -1), k, -2), torch.where(rows > k, line(a, k, -1), 0)
        return [a - below / torch.where(corner > 0, corner, 1) * below.mT]

    (reduced,) = sweep(a.shape[-1] - 1, step, a.mT if upper else a)
    lower = (reduced / _diagonal(reduced).sqrt()[..., None, :]).tril()
    return lower.mT if upper else lower, _first(~(_diagonal(reduced) > 0))


@register_decomp(aten.cholesky_solve.default)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


register_decomp(aten.linalg_solve.default)(lambda a, b, left=True: solve_ex(a, b, left=left)[0])
register_decomp(aten.linalg_det.default)(lambda a: _determinant_factors(a).prod(-1))
register_decomp(aten.cholesky_inverse.default)(
    lambda a, upper=False: cholesky_solve(identity(a.shape[-1], a), a, upper)
)
if hasattr(aten, "cholesky"):  # until torch 2.13
    register_decomp(aten.cholesky.default)(lambda a, upper=False: cholesky_ex(a, upper=upper)[0])


@register_decomp(aten.linalg_cross.default)
def cross(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    return (x * y.roll(-1, dim) - x.roll(-1, dim) * y).roll(-1, dim)


@register_decomp(aten.linalg_matrix_exp.default)
def matrix_exp(a: Tensor) -> Tensor:
    """A Taylor series of the matrix scaled to a norm of at most 2, squared as often as it was halved."""
    halvings = (a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True).log2().ceil() - 1).clamp(0, 128)
    small, total = a * (-halvings).exp2(), identity(a.shape[-1], a)
    for k in range(14, 0, -1):
        total = small @ total * (1 / k) + identity(a.shape[-1], a)

    def squared(x: Tensor, left: Tensor) -> list[Tensor]:
        return [torch.where(left > 0, x @ x, x), left - 1]

    return regions.loop(lambda _, left: (left > 0).any(), squared, [total, halvings])[0]


def _reflected(b: Tensor, normal: Tensor, tau: Tensor) -> Tensor:
    return b - normal * tau * (normal.mT @ b)


@register_decomp(aten.geqrf.default)
def geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    """Householder's reflections, with LAPACK's signs."""
    (rows, columns), count = positions(a), least(*a.shape[-2:])

    def step(k: Step, a: Tensor, taus: Tensor) -> list[Tensor]:
        column = line(a, k, -1)
        corner, below = line(column, k, -2), column * (rows > k)
        rest = below.square().sum(-2, keepdim=True)
        length = torch.where(rest == 0, corner, -(corner.square() + rest).sqrt().copysign(corner))
        tau, below = torch.where(rest == 0, 0, 1 - corner / length), below / (corner - length).masked_fill(rest == 0, 1)
        column = torch.where(rows < k, column, torch.where(rows == k, length, below))
        a = torch.where(columns > k, _reflected(a, below + (rows == k), tau), torch.where(columns == k, column, a))
        return [a, torch.where(torch.arange(count) == k, tau[..., 0], taus)]

    a, taus = sweep(count, step, a, torch.zeros(*a.shape[:-2], count))
    return a, taus


@register_decomp(aten.ormqr.default)
def ormqr(normals: Tensor, taus: Tensor, b: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    if not left:
        return ormqr(normals, taus, b.mT, True, not transpose).mT
    (rows, columns), count = positions(normals), taus.shape[-1]
    normals = torch.where(rows > columns, normals, (rows == columns).float())

    def step(k: Step, b: Tensor) -> list[Tensor]:
        k = k if transpose else count - 1 - k
        return [_reflected(b, line(normals, k, -1), line(taus[..., None, :], k, -1))]

    return sweep(count, step, b)[0]


@register_decomp(aten.linalg_householder_product.default)
def householder_product(normals: Tensor, taus: Tensor, width: Size | None = None) -> Tensor:
    rows, columns = positions(normals)
    columns = columns if width is None else torch.arange(width, dtype=torch.int32)
    return ormqr(normals, taus, same_batch((rows == columns).float(), normals)[0])


@register_decomp(aten.linalg_qr.default)
def qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    (normals, taus), width = geqrf(a), a.shape[-2] if mode == "complete" else least(*a.shape[-2:])
    q = torch.zeros(0) if mode == "r" else householder_product(normals, taus, width)
    return q, normals.triu().narrow(-2, 0, width)
