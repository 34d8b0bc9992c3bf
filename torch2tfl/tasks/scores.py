"""The end of a classifier: from what the model returns to a probability for each label."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.standard_metadata import TensorMetadata
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.tasks.answers import Answer, ranked, same_top_class
from torch2tfl.tasks.base import Arrays, BaseTask, Given, Measure
from torch2tfl.tasks.labels import LABELS_FILE, given_labels, label_files, transformers_labels

SCORE_SLACK = 0.1

Naming = Callable[[Given, int], tuple[dict[str, bytes], list[str]]]


class Scores:
    """As transformers' pipelines: a sigmoid for one score or for several labels at once, and nothing for regression.

    A model that ends in its own softmax or sigmoid gets no second one. With two labels, one score is the second's.
    """

    def __init__(self, given: Given, tried: Callable[[], Any], named: Naming | None = None) -> None:
        """`named` gives the task's files and notices for a number of classes, if transformers' labels do not serve."""
        from torch2tfl.tasks.wrapping import are_probabilities, main_output

        def scores() -> Tensor:
            x = main_output(tried(), "logits")
            if x.squeeze().ndim > 1 or not x.is_floating_point():
                raise ConversionError(f"a classifier gives [1, classes] scores, but the model gives {list(x.shape)}")
            return x.flatten()

        example, is_squashed = are_probabilities(scores, axis=0)
        count, problem = len(example), getattr(getattr(given.model, "config", None), "problem_type", None)
        self.is_final = is_squashed or problem == "regression"
        self.is_exclusive = count > 1 and problem != "multi_label_classification"
        self.is_binary = count == 1 and problem != "regression" and len(given_labels(given.options) or ()) == 2
        if named and count > 1:
            self.files, self.notices = named(given, count)
        else:
            names = transformers_labels(given.model) or (["score"] if count == 1 else None)
            self.files, self.notices = label_files(given.options, count + self.is_binary, names)

    def finish(self, result: Any) -> dict[str, Tensor]:
        from torch2tfl.tasks.wrapping import main_output

        x = main_output(result, "logits").reshape(1, -1).float()
        x = x if self.is_final else x.softmax(-1) if self.is_exclusive else x.sigmoid()
        return {"probabilities": torch.cat([1 - x, x], -1) if self.is_binary else x}


class Classifier(BaseTask):
    """What the classifiers of every medium share: the one output that `Scores.finish` makes."""

    measure = Measure("same top class", 0.7)
    output_metadata = TensorMetadata("probabilities", "One for each class.", labels=LABELS_FILE)

    def interpret(self, outputs: Arrays, decoded: Any) -> Answer:
        return {"classes": ranked(outputs["probabilities"], self.labels)}

    def compare(self, want: Answer, got: Answer) -> float:
        return same_classes(want, got)


def same_classes(want: Answer, got: Answer) -> float:
    """1 or 0. A single score, which is always on top, must be near the reference's."""
    ours, theirs = got["classes"][0], want["classes"][0]
    if len(want["classes"]) == 1:
        return float(abs(ours["score"] - theirs["score"]) <= SCORE_SLACK * max(1, abs(theirs["score"])))
    return 1.0 if ours["label"] == theirs["label"] else same_top_class(want, got)
