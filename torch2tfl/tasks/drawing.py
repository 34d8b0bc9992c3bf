"""An answer's mask or boxes, drawn on its picture."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from torch2tfl.errors import WrongUsage, one_line
from torch2tfl.fileformat import replacing
from torch2tfl.options import DRAWING_FORMATS
from torch2tfl.tasks.answers import Answer

if TYPE_CHECKING:
    from torch2tfl.tasks.pictures import Picture

GOLDEN_RATIO = 0.618  # a step round the hues that keeps neighbours apart


def save_drawing(picture: Picture, answer: Answer, labels: Sequence[str], path: Path) -> None:
    if "mask" not in answer and "boxes" not in answer:
        raise WrongUsage("--draw is for a file that gives boxes or a mask")
    with replacing(path) as partial:
        drawn(picture, answer, labels).save(partial, DRAWING_FORMATS[path.suffix.lower()])


def drawn(picture: Picture, answer: Answer, labels: Sequence[str]) -> Picture:
    """A copy. A class has the same colour in every picture."""
    from PIL import Image, ImageDraw, ImageFont

    colours = [_colour(number) for number in range(len(labels))]
    by_label = dict(zip(labels, colours, strict=True))
    if "mask" in answer:
        picture = Image.blend(picture, Image.fromarray(np.array(colours, np.uint8)[answer["mask"]]), 0.5)
    else:
        picture = picture.copy()
    size = max(11, min(picture.size) // 28)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(size)

    def caption(x: float, y: float, text: str, label: str) -> None:
        pen.rectangle(pen.textbbox((x, y), f" {one_line(text)} ", font), by_label.get(label, "white"))
        pen.text((x, y), f" {one_line(text)} ", "black", font)

    for row, one in enumerate(answer["classes"] if "mask" in answer else ()):
        caption(0, 1.2 * size * row, one["label"], one["label"])
    for box in reversed(answer.get("boxes", [])):
        if np.isfinite(box["box"]).all():
            (left, right), (top, bottom) = sorted(box["box"][::2]), sorted(box["box"][1::2])
            pen.rectangle((left, top, right, bottom), outline=by_label.get(box["label"], "white"), width=size // 6 + 1)
            caption(left, top, f"{box['label']} {box['score']:.2f}", box["label"])
    return picture


def _colour(number: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * GOLDEN_RATIO % 1, 0.7, 1))
