"""What `run` prints for people."""

from collections.abc import Mapping

import click
import numpy as np

from torch2tfl.errors import one_line
from torch2tfl.report.terminal import print_table, print_text, printable
from torch2tfl.tasks import Answer

CLASSES_SHOWN = 5
NUMBERS_SHOWN = 8


class AnswerPrinter:
    """For one sample, under its title if it has one. With `verbose`, nothing is cut short."""

    def __init__(self, title: str, verbose: bool) -> None:
        self._verbose, self._indent, self._streamed = verbose, [""] * bool(title), False
        if title:
            click.secho(one_line(title), bold=True)

    def stream(self, piece: str) -> None:
        click.echo("  " * (bool(self._indent) and not self._streamed) + printable(piece), nl=False)
        self._streamed = True

    def finish(self, answer: Answer) -> None:
        rows: list[list[str]] = []
        if "classes" in answer:
            classes, as_shares = answer["classes"], "mask" in answer
            shown = classes if self._verbose or as_shares else classes[:CLASSES_SHOWN]
            scores = [f"{one['score']:6.1%}" if as_shares else f"{one['score']:.3f}" for one in shown]
            rows += [[score, one["label"]] for score, one in zip(scores, shown, strict=True)] or [["no class"]]
        if "boxes" in answer:
            for box in answer["boxes"]:
                corners = "left {:.0f}, top {:.0f}, right {:.0f}, bottom {:.0f}".format(*box["box"])
                rows.append([f"{box['score']:.3f}", box["label"], corners])
            rows = rows or [["no box scores enough (see --min-score)"]]
        if "embedding" in answer:
            numbers = answer["embedding"]
            shown_numbers = numbers if self._verbose else numbers[:NUMBERS_SHOWN]
            rest = " ... (see --json)" * (len(shown_numbers) < len(numbers))
            rows.append([f"{len(numbers)} numbers: {' '.join(f'{x:.4g}' for x in shown_numbers)}{rest}"])
        print_table([*self._indent, *map(one_line, row)] for row in rows)
        if "text" in answer:
            self.stream("" if self._streamed else answer["text"])
            click.echo()


def print_arrays(title: str, arrays: Mapping[str, np.ndarray]) -> None:
    if title:
        click.secho(one_line(title), bold=True)
    for name, array in arrays.items():
        print_text(f"{one_line(name)}  {array.dtype}{list(array.shape)}")
        print_text("  " + np.array2string(array, precision=4, threshold=100, edgeitems=2, prefix="  "))
