"""torchvision's detectors, run part by part: their own `forward` keeps a number of boxes that depends on the data."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch2tfl.errors import require
from torch2tfl.tasks.suppression import Scored, nms_survivors


@dataclass(frozen=True)
class Kind:
    """`decode` takes the model, its `ImageList` and its features, and gives boxes in that list's pixels."""

    decode: Callable[[Any, Any, dict[str, Tensor]], Scored]
    classes: Callable[[Any], int]
    proposes: bool = False

    def read(self, model: Any, images: Any) -> Scored:
        batch, _ = model.transform(list(images))
        features = model.backbone(batch.tensors)
        boxes, scores = self.decode(model, batch, dict(features) if isinstance(features, Mapping) else {"0": features})
        height, width = batch.image_sizes[0]
        return Scored((boxes / torch.tensor([width, height] * 2)).clamp(0, 1), scores)


def kind_of(model: Any) -> Kind | None:
    """None too where a subclass has changed how boxes are chosen, as running the parts would miss that."""
    bases = [kind.__name__ for kind in type(model).__mro__ if _is_torchvisions(kind)]
    kind = next((_KINDS[name] for name in bases if name in _KINDS), None)
    parts = [model, model.rpn, model.roi_heads] if kind and kind.proposes else [model]
    steps = (getattr(part, name, None) for part in parts for name in _STEPS)
    if kind is None or not all(_is_torchvisions(step) for step in steps if step):
        return None
    return None if kind.proposes and not _is_torchvisions(type(model.roi_heads.box_roi_pool)) else kind


def _is_torchvisions(code: Any) -> bool:
    return getattr(code, "__module__", "").startswith("torchvision.")


def _heads(model: Any, images: Any, features: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
    maps = list(features.values())
    return {name: x[0] for name, x in model.head(maps).items()}, model.anchor_generator(images, maps)[0]


def _ssd(model: Any, images: Any, features: dict[str, Tensor]) -> Scored:
    heads, anchors = _heads(model, images, features)
    return Scored(model.box_coder.decode_single(heads["bbox_regression"], anchors), _foreground(heads["cls_logits"]))


def _retinanet(model: Any, images: Any, features: dict[str, Tensor]) -> Scored:
    heads, anchors = _heads(model, images, features)
    return Scored(model.box_coder.decode_single(heads["bbox_regression"], anchors), heads["cls_logits"].sigmoid())


def _fcos(model: Any, images: Any, features: dict[str, Tensor]) -> Scored:
    heads, anchors = _heads(model, images, features)
    scores = (heads["cls_logits"].sigmoid() * heads["bbox_ctrness"].sigmoid()).sqrt()
    return Scored(model.box_coder.decode(heads["bbox_regression"], anchors), scores)


def _rcnn(model: Any, images: Any, features: dict[str, Tensor]) -> Scored:
    heads, (proposals, is_real) = model.roi_heads, _proposals(model.rpn, images, list(features.values()))
    pooled = _pooled(heads.box_roi_pool, features, proposals, images.image_sizes[0][0])
    logits, shifts = heads.box_predictor(heads.box_head(pooled))
    boxes = heads.box_coder.decode_single(shifts, proposals).unflatten(1, (-1, 4))
    return Scored(boxes, _foreground(logits) * is_real[:, None])


def _foreground(logits: Tensor) -> Tensor:
    return logits.softmax(-1) * (torch.arange(logits.shape[-1]) > 0)


def _proposals(rpn: Any, images: Any, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
    """As many as there can be, and which of them are real."""
    (height, width), most = images.image_sizes[0], rpn.post_nms_top_n()
    logits, shifts = ([x[0].permute(1, 2, 0) for x in levels] for levels in rpn.head(maps))
    anchors = rpn.anchor_generator(images, maps)[0].split([x.numel() for x in logits])
    all_boxes, all_scores = [], []
    for level_logits, level_shifts, level_anchors in zip(logits, shifts, anchors, strict=True):
        best, rows = level_logits.flatten().topk(min(rpn.pre_nms_top_n(), len(level_anchors)))
        # Anchors that were gathered first would count as an embedding, and be quantized.
        boxes = rpn.box_coder.decode_single(level_shifts.reshape(-1, 4), level_anchors).index_select(0, rows)
        boxes, scores = boxes.relu().minimum(torch.tensor([width, height] * 2).float()), best.sigmoid()
        eligible = ((boxes[:, 2:] - boxes[:, :2]).amin(1) >= rpn.min_size) & (scores >= rpn.score_thresh)
        all_boxes.append(boxes)
        all_scores.append(scores * nms_survivors(boxes, eligible, rpn.nms_thresh, min(most, len(rows))))
    scores = torch.cat(all_scores)
    scores, rows = scores.topk(min(most, len(scores)))
    return torch.cat(all_boxes).index_select(0, rows), scores > 0


def _pooled(pool: Any, features: dict[str, Tensor], boxes: Tensor, height: int) -> Tensor:
    """Each box belongs to the level of the pyramid that suits its area. All are read from each, and the rest masked."""
    maps = [x for name, x in features.items() if name in pool.featmap_names]
    levels = [-round(math.log2(x.shape[2] / height)) for x in maps]
    area = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    total = None
    for at, (x, level) in enumerate(zip(maps[: levels[-1] - levels[0] + 1], levels, strict=False)):
        aligned = require("torchvision").ops.roi_align(x, [boxes], pool.output_size, 2.0**-level, pool.sampling_ratio)
        least_side = pool.canonical_scale * 2.0 ** (levels[0] + at - pool.canonical_level - 1e-6)
        total = aligned if total is None else aligned.where((area >= least_side**2)[:, None, None, None], total)
    assert total is not None
    return total


_STEPS = ("forward", "postprocess_detections", "filter_proposals")
_KINDS = {
    "SSD": Kind(_ssd, lambda model: model.head.classification_head.num_columns),
    "RetinaNet": Kind(_retinanet, lambda model: model.head.classification_head.num_classes),
    "FCOS": Kind(_fcos, lambda model: model.head.classification_head.num_classes),
    "FasterRCNN": Kind(_rcnn, lambda model: model.roi_heads.box_predictor.cls_score.out_features, proposes=True),
}
