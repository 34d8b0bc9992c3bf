"""Libraries' functions that export records as one operator each, for a rule in `decomps/` to convert whole.

To add one, write the shapes of its results below, and register a rule by the name `torch2tfl_capture::FUNCTION`.
"""

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

NAMESPACE = "torch2tfl_capture"


@dataclass(frozen=True)
class _Claim:
    module: str
    shapes: Callable[..., Any]  # named as the function, with its parameters; their annotations make the schema


_CLAIMS: list[_Claim] = []


@contextlib.contextmanager
def claimed_functions() -> Iterator[None]:
    """Only a library that is imported can be in use."""
    with contextlib.ExitStack() as stack:
        for claim in _CLAIMS:
            if function := getattr(sys.modules.get(claim.module), claim.shapes.__name__, None):
                _define(function, claim.shapes)
                # Models import a function by name, so the function itself has to change.
                stack.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = _stand_in.__code__.replace(co_name=function.__name__)
        yield


def _stand_in(*args: Any, **kwargs: Any) -> Any:
    """This runs with the library's globals, and under the name of the function that it stands in for."""
    import sys

    import torch

    return getattr(torch.ops.torch2tfl_capture, sys._getframe().f_code.co_name)(*args, **kwargs)


def _define(function: Any, shapes: Callable[..., Any]) -> None:
    if hasattr(getattr(torch.ops, NAMESPACE), shapes.__name__):
        return
    # Other threads may call the function on real tensors during an export.
    own = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    own.__signature__ = inspect.signature(shapes)  # type: ignore[attr-defined]
    torch.library.custom_op(f"{NAMESPACE}::{shapes.__name__}", own, mutates_args=()).register_fake(shapes)


def _claim(module: str) -> Callable[[Callable[..., Any]], None]:
    return lambda shapes: _CLAIMS.append(_Claim(module, shapes))


@_claim("torchvision.ops.boxes")
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """It branches on the number of boxes."""
    torch._check(idxs.ndim == 1, lambda: f"idxs should be a 1d tensor, got {idxs.ndim}D")
    torch._check(idxs.shape[0] == boxes.shape[0], lambda: "idxs should have one element for each box")
    return torch.ops.torchvision.nms(boxes, scores, iou_threshold)


@_claim("torchvision.models.detection.roi_heads")
def paste_masks_in_image(masks: Tensor, boxes: Tensor, img_shape: Sequence[int], padding: int = 1) -> Tensor:
    """It loops over the boxes, and reads each one's corners as numbers."""
    torch._check(masks.shape[0] == boxes.shape[0], lambda: "there should be one mask for each box")
    return masks.new_empty(masks.shape[0], 1, *img_shape)


@_claim("torchvision.models.detection.roi_heads")
def heatmaps_to_keypoints(maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    """It loops over the boxes, and reads each one's size as numbers."""
    count, kinds = rois.shape[0], maps.shape[1]
    torch._check(maps.shape[0] == count, lambda: "there should be one set of heatmaps for each box")
    return maps.new_empty(count, 3, kinds, dtype=torch.float32).mT, maps.new_empty(count, kinds, dtype=torch.float32)


@_claim("torch2tfl.tasks.suppression")
def nms_survivors(boxes: Tensor, eligible: Tensor, overlap: float, most: int) -> Tensor:
    """It loops until no box is left."""
    return boxes.new_empty(boxes.shape[0])
