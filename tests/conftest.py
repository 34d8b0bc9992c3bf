import pytest
import torch

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="all of OpInfo and many random graphs, not a slice")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
