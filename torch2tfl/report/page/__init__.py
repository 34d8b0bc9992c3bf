"""One HTML page about a file, with no script and nothing to fetch."""

from importlib import resources
from pathlib import Path

from torch2tfl.fileformat import replacing
from torch2tfl.fileformat.reader import read_file
from torch2tfl.report.page import sections
from torch2tfl.report.page.markup import Markup, tag
from torch2tfl.results import Outcome

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def write_page(path: Path, title: str, tflite_file: Path, outcome: Outcome) -> None:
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
        sections.verdict(title, outcome),
        sections.candidates(outcome.quantization),
        sections.answers(outcome.verification),
        sections.errors(outcome.verification),
        sections.sizes(file),
        sections.floats(file, outcome.quantization),
        sections.targets(file, outcome.targets),
    ]
    with replacing(path) as partial:
        partial.write_text("<!doctype html>" + tag("html", tag("head", head), tag("body", body), lang="en"), "utf-8")
