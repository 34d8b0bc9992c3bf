"""HTML in which every string is text, unless it was made here."""

import html
from collections.abc import Iterable, Sequence

from torch2tfl.report.terminal import printable

_VOID = {"meta", "link", "img"}


class Markup(str):
    """Already HTML."""


def tag(element: str, /, *children: object, **attributes: object) -> Markup:
    """Children may be nested lists, and None is left out. `class_` is `class`, and `a_b` is `a-b`."""
    named = (f' {key.rstrip("_").replace("_", "-")}="{_text(x)}"' for key, x in attributes.items() if x is not None)
    return Markup(f"<{element}{''.join(named)}>" + ("" if element in _VOID else f"{_content(children)}</{element}>"))


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], numbers: Sequence[int] = ()) -> Markup:
    """The columns in `numbers` are set to the right."""

    def row(element: str, cells: Sequence[object]) -> Markup:
        return tag("tr", [tag(element, x, class_="number" if i in numbers else None) for i, x in enumerate(cells)])

    return tag("div", tag("table", row("th", heads), [row("td", cells) for cells in rows]), class_="wide")


def folded(summary: str, *content: object) -> Markup:
    return tag("details", tag("summary", summary), content)


def names(items: Iterable[str], shown: int = 3) -> Markup:
    """The first few, and the rest on request."""
    lines = [tag("div", tag("code", item)) for item in dict.fromkeys(items) if item]
    shown += len(lines) == shown + 1
    return tag("div", lines[:shown], folded(f"{len(lines) - shown} more", lines[shown:]) if lines[shown:] else None)


def _content(x: object) -> str:
    if isinstance(x, list | tuple):
        return "".join(map(_content, x))
    return x if isinstance(x, Markup) else "" if x is None else _text(x)


def _text(x: object) -> str:
    return html.escape(printable(str(x)))
