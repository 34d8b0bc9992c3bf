"""What the commands print: results on standard output, as text or JSON, and all else on standard error."""

import dataclasses
import json
import re
import string
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import click

from torch2tfl.errors import ConversionError, one_line
from torch2tfl.results import Outcome, Report, TensorSpec, size_text

LONGEST_SERIES = 8


def print_json(document: Mapping[str, object]) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


def print_failure(error: BaseException, message: str, *, as_json: bool, verbose: bool) -> None:
    if verbose:
        click.echo(printable("".join(traceback.format_exception(error))), err=True)
    _label("error", "red", message)
    if as_json:
        problems = error.problems if isinstance(error, ConversionError) else ()
        with suppress(OSError):  # standard output may be what failed
            print_json({"ok": False, "error": {"message": message, "problems": [*map(dataclasses.asdict, problems)]}})


def print_notice(notice: str) -> None:
    _label("notice", "yellow", notice)


def print_outcome(outcome: Outcome, verbose: bool) -> None:
    for notice in outcome.all_notices:
        print_notice(notice)
    click.secho(printable(f"{outcome.file}: {size_text(outcome.bytes)}, {outcome.status}"), bold=True)
    for name, signature in outcome.signatures.items():
        if len(outcome.signatures) > 1:
            print_text(f"  {name}")
        sides = ("input", signature.inputs), ("output", signature.outputs)
        print_table(("", side, *row) for side, specs in sides for row in _tensor_rows(specs))
    if outcome.verification is not None:
        _print_report(outcome.verification)
    for needs in filter(None, (target.needs for target in outcome.targets)):
        print_lines([f"arena: {needs.arena_bytes} bytes", f"operators to register: {len(needs.operators)}"])
        print_text("\n".join(f"    {call}" for call in needs.operators))
    if verbose and outcome.seconds:
        click.echo()
        print_table([("", "stage", "seconds"), *(("", name, f"{s:.2f}") for name, s in outcome.seconds.items())])
        click.echo()
        print_table([("", "lowering", "uses"), *(("", name, str(n)) for name, n in outcome.lowerings.items())])
    if summary := outcome.quantization:
        print_lines([summary.heading(outcome.bytes), *summary.lines(verbose)])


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


def _tensor_rows(specs: Sequence[TensorSpec]) -> Iterator[tuple[str, str, str]]:
    """A long series of like tensors with numbered names, such as a cache for each layer, takes one row."""
    keys = [(spec.name.rstrip(string.digits), spec.dtype, _shape(spec.shape)) for spec in specs]
    series = defaultdict(list)
    for key, spec in zip(keys, specs, strict=True):
        series[key].append(spec.name)
    for key, spec in zip(keys, specs, strict=True):
        if len(names := series[key]) <= LONGEST_SERIES:
            yield spec.name, *key[1:]
        elif spec.name == names[0]:
            yield f"{names[0]} to {names[-1]} ({len(names)})", *key[1:]


def _print_report(report: Report) -> None:
    if report.outputs:
        click.echo()
        print_table(["", *row] for row in report.table())
    lines = [str(one) for one in (report.generation, report.task) if one]
    lines += [] if report.min_snr_db is None else [report.basis]
    lines += [str(report.ways)] if report.ways else []
    tried = "; ".join(" ".join(f"{name}={n}" for name, n in sizes.items()) for sizes in report.sizes)
    for line in lines + ([f"sizes tried: {tried}"] if tried else []) + report.failures:
        print_lines([line])
    if report.divergence:
        print_lines(str(report.divergence).splitlines())


def _shape(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if n is None else str(n) for n in shape)}]"


def _label(label: str, colour: str, text: str) -> None:
    click.echo(f"{click.style(f'{label}:', fg=colour, bold=True)} {printable(text)}", err=True)


def printable(text: str) -> str:
    return re.sub(r"[^\n\t]+", lambda run: one_line(run[0]), text)
