"""`torch2tfl ops`."""

import dataclasses
import fnmatch

import click

from torch2tfl.commands import flags
from torch2tfl.errors import ConversionError
from torch2tfl.report import print_json, print_table


@click.command()
@click.argument("pattern", default="")
@flags.output_options
def ops(pattern: str, as_json: bool, verbose: bool) -> int:
    """List the operators that convert.

    PATTERN is part of a name, such as conv, or a glob, such as 'max_pool?d'.
    """
    from torch2tfl.lowering.catalog import operators

    glob = pattern.lower().removeprefix("torch.ops.").replace("::", ".")
    globs = (glob, f"*.{glob}") if set(glob) & set("*?[") else (f"*{glob}*",)
    found = [one for one in operators() if any(fnmatch.fnmatchcase(one.name.lower(), glob) for glob in globs)]
    if not found:
        raise ConversionError(f"no operator that converts matches '{pattern}'")
    if as_json:
        print_json({"ok": True, "operators": [*map(dataclasses.asdict, found)]})
    else:
        print_table((one.name, one.how, one.note) for one in found)
    return 0
