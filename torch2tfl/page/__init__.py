"""One HTML page about a file, with no script and nothing to fetch."""

from importlib import resources
from pathlib import Path

from torch2tfl.console import Document
from torch2tfl.page import sections
from torch2tfl.page.markup import Markup, tag
from torch2tfl.reader import read_file
from torch2tfl.saving import replacing

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def write_page(path: Path, title: str, tflite_file: Path, result: Document) -> None:
    """`result` is the command's JSON document."""
    file = read_file(tflite_file)
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),  # or a browser asks the server for one
        tag("title", title),
        tag("style", Markup(resources.files(__name__).joinpath("style.css").read_text("utf-8"))),
    ]
    body = [
        sections.verdict(title, result),
        sections.errors(result["verification"]),
        sections.sizes(file),
        sections.floats(file, result.get("quantization")),
        sections.targets(file, result.get("targets", ())),
    ]
    with replacing(path) as partial:
        partial.write_text("<!doctype html>" + tag("html", tag("head", head), tag("body", body), lang="en"), "utf-8")
