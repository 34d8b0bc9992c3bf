"""Orthogonal polynomials, by their recurrences."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch2tfl.decomps.elementary import register_floating
from torch2tfl.decomps.tracing import regions
from torch2tfl.decomps.tracing.tensor import contents

aten = torch.ops.aten
MOST_UNROLLED = 16
Following = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # degree k + 1, from x, k and degrees k and k - 1


def _family(linear: Callable[[Tensor], Tensor], following: Following, shifted: bool = False) -> Callable[..., Tensor]:
    def rule(x: Tensor, degree: Tensor) -> Tensor:
        x, degree = x * 2 - 1 if shifted else x, degree.trunc()

        def step(k: Tensor, last: Tensor, before: Tensor) -> list[Tensor]:
            return [k + 1, torch.where(k < degree, following(x, k, last, before), last), last]

        ones = torch.ones_like(x + degree)
        state = [torch.ones(()), linear(x) * ones, ones]
        if (known := contents(degree)) is not None and known.max(initial=0) <= MOST_UNROLLED:
            for _ in range(1, int(known.max(initial=0))):
                state = step(*state)
        else:
            highest = degree.amax()
            state = regions.loop(lambda k, *_: k < highest, step, state)
        return torch.where(degree > 0, state[1], (degree == 0).float())

    return rule


def _chebyshev(x: Tensor, k: Tensor, last: Tensor, before: Tensor) -> Tensor:
    return 2 * x * last - before


for _kind, _slope, _offset in (("t", 1, 0), ("u", 2, 0), ("v", 2, -1), ("w", 2, 1)):
    for _prefix in ("", "shifted_"):
        _rule = _family(lambda x, a=_slope, b=_offset: x * a + b, _chebyshev, bool(_prefix))  # type: ignore[misc]
        register_floating(getattr(aten, f"special_{_prefix}chebyshev_polynomial_{_kind}"))(_rule)

register_floating(aten.special_hermite_polynomial_h)(_family(lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q)))
register_floating(aten.special_hermite_polynomial_he)(_family(lambda x: x, lambda x, k, p, q: x * p - k * q))
register_floating(aten.special_laguerre_polynomial_l)(
    _family(lambda x: 1 - x, lambda x, k, p, q: ((2 * k + (1 - x)) * p - k * q) / (k + 1))
)
register_floating(aten.special_legendre_polynomial_p)(
    _family(lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))
)
