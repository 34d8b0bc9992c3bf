"""Capturing torchvision's `batched_nms` whole. It branches on the number of boxes, which export cannot follow."""

import contextlib
import functools
import sys
from collections.abc import Iterator

import torch
from torch import Tensor


@contextlib.contextmanager
def batched_nms_whole() -> Iterator[None]:
    if (module := sys.modules.get("torchvision.ops.boxes")) is None:
        yield
        return
    _define()
    # Models import the function by name, so the function itself has to change.
    original, module.batched_nms.__code__ = module.batched_nms.__code__, _stand_in.__code__
    try:
        yield
    finally:
        module.batched_nms.__code__ = original


def _stand_in(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return torch.ops.torch2tfl_capture.batched_nms(boxes, scores, idxs, iou_threshold)


@functools.cache
def _define() -> None:
    @torch.library.custom_op("torch2tfl_capture::batched_nms", mutates_args=())
    def batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
        return sys.modules["torchvision.ops.boxes"].batched_nms(boxes, scores, classes, threshold)

    @batched_nms.register_fake
    def _(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
        torch._check(classes.ndim == 1, lambda: f"idxs should be a 1d tensor, got {classes.ndim}D")
        torch._check(classes.shape[0] == boxes.shape[0], lambda: "idxs should have one element for each box")
        return torch.ops.torchvision.nms(boxes, scores, threshold)
