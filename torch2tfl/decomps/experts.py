"""The grouped product of mixture-of-experts layers: each run of rows has a matrix of its own."""

import torch
from torch import Tensor

from torch2tfl.decomps.registry import register_by_name
from torch2tfl.decomps.tracing.symbols import item
from torch2tfl.errors import Unsupported
from torch2tfl.ops import tfl


@register_by_name("aten::_grouped_mm")
@register_by_name("transformers::grouped_mm_fallback")
def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor | None = None, bias: None = None, *_: object) -> Tensor:
    """A matrix multiplies only its own rows, so the cost is that of the experts chosen. Rows after the last are 0."""
    if x.ndim != 2 or matrices.ndim != 3 or ends is None or bias is not None:
        raise Unsupported("Only rows times a stack of matrices converts, with offsets and no bias. Add the bias after.")
    bounds = torch.cat([ends.new_zeros(1), ends, ends.new_full((1,), x.shape[0])])
    counts = [item(count, 0) for count in bounds.diff()]
    parts = [
        tfl.slice(x, begin=[item(start, 0), 0], size=[count, x.shape[1]]) @ matrix
        for start, count, matrix in zip(bounds, counts, matrices, strict=False)
    ]
    rest = x.new_zeros(counts[-1], matrices.shape[2])
    return tfl.reshape(torch.cat([*parts, rest]), shape=[x.shape[0], matrices.shape[2]])
