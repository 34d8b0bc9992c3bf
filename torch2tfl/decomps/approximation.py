"""Smooth functions as polynomials, fitted at conversion to what PyTorch computes in float64."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from torch2tfl.decomps.tracing.tensor import untraced

Function = Callable[[Tensor], Tensor]
HIGHEST_DEGREE = 17


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def fitted(function: Function, x: Tensor, low: float, high: float) -> Tensor:
    """`function(x)` for `low <= x <= high`, to float32's precision of its mean size. It is not called on the ends."""
    centre, radius = (high + low) / 2, (high - low) / 2
    nodes = chebyshev.chebpts1(32)
    with untraced():
        series: Any = chebyshev.chebfit(nodes, function(torch.from_numpy(nodes * radius + centre)).numpy(), 31)
    series = chebyshev.chebtrim(series[: HIGHEST_DEGREE + 1], 3e-8 * np.abs(series).max())
    return polynomial((x - centre) * (1 / radius), chebyshev.cheb2poly(series).tolist())


def fitted_tail(function: Function, x: Tensor, low: float, shift: float = 0) -> Tensor:
    """`function(x)` for `x >= low`, if it has a limit at infinity. It is a polynomial in 1 / (x + shift)."""
    return fitted(lambda u: function(1 / u - shift), 1 / (x + shift), 0, 1 / (low + shift))
