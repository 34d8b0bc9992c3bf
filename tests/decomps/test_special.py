"""Elementary and special functions, held to a relative error over their whole range."""

import math

import pytest
import torch
from torch import special

from support.converting import HUGE, RESOLVERS, assert_converts, convert, operators, runner

POSITIVE = torch.cat([torch.logspace(-20, 20, 161), torch.linspace(0, 30, 1201), torch.tensor([1e-3, 88.0])])
LINE = torch.cat([POSITIVE, -POSITIVE])
MODERATE = LINE[LINE.abs() < 100]
UNIT = torch.cat([LINE[LINE.abs() <= 2], 1 - torch.logspace(-7, 0, 99)])

# The function, where it is tried, and the absolute error allowed beside the relative one, for zeros away from 0.
FUNCTIONS = [
    *((f, LINE, 0) for f in (torch.erf, torch.expm1, torch.log1p, torch.sinh, torch.cosh, torch.asinh, torch.acosh)),
    *((f, LINE, 0) for f in (torch.atan, torch.exp2, torch.erfc, special.erfcx, special.i0e, special.i1e)),
    *((f, UNIT, 0) for f in (torch.asin, torch.acos, torch.atanh, torch.erfinv, special.ndtri)),
    *((f, MODERATE, 0) for f in (torch.i0, special.i1, special.log_ndtr, special.modified_bessel_k0)),
    *((f, MODERATE, 0) for f in (special.modified_bessel_k1, special.scaled_modified_bessel_k1)),
    *((f, MODERATE, 3e-6) for f in (special.bessel_j0, special.bessel_j1, special.bessel_y0)),
    *((f, LINE, 3e-6) for f in (torch.log2, torch.log10, torch.lgamma, torch.digamma)),
    (special.bessel_y1, MODERATE, 3e-6),
    (torch.tan, UNIT * 0.75, 0),
]


@pytest.mark.parametrize(("function", "x", "atol"), FUNCTIONS, ids=[case[0].__name__ for case in FUNCTIONS])
def test_precision(function, x, atol):
    content, want = convert(function, x), function(x.double()).float().clamp(-HUGE, HUGE)
    for resolver in RESOLVERS.values():
        got = runner(content, resolver)(x)[0].clamp(-HUGE, HUGE)
        wrong = ~torch.isclose(got, want, rtol=1e-5, atol=atol + 1e-36, equal_nan=True)
        assert not wrong.any(), torch.stack([x, got, want], 1)[wrong][:6]


def test_activations_need_only_operators_that_xnnpack_takes():
    content = convert(lambda x: (x.erf(), x.log1p(), x.expm1(), x.log10()), LINE)
    taken = {"ADD", "SUB", "MUL", "DIV", "SQUARE", "TANH", "EXP", "LOG", "MINIMUM", "MAXIMUM", "ROUND", "ABS", "NEG"}
    assert set(operators(content)) <= taken


def test_logarithms_are_exact_at_powers():
    twos, tens = torch.arange(-100.0, 100), torch.arange(-30.0, 30)
    powers = 2**twos, (10 ** tens.double()).float()
    assert_converts(lambda x, y: (x.log2(), y.log10()), *powers, tolerance=0)


def test_pairs_with_zeros_and_infinities():
    x = torch.tensor([0.0, -0.0, 1, -2.5, 1e-20, 1e30, -math.inf, math.inf])
    assert_converts(lambda x, y: (x.logaddexp(y), x.copysign(y), x.signbit(), x.hypot(y)), x[:, None], x)


def test_an_infinite_side_wins_over_nan():
    x = torch.tensor([math.inf, math.nan, -math.inf])
    assert_converts(torch.hypot, x, torch.tensor([math.nan, math.inf, math.nan]))


def test_parts_of_floats():
    x = torch.cat([LINE, 2 ** torch.arange(-60.0, 127)])
    assert_converts(lambda x: (*x.frexp(), x.nextafter(x.flip(0)), torch.ldexp(*x.frexp())), x, tolerance=0)


def test_incomplete_gamma():
    a = torch.tensor([0, 0.01, 0.5, 1, 2.9, 3, 20, 1000, 10000])
    x = torch.cat([a, a * 0.98, a * 1.03 + 1, torch.tensor([-1, 1e9])])
    assert_converts(lambda a, x: (a.igamma(x), a.igammac(x)), a[:, None], x)


def test_polygamma_on_both_sides_of_zero():
    x = torch.cat([torch.arange(-9.0, 9) + 0.3, torch.arange(-9.0, 9)])
    assert_converts(lambda x: [x.polygamma(order) for order in range(4)], x, tolerance=1e-3)


def test_polynomial_of_a_fixed_degree_needs_no_loop():
    assert "WHILE" not in assert_converts(lambda x: special.legendre_polynomial_p(x, 5), torch.randn(9))
