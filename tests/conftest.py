import pytest
import torch

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="all of OpInfo and many random graphs, not a slice")
    parser.addoption("--arm", action="store_true", help="the tests in the aarch64 runtime of `make test-arm`")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_mode_is_left_behind():
    yield
    assert not torch._C._len_torch_function_stack() and not torch._C._len_torch_dispatch_stack()
