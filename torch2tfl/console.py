"""What the commands print: results on standard output, as text or JSON, and all else on standard error."""

import dataclasses
import json
import os
import string
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import Any

import click

from torch2tfl.errors import ConversionError, Problem
from torch2tfl.verify.report import Divergence, Generation

Document = dict[str, Any]
LONGEST_SERIES = 8


@contextmanager
def working() -> Iterator[Callable[[str], None]]:
    """Keeps what the model's code prints off standard output, and yields a function that shows the current stage."""
    from rich.console import Console
    from rich.text import Text

    terminal = Console(file=sys.stderr) if sys.stderr.isatty() else None
    with ExitStack() as stack:
        # Native code and child processes write to the descriptor, past sys.stdout.
        original = os.dup(1)
        stack.callback(os.close, original)
        stack.callback(os.dup2, original, 1)
        stack.callback(sys.stdout.flush)
        os.dup2(2, 1)
        stack.enter_context(redirect_stdout(sys.stderr))
        if terminal is None:
            yield lambda stage: None
            return
        # No spinner while the model loads: its code may print, prompt, or draw a download's progress bar.
        terminal.print("loading the model", style="dim")
        status = terminal.status("")
        stack.callback(status.stop)

        def show(stage: str) -> None:
            status.update(Text(stage))
            status.start()

        yield show


def print_json(document: Document) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


def print_failure(error: BaseException, message: str, *, as_json: bool, verbose: bool) -> None:
    if verbose:
        click.echo(printable("".join(traceback.format_exception(error))), err=True)
    _label("error", "red", message)
    if as_json:
        problems = error.problems if isinstance(error, ConversionError) else ()
        with suppress(OSError):  # standard output may be what failed
            print_json({"ok": False, "error": {"message": message, "problems": [*map(dataclasses.asdict, problems)]}})


def print_result(result: Document) -> None:
    """The text form of what `convert` and `verify` give as JSON."""
    for notice in result["notices"]:
        _label("notice", "yellow", notice)
    report = result["verification"]
    click.secho(printable(f"{result['file']}: {size(result['bytes'])}, {verdict_on(result)}"), bold=True)
    for name, signature in result.get("signatures", {}).items():
        if len(result["signatures"]) > 1:
            print_text(f"  {name}")
        print_table(("", side[:-1], *row) for side in ("inputs", "outputs") for row in _tensor_rows(signature[side]))
    if report:
        _print_report(report)
    for target in result.get("targets", ()):
        if needs := target["needs"]:
            print_lines([f"arena: {needs['arena_bytes']} bytes", f"operators to register: {len(needs['operators'])}"])
            print_text("\n".join(f"    {call}" for call in needs["operators"]))
    if "seconds" in result:
        click.echo()
        print_table([("", "stage", "seconds"), *(("", name, f"{s:.2f}") for name, s in result["seconds"].items())])
        click.echo()
        print_table([("", "lowering", "uses"), *(("", name, str(n)) for name, n in result["lowerings"].items())])


def print_text(text: str) -> None:
    click.echo(printable(text))


def print_lines(lines: Iterable[str]) -> None:
    click.echo()
    for line in lines:
        click.echo(printable(f"  {line}"))


def print_table(table: Iterable[Sequence[str]]) -> None:
    """Aligned columns that are never cut or wrapped, so that grep finds whole names."""
    rows = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def verdict_on(result: Document) -> str:
    if result["verification"] is None:
        return "not verified"
    if not result["ok"]:
        return "does not match"
    matched = any(output["status"] == "match" for output in result["verification"]["outputs"])
    return "verified" if matched else "runs, but the comparison shows nothing"


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def output_rows(report: Document) -> list[list[str]]:
    """A table of a verification's outputs, with its heading."""
    quantized = report["min_snr_db"] is not None
    rows = [["output", "result", "max abs error", "max rel error", "SNR (dB)"] + ["top-1 agreement"] * quantized]
    for output in report["outputs"]:
        figures = [output[key] for key in ("max_abs_error", "max_rel_error", "snr_db")]
        blank = "exact" if figures[0] == 0 else "-"
        rows.append([output["name"], output["status"], *(blank if x is None else f"{x:.3g}" for x in figures)])
        rows[-1] += ["-" if output["agreement"] is None else f"{output['agreement']:.1%}"] * quantized
    return rows


def generation_lines(report: Document) -> list[str]:
    return [str(Generation(**report["generation"]))] if report.get("generation") else []


def _tensor_rows(specs: Sequence[Document]) -> Iterator[tuple[str, str, str]]:
    """A long series of like tensors with numbered names, such as a cache for each layer, takes one row."""
    keys = [(spec["name"].rstrip(string.digits), spec["dtype"], _shape(spec["shape"])) for spec in specs]
    series = defaultdict(list)
    for key, spec in zip(keys, specs, strict=True):
        series[key].append(spec["name"])
    for key, spec in zip(keys, specs, strict=True):
        if len(names := series[key]) <= LONGEST_SERIES:
            yield spec["name"], *key[1:]
        elif spec["name"] == names[0]:
            yield f"{names[0]} to {names[-1]} ({len(names)})", *key[1:]


def _print_report(report: Document) -> None:
    quantized = report["min_snr_db"] is not None
    if report["outputs"]:
        click.echo()
        print_table(["", *row] for row in output_rows(report))
    tried = "; ".join(" ".join(f"{name}={n}" for name, n in sizes.items()) for sizes in report["sizes"])
    judged = [f"judged as quantized: {report['min_snr_db']:g} dB or more passes"] if quantized else []
    for line in generation_lines(report) + judged + ([f"sizes tried: {tried}"] if tried else []) + report["failures"]:
        click.echo(printable(f"\n  {line}"))
    if found := report["divergence"]:
        print_lines(str(Divergence(found["summary"], [Problem(**place) for place in found["places"]])).splitlines())


def _shape(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if n is None else str(n) for n in shape)}]"


def _label(label: str, colour: str, text: str) -> None:
    click.echo(f"{click.style(f'{label}:', fg=colour, bold=True)} {printable(text)}", err=True)


def printable(text: str) -> str:
    """Names come from users and their files, and must not steer the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
