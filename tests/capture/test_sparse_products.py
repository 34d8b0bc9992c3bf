"""Products with sparse matrices."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torch2tfl
from support.converting import Apply, assert_converts

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def matrix(rows=9, columns=6, density=0.2):
    return torch.randn(rows, columns) * (torch.rand(rows, columns) < density)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("density", [0, 0.2, 0.9])
def test_products(layout, density):
    a, bias = matrix(density=density).to_sparse(layout=layout), torch.randn(9, 4)

    def products(x):
        left = torch.sparse.mm(a, x), torch.spmm(a, x), a @ x, a.mm(x), torch.matmul(a.to(x.device), x), a.mv(x[:, 0])
        sums = torch.addmm(bias, a, x, beta=0.5, alpha=2), torch.sparse.addmm(bias, a, x)
        return *left, *sums, x.t() @ a.t(), (a @ x).t().mm(a), F.linear(x.t(), a), (a * 2) @ x, a.to_dense() @ x

    assert_converts(products, torch.randn(6, 4))


@pytest.mark.parametrize("kind", ["buffer", "parameter", "attribute", "list"])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_the_file_stays_small_and_the_module_as_it_was(kind, layout):
    class Convolution(nn.Linear):
        def forward(self, x):
            edges = self.edges[0] if kind == "list" else self.edges
            return edges @ super().forward(x) / edges.shape[0]

    layer, edges = Convolution(4, 4), matrix(400, 400, 0.01).to_sparse(layout=layout)
    if kind == "buffer":
        layer.register_buffer("edges", edges)
    else:
        layer.edges = {"parameter": nn.Parameter(edges), "attribute": edges, "list": [edges]}[kind]
    module, x = nn.Sequential(layer), torch.randn(400, 4)
    names = list(module.state_dict())
    model = torch2tfl.convert(module, torch.randn(400, 4))
    torch.testing.assert_close(model(x), module(x))
    assert len(bytes(model)) < 40_000 and list(module.state_dict()) == names


def test_a_matrix_that_forward_makes():
    places = torch.tensor([[0, 2, 2, 4, 2], [1, 0, 5, 3, 0]])

    def attend(x):
        coo = torch.sparse_coo_tensor(places, x[places[1], 0].exp(), (5, 6)).coalesce()
        csr = torch.sparse_csr_tensor(torch.tensor([0, 2, 2, 5]), torch.tensor([0, 1, 2, 3, 5]), x[:5, 1], (3, 6))
        return coo.t() @ torch.sparse.mm(coo, x), csr @ x, coo.to_dense(), x[:5, :1].expand(5, 6) + coo

    assert_converts(attend, torch.randn(6, 4))


def test_a_dynamic_batch():
    a = matrix().to_sparse()
    assert_converts(lambda x: x @ a, torch.randn(3, 9), also=[(torch.randn(1, 9),)], dynamic=[{0: Dim("batch")}])


def test_other_uses_are_refused_with_the_line():
    a = matrix().to_sparse()
    with pytest.raises(torch2tfl.ConversionError, match=r"(?s)test_sparse_products.py.*to_dense"):
        torch2tfl.convert(Apply(lambda x: (a * x).to_dense()), torch.randn(9, 6))
