"""The end of a text or audio classifier: from what the model returns to a probability for each label."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch2tfl.errors import ConversionError
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.tasks.answers import Answer, same_top_class
from torch2tfl.tasks.base import Given
from torch2tfl.tasks.labels import label_files, transformers_labels

SCORE_SLACK = 0.1


class Scores:
    """As transformers' pipelines: a sigmoid for one score or for several labels at once, and nothing for regression.

    A model that ends in its own softmax or sigmoid gets no second one.
    """

    def __init__(self, given: Given, tried: Callable[[], Any]) -> None:
        example, is_squashed = _watched(tried)
        if example.squeeze().ndim > 1 or not example.is_floating_point():
            raise ConversionError(f"a classifier gives [1, classes] scores, but the model gives {list(example.shape)}")
        count, problem = example.numel(), getattr(getattr(given.model, "config", None), "problem_type", None)
        self.is_final = is_squashed or problem == "regression"
        self.is_exclusive = count > 1 and problem != "multi_label_classification"
        names = transformers_labels(given.model) or (["score"] if count == 1 else None)
        self.files, self.notices = label_files(given.options, count, names)

    def finish(self, result: Any) -> dict[str, Tensor]:
        from torch2tfl.tasks.wrapping import main_output

        x = main_output(result, "logits").reshape(1, -1).float()
        return {"probabilities": x if self.is_final else x.softmax(-1) if self.is_exclusive else x.sigmoid()}


def _watched(tried: Callable[[], Any]) -> tuple[Tensor, bool]:
    """The scores, and whether they come from a softmax or a sigmoid."""
    from torch2tfl.tasks.wrapping import main_output

    last: list[Tensor] = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            if getattr(func, "__name__", "").strip("_").partition(".")[0] in ("softmax", "sigmoid"):
                last[:] = [result]
            return result

    with Watch():
        scores = main_output(tried(), "logits")
    return scores, any(torch.equal(one.flatten().to(scores.dtype), scores.flatten()) for one in last)


def same_classes(want: Answer, got: Answer) -> float:
    """1 or 0. A single score, which is always on top, must be near the reference's."""
    ours, theirs = got["classes"][0], want["classes"][0]
    if len(want["classes"]) == 1:
        return float(abs(ours["score"] - theirs["score"]) <= SCORE_SLACK * max(1, abs(theirs["score"])))
    return 1.0 if ours["label"] == theirs["label"] else same_top_class(want, got)
