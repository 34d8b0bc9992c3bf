"""The warning about int64 arithmetic that is narrowed to int32, on the way to an index."""

import pytest
import torch

import torch2tfl
from support.converting import Function

TABLE = torch.randn(1000, 4)
RISKY = {
    "hash": lambda ids: (ids[1:] * 50257 + ids[:-1]) % 1000,
    "small factor": lambda ids: (ids * 31 + 7) % 1000,
    "square": lambda ids: ids * ids % 1000,
    "large term": lambda ids: (ids + 2_000_000_000) % 1000,
    "running total": lambda ids: ids.cumsum(0) % 1000,
    "shift": lambda ids: (ids * 40503) >> 22,
    "clamp": lambda ids: (ids * 50000).clamp(0, 999),
    "through floats": lambda ids: ((ids * 50257).float() / 1e7).long(),
}
HARMLESS = {
    "positions from a mask": lambda mask: (mask.cumsum(0) * mask - 1).clamp(min=0) + 2,
    "masked positions": lambda mask: (mask.cumsum(0) - 1).masked_fill(mask == 0, 1),
    "relative positions": lambda at: (at[:, None] - at).clamp(-8, 8) + 8,
    "ring buffer": lambda at: (at + torch.arange(6)) % 1000,
    "bucket": lambda ids: (ids + 3) // 4,
    "flat index": lambda at: at[1:] * 5000 + at[:-1],
    "low bits": lambda ids: (ids * 50257) & 511,
}


@pytest.mark.parametrize("target", ["gpu", "micro"])
@pytest.mark.parametrize("name", RISKY | HARMLESS)
def test_only_a_wrap_that_changes_the_index_is_warned_of(name, target):
    index = (RISKY | HARMLESS)[name]
    verdict = torch2tfl.check(Function(lambda ids: TABLE[index(ids)]), torch.arange(6), target=target).targets[0]
    assert any("beyond 2**31" in warning.hint for warning in verdict.warnings) == (name in RISKY)
