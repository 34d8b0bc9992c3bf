import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from support.converting import assert_converts

ANY = Dim.DYNAMIC
X = torch.randn(3, 4, 5)
ROWS, COLUMNS = torch.tensor([[2], [-1], [0]]), torch.tensor([1, -4])


def test_embedding_is_one_gather():
    table = torch.randn(50, 8)
    assert assert_converts(lambda ids: F.embedding(ids, table), torch.randint(50, (2, 7))) == ["GATHER"]


@pytest.mark.parametrize(
    "read",
    [
        lambda x, i, j: x[i],
        lambda x, i, j: x[:, j],
        lambda x, i, j: x[i, j],
        lambda x, i, j: x[i, :, j],
        lambda x, i, j: x[..., i, j],
        lambda x, i, j: x[i, None, j, 1:],
        lambda x, i, j: x.take(i * j),
    ],
)
def test_advanced_indices_at_any_size(read):
    also = [(torch.randn(7, 5, 9), ROWS[:1], COLUMNS[1:])]
    assert_converts(read, X, ROWS, COLUMNS, dynamic=[{0: ANY, 1: ANY, 2: ANY}, {0: ANY}, {0: ANY}], also=also)


def test_a_mask_read_at_ranges_is_one_gather():
    def read(mask):
        batch, length = mask.shape
        return mask[torch.arange(batch)[:, None, None, None], torch.arange(length)[None, None, None]]

    mask = torch.rand(2, 9) > 0.5
    assert [name for name in assert_converts(read, mask) if name != "RESHAPE"] in ([], ["GATHER"])
    names = assert_converts(read, mask, dynamic=[{0: ANY, 1: ANY}], also=[(mask[:1, :1],)])
    assert "SELECT_V2" not in names


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_gather_with_a_smaller_index(dim):
    also = [(torch.randn(5, 3, 7), torch.randint(3, (1, 3, 1)))]
    dynamic = [{0: ANY, 1: ANY, 2: ANY}] * 2
    assert_converts(lambda x, i: x.gather(dim, i), X, torch.randint(3, (2, 3, 2)), dynamic=dynamic, also=also)


def test_gather_with_an_expanded_index_moves_rows():
    assert (
        assert_converts(lambda x, i: x.gather(1, i[..., None].expand(-1, -1, 5)), X, torch.randint(4, (3, 6)))[-1]
        == "GATHER"
    )


@pytest.mark.parametrize("descending", [False, True])
def test_topk_and_sort(descending):
    assert_converts(lambda x: (x.topk(2, 1, descending), x.sort(0, descending)), X)


def assign(x, key, value):
    x = x.clone()
    x[key] = value
    return x


@pytest.mark.parametrize(
    "write",
    [
        lambda x, i, y: assign(x, i, y),
        lambda x, i, y: assign(x, i - x.shape[0], 2.5),
        lambda x, i, y: assign(x, (i, slice(None), i), y[..., 0]),
        lambda x, i, y: assign(x, (slice(None), i), y[0, 0]),
        lambda x, i, y: x.index_put((i,), y, accumulate=True),
        lambda x, i, y: x.index_copy(0, i, y),
        lambda x, i, y: x.index_add(0, i, y, alpha=2),
        lambda x, i, y: x.index_fill(1, i, 7),
        lambda x, i, y: x.scatter(0, i[:, None, None].expand_as(y), y),
        lambda x, i, y: x.scatter(2, (y > 0).long()[:1], y),
        lambda x, i, y: x.masked_scatter(x[..., :1] > 0, x.flip(0)),
        lambda x, i, y: x.masked_scatter(x > 0, x.flip(0)),
    ],
)
def test_writes_with_duplicates_at_any_size(write):
    first = torch.randn(5, 4, 6), torch.tensor([1, 1, 0]), torch.randn(3, 4, 6)
    also = [(torch.randn(3, 4, 6), torch.tensor([2]), torch.randn(1, 4, 6))]
    count = Dim("count", max=4)
    assert_converts(write, *first, dynamic=[{0: ANY}, {0: count}, {0: count}], also=also)


@pytest.mark.parametrize("reduction", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_scatter_reductions(reduction, dtype):
    def scatter(x, i, y):
        return [x.scatter_reduce(1, i, y, reduction, include_self=flag) for flag in (False, True)]

    x, y = (torch.randint(-9, 9, (2, size)).to(dtype) for size in (5, 6))
    y[0, 0] = 2**40 + 1
    assert_converts(scatter, x, torch.tensor([[0, 3, 3, 0, 3, 1], [4, 4, 4, 4, 2, 2]]), y)


@pytest.mark.parametrize("count", [1, 8])
def test_a_cache_update_keeps_static_shapes(count):
    cache, new = torch.randn(1, 2, 256, 8), torch.randn(1, 2, count, 8)
    names = assert_converts(lambda c, at, k: c.index_copy(2, at, k), cache, torch.arange(count) + 5, new)
    assert ("DYNAMIC_UPDATE_SLICE" if count == 1 else "GATHER") in names
    assert "UNSORTED_SEGMENT_MAX" not in names


def test_a_large_scatter():
    index = torch.randint(5000, (20000,))
    assert_converts(lambda x, i, y: x.scatter(0, i, y), torch.randn(5000), index, torch.randn(20000))


def test_a_masked_write_of_one_value_keeps_static_shapes():
    def write(x):
        return assign(x, x > 0, 3), assign(x, (slice(None), x[0, :, 0] > 0), x[0, 0])

    assert "WHERE" not in assert_converts(write, X)


def written_diagonal(x):
    x = x.clone()
    x.diagonal(1, 1, 2).mul_(3)
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.tril(-1), x.triu(2), torch.eye(*x.shape[1:]), x[0].trace()),
        lambda x: (x.diagonal(1, 2, 0), x.diag_embed(-1, 0, 2), x[0, 0].diag()),
        lambda x: (x.unfold(2, 3, 1), x.unfold(2, 2, 2)),
        lambda x: x.diagonal_scatter(x.diagonal(-1) * 2, -1),
        written_diagonal,
    ],
)
def test_diagonals_and_windows_at_any_size(function):
    assert_converts(function, X, dynamic=[{0: ANY, 1: ANY, 2: ANY}], also=[(torch.randn(5, 7, 9),), (X[:1, :1],)])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_with_empty_bags_and_padding(mode):
    bag = torch.nn.EmbeddingBag(10, 4, mode=mode, padding_idx=3)
    first, other = (
        (torch.tensor([1, 3, 5, 3, 9]), torch.tensor([0, 0, 3, 4])),
        (torch.tensor([2]), torch.tensor([0, 1])),
    )
    assert_converts(bag, *first, dynamic=[{0: ANY}, {0: ANY}], also=[other])


def test_class_losses_at_any_batch():
    weight, batch = torch.rand(4), Dim("batch")

    def losses(x, target):
        smooth = F.cross_entropy(x, target, weight, ignore_index=1, label_smoothing=0.1)
        return smooth, F.nll_loss(x, target, reduction="none"), F.one_hot(target, 4)

    also = [(X[:1], torch.tensor([[0, 1, 2, 2, 0]]))]
    assert_converts(losses, X, torch.arange(15).view(3, 5) % 4, dynamic=[{0: batch}, {0: batch}], also=also)
