"""Passes go wrong in combination, not alone."""

from converting import assert_converts
from random_graphs import program


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(1500 if metafunc.config.getoption("exhaustive") else 80))


def test_random_graph(seed):
    source, function, arguments = program(seed)
    print(source)
    assert_converts(function, *arguments(), also=[arguments()], tolerance=1e-3)
