"""Passes go wrong in combination, not alone."""

from torch.export import Dim

from support.converting import assert_converts
from support.random_graphs import program


def pytest_generate_tests(metafunc):
    quick, whole = (80, 1500) if metafunc.function is test_random_graph else (15, 60)
    metafunc.parametrize("seed", range(whole if metafunc.config.getoption("exhaustive") else quick))


def test_random_graph(seed):
    source, function, arguments = program(seed)
    print(source)
    assert_converts(function, *arguments(), also=[arguments()], tolerance=1e-3)


def test_random_graph_with_a_dynamic_batch(seed):
    sizes = [{0: batch} for batch in (5, 8, 2, 1)]
    source, function, arguments = program(seed, sizes=sizes)
    print(source)
    dynamic = [{0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}, None]
    assert_converts(function, *arguments(), also=map(arguments, sizes[1:]), dynamic=dynamic, tolerance=1e-3)
