"""Products with sparse matrices during export, as a gather and a sum by row. The file holds only the entries."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torch2tfl.errors import Unsupported
from torch2tfl.pytorch.dispatch import outside_export

BYTES_RATIO = 3  # an entry is a row, a column and a value

_PRODUCTS = {"mm", "matmul", "mv", "spmm", "dsmm", "_sparse_mm", "__matmul__"}
_SUMS = {"addmm", "addmv", "_sparse_addmm"}
_OF_THE_TYPE = {"shape", "size", "dim", "ndim", "dtype", "device", "layout", "is_sparse", "is_cuda", "requires_grad"}
_CASTS = {"to", "float", "double", "type_as", "cpu", "detach", "clone"}
_HINT = """\
A sparse tensor is followed only as a matrix in a product with a dense one: mm, matmul, addmm or linear.
Do this step once, in __init__, or call to_dense() first."""


def set_sparse_tensors_aside(module: torch.nn.Module) -> None:
    """As plain attributes, they keep their values in export, and stay out of the program. A `Snapshot` undoes it."""
    for one in module.modules():
        stores: tuple[dict[str, Any], ...] = one._buffers, one._parameters
        for store in stores:
            for name in [name for name, x in store.items() if _is_sparse(x)]:
                vars(one)[name] = store.pop(name).detach()


@dataclass(frozen=True)
class _Entries:
    """Those of a matrix. Several at one place add up."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[int, int]

    def transposed(self) -> "_Entries":
        return _Entries(self.columns, self.rows, self.values, (self.shape[1], self.shape[0]))

    def dense(self) -> Tensor:
        return self.values.new_zeros(self.shape).index_put((self.rows, self.columns), self.values, accumulate=True)

    def times(self, x: Tensor) -> Tensor:
        axis = max(x.ndim - 2, 0)
        torch._check(x.shape[axis] == self.shape[1], lambda: f"{self.shape} and {x.shape} cannot be multiplied")
        if not isinstance(self.rows, FakeTensor) and self.shape[0] * self.shape[1] <= BYTES_RATIO * self.rows.shape[0]:
            return self.dense() @ x
        terms = x.index_select(axis, self.columns) * (self.values if x.ndim == 1 else self.values[:, None])
        return terms.new_zeros(*x.shape[:axis], self.shape[0], *x.shape[axis + 1 :]).index_add(axis, self.rows, terms)

    def after(self, x: Tensor) -> Tensor:
        return self.transposed().times(x) if x.ndim == 1 else self.transposed().times(x.mT).mT


