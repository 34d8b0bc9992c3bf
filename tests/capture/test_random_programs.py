"""Random models with decisions, against eager PyTorch. `support.random_programs.source_of` shows a seed's model."""

import pytest

from support.random_programs import check


@pytest.mark.parametrize("seed", range(100, 112))
def test_a_random_program(seed):
    check(seed)
