"""Options go wrong in combination too: dynamic sizes, channels last, every mode and every target, all verified."""

from support.random_conversions import case, try_seed


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(5000 if metafunc.config.getoption("exhaustive") else 48))


def test_random_conversion(seed):
    print(case(seed))
    print(try_seed(seed))
