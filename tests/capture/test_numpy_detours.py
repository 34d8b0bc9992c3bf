"""Models that hand tensors to NumPy, and take the results back."""

import contextlib

import numpy as np
import pytest
import torch
from numpy import asarray
from torch import from_numpy
from torch.export import Dim

import torch2tfl
from support.converting import Apply, assert_converts

pytestmark = pytest.mark.filterwarnings("ignore:The model uses float64", "ignore:__array:DeprecationWarning")
TABLE = np.linspace(0, 1, 6)


def written(a):
    b = np.zeros_like(a)
    b[:, 1:] = a[:, :-1]
    b[b < 0] = 0
    b[::-1, 0] = a[:, 2]
    view = b[1]
    view *= 2
    corner = total = b[0, 0]
    total += 1
    b[0] = 5
    return b + corner + total


def filled(a):
    out, total = np.zeros(a.shape, np.float32), np.zeros(6)
    for i in range(len(a)):
        total += a[i]
        out[i] = total
    return out


STEPS = {
    "arithmetic": lambda a: [a * 2 - 1, 1 / (1 + np.exp(-a)), a**2, a // 0.3, abs(a) % 0.7, TABLE * a, a @ a.T, -a],
    "dtypes": lambda a: [
        *(a * np.float64(2), a * np.float32(2), (a > 0).sum(0), (a > 0).mean(0), a.astype(np.int32) / 2),
        *(a.astype("int32").sum(1), a.astype(int) * 1.5, a.astype(np.int32) * np.int64(2), np.sqrt(a.argmax(0))),
        *(np.sum(a, 0, dtype=np.float64), np.where(a > 0, 1, 0), np.where(a > 0, a, 0.0), np.where(a > 0, 1.0, 0.5)),
        *(a.astype(a.dtype), np.floor(a.argmax(0)), np.clip(a.argmax(0), 0.5, 2), (a > 0) & ~(a > 1), a + [1.0] * 6),
    ],
    "reductions": lambda a: [
        *(a.std(), a.var(1, ddof=1), a.max(axis=(0, 1), keepdims=True), np.median(a, 1), np.percentile(a, 30, axis=0)),
        *(np.linalg.norm(a, axis=1), np.cumsum(a), np.argmin(a), np.add.reduce(a), np.ptp(a, 0), np.average(a, 1)),
    ],
    "movement": lambda a: [
        *(a.reshape(2, -1), a.transpose(1, 0), a.flatten(), np.concatenate([a, TABLE[None]]), np.stack([a, a], -1)),
        *(np.expand_dims(a, 0).squeeze(), np.tile(a, 2), np.repeat(a, 2, 0), np.roll(a, 1, 1), np.flip(a, 1)),
        *(*np.split(a, 2), np.array([a[0], a[1]]), np.array([a.min(), a.max()]), np.diff(a), np.moveaxis(a, 0, 1)),
    ],
    "indexing": lambda a: [
        *(a[..., ::-1], a[None, 2:0:-1], a[:, -2::-2], a[:, 4:-9:-1], a[:, :-1:-1], a[[0, 2], 1:], a[a > 0]),
        *(a[np.arange(4), a.argmax(1)], np.sort(a)[:, ::-1], np.argsort(-a, axis=0), a[np.int64(1)], written(a)),
    ],
    "tables": lambda a: [
        *(np.interp(a, [-1, 0, 2], [3, 1, 2]), np.interp(TABLE, np.sort(a[0]), a[1], 7, 8), np.delete(a, [1, 3], 1)),
        *(np.digitize(a, [-1, 0, 1]), np.digitize(a, [1, 0], right=True), np.select([a > 1, a > 0], [a, -a], 4)),
        *(np.nanmean(np.where(a > 2, np.nan, a), 1), np.apply_along_axis(lambda row: np.outer(row, row[:2]), 0, a)),
    ],
    "new arrays": lambda a: [filled(a), np.eye(6)[a.argmax(1)], np.array([3, 5])[(a > 0) * 1], np.full(3, a.max())],
    "signals": lambda a: [
        *(np.abs(np.fft.rfft(a * np.hanning(6))), np.fft.fft(a).real, np.convolve(a[0], [1.0, 2.0, 3.0], "same")),
        *(np.pad(a, ((1, 0), (0, 2)), constant_values=3), np.pad(a, 2, "reflect"), np.pad(a, (1, 2), mode="edge")),
        *(np.log10(np.maximum(a, 1e-3)), a.clip(min=0), np.clip(a, -1, 1), np.round(a, 1), np.nan_to_num(a)),
        *(np.einsum("ij,kj->ik", a, a), np.dot(a, TABLE), np.outer(a[0], a[1]), np.arctan2(a, 2), np.sign(a)),
    ],
}


@pytest.mark.parametrize("kind", STEPS)
def test_results_and_dtypes_are_those_of_numpy(kind):
    dtypes = []

    def detour(x):
        results = STEPS[kind](x.detach().cpu().numpy())
        dtypes.append([y.dtype for y in results])
        return [torch.from_numpy(np.array(y)) for y in results]

    assert_converts(detour, torch.randn(4, 6), also=[(torch.randn(4, 6),)])
    assert dtypes[0] == dtypes[-1]


def test_ways_there_and_back():
    def detour(x):
        a = np.asarray(x) if isinstance(x.numpy(), np.ndarray) else None
        made = torch.tensor(a), torch.as_tensor(a, dtype=torch.int32), x.new_tensor(a * TABLE), from_numpy(asarray(x))
        legacy = torch.Tensor(a * TABLE), torch.FloatTensor(a).type(torch.FloatTensor), torch.LongTensor(a.argmax(1))
        mixed = np.exp(x), np.float64(2) * x, np.clip(x, 0, 1), x * a, x / a.max(), x * a.max().item(), x[a.argmax(0)]
        shared = x.clone()
        shared.numpy()[0] = 1
        np.array(shared)[1] = 2
        return *made, *legacy, *mixed, shared, torch.tensor([a.min(), a.max()]), torch.tensor(np.stack([x, x]))

    originals = np.asarray, torch.from_numpy, torch.FloatTensor, dict(vars(torch.Tensor))
    assert_converts(detour, torch.randn(4, 6), also=[(torch.randn(4, 6),)])
    assert (asarray, from_numpy, torch.FloatTensor, dict(vars(torch.Tensor))) == originals
    assert torch.Tensor([1, 2]).tolist() == [1, 2]


def test_dynamic_sizes():
    def detour(x):
        a = x.numpy()
        return torch.from_numpy((a - a.mean(0)).reshape(a.shape[0], 2, 3))

    assert_converts(detour, torch.randn(4, 6), also=[(torch.randn(9, 6),)], dynamic=[{0: Dim("rows")}])


def into_a_plain_array(a):
    out = TABLE.copy()
    out[0:] = a[0]
    return out


def swallowed(a):
    with contextlib.suppress(Exception):
        a = np.unwrap(a)
    return a


@pytest.mark.parametrize(
    ("step", "line"),
    [
        (lambda a: np.unwrap(a), "np.unwrap"),
        (lambda a: np.frombuffer(a.tobytes(), np.uint8).copy(), "tobytes"),
        (into_a_plain_array, r"out\[0:\] ="),
        (swallowed, "np.unwrap"),
    ],
)
def test_the_rest_is_refused_with_the_line(step, line):
    with pytest.raises(torch2tfl.ConversionError, match=rf"(?s)cannot be followed.*test_numpy_detours.py:\d+ .*{line}"):
        torch2tfl.convert(Apply(lambda x: torch.from_numpy(step(x.numpy()))), torch.randn(4, 6))


def test_an_array_is_no_output():
    with pytest.raises(torch2tfl.ConversionError, match="from_numpy"):
        torch2tfl.convert(Apply(lambda x: x.numpy() + 1), torch.randn(4))
