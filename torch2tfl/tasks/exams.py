"""A task's samples and measure, as the plain functions that verification takes. This imports torch."""

import functools
import io
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from torch2tfl.fileformat.metadata import Interface
from torch2tfl.results import ChangedSample
from torch2tfl.tasks.answers import LIKELY, Answer, Box
from torch2tfl.tasks.base import BaseTask, Call
from torch2tfl.tasks.drawing import drawn
from torch2tfl.tasks.samples import PICTURES, Sample
from torch2tfl.verification import Exam, Question

if TYPE_CHECKING:
    from torch2tfl.tasks.pictures import Picture

THUMBNAIL = 280  # pixels along the longer side
CLASSES_SHOWN, BOXES_SHOWN, NUMBERS_SHOWN = 3, 8, 5
LONGEST_TEXT = 600


def exam_of(task: BaseTask, questions: Sequence[Question], held_out: bool | None) -> Exam:
    def compare(want: Answer, got: Answer) -> float:
        if "mask" in want and want["mask"].shape != got["mask"].shape:  # those of two pictures
            got = got | {"mask": _resized(got["mask"], *want["mask"].shape)}
        return task.compare(want, got)

    return Exam(task.name, task.measure.name, task.measure.least, compare, _drift, questions, held_out)


def about_sample(task: BaseTask, sample: Sample) -> Question:
    """It is decoded each time, as a few dozen photographs would fill the memory."""
    decode = functools.partial(task.decode, sample)
    show = functools.partial(_shown, task, sample, decode)
    return Question(sample.name, lambda call: task.run(call, decode()), show)


def about_tensors(task: BaseTask, name: str, tensors: Iterable[Tensor], interface: Interface) -> Question:
    """For data that came as the file's inputs."""
    inputs = {leaf.name: x.numpy() for leaf, x in zip(interface.inputs.tensors, tensors, strict=True)}

    def decode() -> Any:
        if task.medium is not PICTURES:
            return None
        pixels = inputs["image"][0].round().clip(0, 255).astype(np.uint8)
        return task.decode(Sample(name, np.broadcast_to(pixels, (*pixels.shape[:2], 3)).copy()))

    def answer(call: Call) -> Answer:
        return task.interpret(call(inputs), decode())

    return Question(name, answer, functools.partial(_shown, task, Sample(name), decode))


def _drift(want: Answer, got: Answer) -> float:
    """How far the scores have moved."""
    before, after = ({one["label"]: one["score"] for one in x.get("classes", [])} for x in (want, got))
    boxes = zip(want.get("boxes", []), got.get("boxes", []), strict=False)
    moves = [score - after.get(label, 0) for label, score in before.items()]
    return sum(map(abs, moves + [a["score"] - b["score"] for a, b in boxes]))


def _shown(
    task: BaseTask, sample: Sample, decode: Callable[[], Any], score: float, want: Answer, got: Answer
) -> ChangedSample:
    want, got = _likely(want), _likely(got)
    thumbnails = _thumbnails(decode(), want, got, task.labels) if task.medium.noun == PICTURES.noun else ()
    return ChangedSample(sample.name, score, _lines(want), _lines(got), sample.text and _cut(sample.text), thumbnails)


def _likely(answer: Answer) -> Answer:
    if "boxes" not in answer:
        return answer
    return answer | {"boxes": [box for box in answer["boxes"][:BOXES_SHOWN] if box["score"] >= LIKELY]}


def _lines(answer: Answer) -> list[str]:
    form = ".1%" if "mask" in answer else ".3f"
    scored = [*answer.get("classes", [])[:CLASSES_SHOWN], *answer.get("boxes", [])]
    lines = [f"{one['score']:{form}} {one['label']}" for one in scored]
    if "embedding" in answer:
        lines.append(" ".join(f"{x:.3f}" for x in answer["embedding"][:NUMBERS_SHOWN]) + " …")
    if answer.get("text"):
        lines.append(_cut(answer["text"]))
    return lines


def _cut(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + "…"


def _thumbnails(picture: "Picture", want: Answer, got: Answer, labels: Sequence[str]) -> tuple[bytes, ...]:
    """Drawn after scaling, so that captions can be read."""
    scale = THUMBNAIL / max(picture.size)
    small = picture.resize((max(1, round(scale * picture.width)), max(1, round(scale * picture.height))))

    def scaled(answer: Answer) -> Answer:
        if "mask" in answer:
            return {"classes": answer["classes"][:CLASSES_SHOWN], "mask": _resized(answer["mask"], *small.size[::-1])}
        boxes = answer["boxes"]
        return {"boxes": [Box(label=x["label"], score=x["score"], box=[scale * n for n in x["box"]]) for x in boxes]}

    def jpeg(one: "Picture") -> bytes:
        one.info.clear()  # a camera's comment is not for the page
        one.save(stream := io.BytesIO(), "JPEG", quality=80)
        return stream.getvalue()

    if "mask" in want or "boxes" in want:
        return tuple(jpeg(drawn(small, scaled(answer), labels)) for answer in (want, got))
    return (jpeg(small),)


def _resized(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    return mask[np.arange(height) * mask.shape[0] // height][:, np.arange(width) * mask.shape[1] // width]
