"""Dense linear algebra."""

import pytest
import torch
from torch import linalg
from torch.export import Dim

import torch2tfl
from support.converting import assert_converts, convert


def matrices(batch, n):
    """Well conditioned, but not to be solved without swapping rows."""
    a = (torch.randn(batch, n, n) * 0.3 / n**0.5 + torch.eye(n)).flip(-1)
    a[:, 0, 0] *= n == 1
    return (a,)


FUNCTIONS = {
    "solve": lambda a: (linalg.inv(a), linalg.solve(a, a[..., 0] + 1), linalg.solve(a, a[:, :2], left=False)),
    "det": lambda a: (linalg.det(a), *linalg.slogdet(a)),
    "cholesky": lambda a: torch.cholesky_solve(a, linalg.cholesky(a @ a.mT)),
    "lu": lambda a: (*linalg.lu(a), linalg.lu_solve(*linalg.lu_factor(a), a.mT, adjoint=True)),
    "qr": lambda a: linalg.qr(a + 0.01),
    "exp": lambda a: linalg.matrix_exp(a * 3),
    "singular": lambda a: (linalg.svdvals(a), linalg.pinv(a[:, :2]), linalg.eigvalsh(a), linalg.matrix_rank(a)),
}


@pytest.mark.parametrize("n", [3, 20])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_batch(name, n):
    assert_converts(FUNCTIONS[name], *matrices(2, n), dynamic=[{0: Dim.AUTO}], also=[matrices(1, n), matrices(5, n)])


def test_only_large_matrices_need_a_loop():
    assert "WHILE" not in assert_converts(linalg.inv, *matrices(2, 4))
    assert len(assert_converts(linalg.inv, *matrices(2, 64))) < 40


def test_singular_matrices():
    a = torch.tensor([[[1.0, 2, 3], [2, 4, 6], [1, 0, 1]], [[0, 0, 0]] * 3])
    assert_converts(lambda a: (linalg.det(a), linalg.inv_ex(a).info, linalg.cholesky_ex(a).info, linalg.pinv(a)), a)


@pytest.mark.parametrize("function", [linalg.svd, linalg.eigh])
def test_vectors_of_arbitrary_sign_are_refused(function):
    with pytest.raises(torch2tfl.ConversionError, match="eigensolver"):
        convert(function, torch.eye(3))