class SparseProducts(TorchFunctionMode):
    """What is done to constant sparse tensors alone is computed at once.

    A matrix that `forward` makes from traced tensors is an empty stand-in, whose entries are kept here.
    """

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, tuple[Tensor, _Entries]] = {}
        self._constant: dict[int, tuple[Tensor, _Entries]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.sparse_coo_tensor:
            return self._coo(*args, **kwargs)
        if func is torch.sparse_csr_tensor:
            return self._csr(*args, **kwargs)
        if not any(map(_is_sparse, (*args, *kwargs.values()))):
            return func(*args, **kwargs)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in ("to", "type_as") and _is_sparse(args[0]) and args[1:] and isinstance(args[1], Tensor):
            func, args = Tensor.to, (args[0], args[1].dtype)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        writes = (name.endswith("_") and not name.endswith("__")) or name in ("__set__", "__setitem__")
        if name in _OF_THE_TYPE or (not writes and all(_is_sparse(x) and id(x) not in self._made for x in tensors)):
            with outside_export():
                return func(*args, **kwargs)
        if name in _PRODUCTS and len(args) == 2 and not kwargs:
            return self._product(*args)
        if name == "__rmatmul__":
            return self._product(args[1], args[0])
        if name in _SUMS and len(args) == 3 and not _is_sparse(args[0]) and "out" not in kwargs:
            product, beta = self._product(*args[1:]) * kwargs.get("alpha", 1), kwargs.get("beta", 1)
            return product + beta * args[0] if beta else product
        if func is F.linear and len(args) >= 2:
            x, weight, bias = (*args, kwargs.get("bias"))[:3]
            product = self._product(
                x, self._stand_in(self._entries(weight).transposed()) if _is_sparse(weight) else weight.t()
            )
            return product if bias is None else product + bias
        return self._derived(name, func, args, kwargs)

    def _derived(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """The steps that lead from one matrix to another, on the way to a product."""
        if name in ("mul", "__mul__", "__rmul__") and len(args) == 2:
            matrix, factor = args if _is_sparse(args[0]) else args[::-1]
            if not isinstance(factor, Tensor) or (factor.ndim == 0 and not _is_sparse(factor)):
                entries = self._entries(matrix)
                return self._stand_in(replace(entries, values=entries.values * factor))
        elif name in ("add", "sub") and len(args) == 2 and isinstance(args[0], Tensor) and not _is_sparse(args[0]):
            return func(args[0], self._entries(args[1]).dense(), **kwargs)
        elif args and _is_sparse(args[0]):
            entries = self._entries(args[0])
            if name in ("t", "T", "mT") or (name == "transpose" and args[2:] and (args[1] - args[2]) % 2):
                return self._stand_in(entries.transposed())
            if name in _CASTS:
                return self._stand_in(replace(entries, values=func(entries.values, *args[1:], **kwargs)))
            if name in ("coalesce", "to_sparse_csr", "to_sparse_coo"):
                return args[0]
            if name == "to_dense":
                return entries.dense()
        raise Unsupported(_HINT)

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        if _is_sparse(a) == _is_sparse(b):
            raise Unsupported(_HINT)
        return self._entries(a).times(b) if _is_sparse(a) else self._entries(b).after(a)

    def _entries(self, x: Tensor) -> _Entries:
        if known := self._made.get(id(x)) or self._constant.get(id(x)):
            return known[1]
        with outside_export():
            if x.ndim != 2 or x.dense_dim():
                raise Unsupported(_HINT)
            coo = x.detach().to_sparse_coo().coalesce()
            rows, columns = (part.int() for part in coo.indices())
            entries = _Entries(rows, columns, coo.values().clone(), (x.shape[0], x.shape[1]))
        self._constant[id(x)] = x, entries
        return entries

    def _stand_in(self, entries: _Entries) -> Tensor:
        dtype = entries.values.dtype
        with outside_export():
            x = torch.empty(entries.shape, dtype=dtype, layout=torch.sparse_coo)
        self._made[id(x)] = x, entries
        return x

    def _coo(self, indices: Any, values: Any, size: Any = None, *, dtype: Any = None, **_: Any) -> Tensor:
        indices, values = torch.as_tensor(indices), torch.as_tensor(values, dtype=dtype)
        if size is None or len(size) != 2 or values.ndim != 1:
            raise Unsupported("A sparse tensor that `forward` makes must be a matrix, with its size given.")
        return self._stand_in(_Entries(indices[0], indices[1], values, (int(size[0]), int(size[1]))))

    def _csr(self, crow_indices: Any, col_indices: Any, *args: Any, **kwargs: Any) -> Tensor:
        ends, columns = torch.as_tensor(crow_indices)[1:].long(), torch.as_tensor(col_indices).long()
        rows = torch.searchsorted(ends, torch.arange(columns.shape[0]), right=True)
        return self._coo(torch.stack([rows, columns]), *args, **kwargs)


def _is_sparse(x: Any) -> bool:
    """Export's own stand-ins are left to lowering, which refuses them."""
    if type(x) not in (Tensor, torch.nn.Parameter):
        return False
    with torch._C.DisableTorchFunction():
        return bool(x.layout not in (torch.strided, torch._mkldnn))  # type: ignore[attr-defined]
