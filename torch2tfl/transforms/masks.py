"""Telling masked scores from real ones, for quantizing and for judging the result."""

from torch import Tensor

MASKED = 5e3  # masks are -1e4 at the mildest
APART = 100  # and at least so many times the values that they stand among


def is_signal(x: Tensor) -> Tensor:
    """Not infinities or NaN, nor the -1e9 of masked scores, beside which any error in the others would look small."""
    finite = x.abs() < 1e30
    ordinary = finite & (x > -MASKED)
    reach = float(x[ordinary].abs().max()) if ordinary.any() else 0
    return ordinary if reach and (x[finite & ~ordinary] < -APART * reach).all() else finite
