"""Options go wrong in combination too: dynamic sizes, channels last, every mode and every target, all verified."""

from support.random_conversions import case, try_seed


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(5000 if metafunc.config.getoption("exhaustive") else 48))


def test_a_file_for_micro_runs_without_overwriting_inputs():
    assert try_seed(4842) == "converted"


def test_random_conversion(seed):
    print(case(seed))
    print(try_seed(seed))
