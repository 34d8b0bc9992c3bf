"""An Ultralytics model as a plain network. The library is the user's own, and is reached only through such a model."""

import copy
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch2tfl.errors import ConversionError, as_refusal

SIDE = 640  # of the input, where the checkpoint has none


def is_ultralytics(model: object) -> bool:
    """Whether it is a `YOLO` object, the network in one, or our copy of that."""
    return isinstance(model, Yolo) or is_yolo_object(model) or _derives(model, "BaseModel")


def is_yolo_object(model: object) -> bool:
    return _derives(model, "Model")


def task_of(model: Any) -> str:
    """In Ultralytics' words: "detect", "segment", "pose", "obb", "classify" and so on."""
    return getattr(model, "task", None) or importlib.import_module("ultralytics.nn.tasks").guess_model_task(model)


def _derives(value: object, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith("ultralytics.") for kind in type(value).__mro__)


class Yolo(nn.Module):
    """A fused copy of the network, from NCHW pixels between 0 and 1 to what its head gives for export.

    `nms=False` chooses the NMS-free head of a model that has two. Otherwise it is the one that `predict` would use.
    """

    def __init__(self, given: Any, nms: bool | None = None) -> None:
        super().__init__()
        network = given.model if is_yolo_object(given) else given
        if not isinstance(network, nn.Module):
            raise ConversionError(
                f"this {type(given).__name__} holds {network}, not a PyTorch model. Load the .pt file."
            )
        overrides = given.overrides if is_yolo_object(given) else {}
        with as_refusal("Ultralytics cannot prepare the model"):
            self.network = _prepared(network, overrides.get("nms") if nms is None else nms)
            self.task = task_of(self.network)
        settings = getattr(network, "args", {})
        size = overrides.get("imgsz") or (settings if isinstance(settings, Mapping) else vars(settings)).get("imgsz")
        sides = size if isinstance(size, list | tuple) else [size or SIDE]
        self.stride = int(max(getattr(self.network, "stride", [32])))
        self.size = tuple(-(-int(side) // self.stride) * self.stride for side in (sides[0], sides[-1]))
        self.channels: int = getattr(self.network, "yaml", {}).get("channels", 3)
        self.is_transformer = _derives(self.head, "RTDETRDecoder")
        self.is_nms_free = bool(getattr(self.head, "end2end", False))
        count = self.head.linear.out_features if self.task == "classify" else getattr(self.head, "nc", 1)
        names = getattr(network, "names", None) or {}
        names = {int(at): name for at, name in (names.items() if isinstance(names, Mapping) else enumerate(names))}
        self.labels = [str(names.get(at, f"class{at}")) for at in range(count)]

    @property
    def head(self) -> Any:
        return self.network.model[-1]

    def example_among(self, examples: Sequence[Any]) -> Tensor:
        """The user's example, or else noise at the size that the model was trained for."""
        usual = (1, self.channels, *self.size)
        if not examples:
            return torch.rand(usual, generator=torch.Generator().manual_seed(0))
        shape = tuple(getattr(examples[0], "shape", ()))
        step = 1 if self.task == "classify" else self.stride
        if len(examples) > 1 or len(shape) != 4 or shape[1] != self.channels or shape[2] % step or shape[3] % step:
            sides = f", whose sides are multiples of {step}" * (step > 1)
            wanted, given = (",".join(map(str, one)) for one in (usual, shape))
            raise ConversionError(f"the model takes one batch of pictures{sides}, as in --input {wanted}, not {given}")
        return examples[0]

    def forward(self, images: Tensor) -> Any:
        # The head keeps its anchors for the next call. They follow from the size, so they are no state of the file's.
        attributes = dict(vars(self.head))
        try:
            return self.network(images)
        finally:
            vars(self.head).update(attributes)


def _prepared(network: Any, nms: bool | None) -> Any:
    network = getattr(network, "student_model", network)
    network = copy.deepcopy(network, {id(getattr(network, "clip_model", None)): None}).cpu().float().eval()
    head = network.model[-1]
    if nms is False and getattr(head, "one2one_cv2", None) is None and not _derives(head, "RTDETRDecoder"):
        raise ConversionError("this model has no NMS-free head, so nms=False does not apply to it")
    # The releases in which `nms` is None by default predict with NMS, whatever the checkpoint says.
    prefers_nms = importlib.import_module("ultralytics.utils").DEFAULT_CFG_DICT.get("nms", False) is None
    if prefers_nms and getattr(head, "one2one_cv2", None) is not None and head.cv2 is not None:
        network.end2end = nms is False
    network = network.fuse(verbose=False).requires_grad_(False)
    vars(head).update(export=True, format="litert", dynamic=False, xyxy=False, shape=None, shapes=[])
    return network
