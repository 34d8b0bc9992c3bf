"""What follows from a singular value decomposition, whatever the signs of its vectors."""

from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.elementary import TINY
from torch2tfl.decomps.linalg import identity, is_vector
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.tracing import regions
from torch2tfl.errors import Unsupported
from torch2tfl.ir.sizes import greatest
from torch2tfl.ops import tfl

EPSILON = torch.finfo(torch.float32).eps
MOST_SWEEPS = 30


def _decomposed(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U, the singular values in no order, and V transposed: Jacobi's rotations of rows, until all are orthogonal."""
    count, width = a.shape[-2:]
    if count > width:
        u, values, vh = _decomposed(a.mT)
        return vh.mT, values, u.mT
    half, scale = (count + 1) // 2, a.abs().amax((-2, -1), keepdim=True).clamp(min=TINY)
    rows = torch.nn.functional.pad(torch.cat([a / scale, identity(count, a)], -1), (0, 0, 0, count % 2))
    # As in a round-robin tournament, one row stays and the others circle, so that each meets each in one sweep.
    circle, seats = [*range(1, half), *range(2 * half - 1, half - 1, -1)], list(range(2 * half))
    for seat, source in zip(circle, circle[1:] + circle[:1], strict=True):
        seats[seat] = source
    rounds = len(circle)

    def rotated(step: Tensor, last_busy: Tensor, rows: Tensor) -> list[Tensor]:
        top, bottom = rows[..., :half, :], rows[..., half:, :]
        pairs = (top, top), (bottom, bottom), (top, bottom)
        p, q, overlap = ((x[..., :width] * y[..., :width]).sum(-1, keepdim=True) for x, y in pairs)
        busy = overlap.abs() > 2 * EPSILON * (p * q).sqrt() + 1e-18
        cotangent = (q - p) / (2 * torch.where(busy, overlap, 1))
        tangent = torch.where(busy, 1 / (cotangent + (cotangent.square() + 1).sqrt().copysign(cotangent)), 0)
        secant = (1 + tangent.square()).sqrt()
        rows = torch.cat([(top - tangent * bottom) / secant, (bottom + tangent * top) / secant], -2)
        rows = tfl.gather(rows, torch.tensor(seats, dtype=torch.int32), axis=rows.ndim - 2)
        return [step + 1, torch.where(busy.any(), step, last_busy), rows]

    def unsettled(step: Tensor, last_busy: Tensor, _: Tensor) -> Tensor:
        return (step % rounds != 0) | ((step - last_busy <= rounds) & (step < rounds * MOST_SWEEPS))

    start = torch.zeros((), dtype=torch.int32)
    rows = regions.loop(unsettled, rotated, [start, start, rows])[2][..., :count, :]
    lengths = rows[..., :width].norm(dim=-1, keepdim=True)
    return rows[..., width:].mT, (lengths * scale)[..., 0], rows[..., :width] / lengths.clamp(min=TINY)


def _symmetric(a: Tensor, triangle: str = "L") -> Tensor:
    a = a if triangle.upper() == "L" else a.mT
    return a.tril() + a.tril(-1).mT


def _significant(a: Tensor, values: Tensor, atol: Any, rtol: Any) -> Tensor:
    absolute = torch.as_tensor(0.0 if atol is None else atol).float()
    default = torch.where(absolute > 0, 0, EPSILON * greatest(*a.shape[-2:]))
    return values > (values.amax(-1) * (default if rtol is None else rtol)).maximum(absolute)[..., None]


@register_decomp(aten._linalg_svd.default)
def svd(a: Tensor, full_matrices: bool = False, vectors: bool = True, *, driver: Any = None) -> Any:
    return NotImplemented if vectors else (torch.zeros(0), svdvals(a), torch.zeros(0))


@register_decomp(aten.linalg_svdvals.default)
def svdvals(a: Tensor, *, driver: Any = None) -> Tensor:
    values = _decomposed(a)[1]
    return values.topk(values.shape[-1]).values


@register_decomp(aten.linalg_eigvalsh.default)
def eigvalsh(a: Tensor, triangle: str = "L") -> Tensor:
    """Shifted until it is positive, a symmetric matrix has its eigenvalues for singular values."""
    a = _symmetric(a, triangle)
    shift = a.square().sum((-2, -1), keepdim=True).sqrt()
    u, _, _ = _decomposed(a + shift * identity(a.shape[-1], a))
    return -(-(u * (a @ u)).sum(-2)).topk(a.shape[-1]).values


@register_decomp(aten.linalg_pinv.atol_rtol_tensor, aten.linalg_pinv.atol_rtol_float)
def pinv(a: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    u, values, vh = _decomposed(_symmetric(a) if hermitian else a)
    return vh.mT * torch.where(_significant(a, values, atol, rtol), 1 / values, 0)[..., None, :] @ u.mT


@register_decomp(aten.linalg_matrix_rank.atol_rtol_tensor, aten.linalg_matrix_rank.atol_rtol_float)
def matrix_rank(a: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    return _significant(a, _decomposed(_symmetric(a) if hermitian else a)[1], atol, rtol).sum(-1)


@register_decomp(aten.linalg_lstsq.default)
def lstsq(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> tuple[Tensor, ...]:
    """The driver decides only which of the results are left empty."""
    driver, tall, vector = driver or "gelsy", a.shape[-2] > a.shape[-1], is_vector(b, a)
    if tall and driver in ("gelsd", "gelss"):
        raise Unsupported(f"The shape of the residuals of '{driver}' depends on the rank. Use 'gels' or 'gelsy'.")
    rcond, b = 0.0 if driver == "gels" else EPSILON if rcond and rcond < 0 else rcond, b[..., None] if vector else b
    x, nothing = pinv(a, rtol=rcond) @ b, torch.zeros(0)
    return (
        x[..., 0] if vector else x,
        (a @ x - b).square().sum(-2) if tall and driver == "gels" else nothing,
        nothing.long() if driver == "gels" else matrix_rank(a, rtol=rcond).expand(x.shape[:-2]),
        svdvals(a).expand(*x.shape[:-2], -1) if driver in ("gelsd", "gelss") else nothing,
    )


def matrix_sqrth(a: Tensor) -> Tensor:
    u, values, _ = _decomposed(_symmetric(a))
    return u * values.sqrt()[..., None, :] @ u.mT


if hasattr(aten, "linalg_matrix_sqrth"):  # not in every supported torch
    register_decomp(aten.linalg_matrix_sqrth.default)(matrix_sqrth)
