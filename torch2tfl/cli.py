"""The command line's entry point: the commands together, and failures as messages and exit statuses."""

import atexit
import gc
import io
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from torch2tfl.commands import check, convert, inspect, ops, run, verify
from torch2tfl.errors import ConversionError, WrongUsage, refusing_exit
from torch2tfl.fileformat import temporary
from torch2tfl.overheads import rare_collections
from torch2tfl.report import print_failure
from torch2tfl.sources.versions import untested_versions


class _Commands(click.Group):
    def main(self, args: Sequence[str] | None = None, **options: Any) -> NoReturn:  # type: ignore[override]
        """The one place where a failure of any kind becomes a message and an exit status."""
        if isinstance(sys.stdout, io.TextIOWrapper):  # standard error does this by itself
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            sys.exit(super().main(args, **options, standalone_mode=False))
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            sys.exit(2)
        except Exception as error:
            # From the words themselves, as the failure may be that they did not parse.
            words = sys.argv[1:] if args is None else args
            verbose = not {"--verbose", "-v"}.isdisjoint(words)
            wrong_usage = isinstance(error, click.UsageError | WrongUsage)
            message = "\n\n".join([_explain(error), *([] if wrong_usage else untested_versions())])
            print_failure(error, message, as_json="--json" in words, verbose=verbose)
            sys.exit(2 if wrong_usage else 1)

    def invoke(self, context: click.Context) -> Any:
        with rare_collections(), temporary.removed_on_sigterm(), refusing_exit():
            return super().invoke(context)


def _explain(error: Exception) -> str:
    if isinstance(error, click.UsageError):
        return error.format_message() + (f"\nSee {error.ctx.command_path} --help" if error.ctx else "")
    if isinstance(error, click.Abort):
        return "interrupted"
    if isinstance(error, ConversionError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    request = "This is a bug in torch2tfl. Please report it with the traceback that --verbose prints."
    return f"{type(error).__name__}: {error}\n{request}"


@click.group(
    cls=_Commands,
    commands=[convert.convert, run.run, verify.verify, check.check, inspect.inspect, ops.ops],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="torch2tfl", message="%(package)s %(version)s")
def main() -> None:
    """Convert PyTorch models to .tflite files, and check them in the real LiteRT interpreter."""
    atexit.register(gc.freeze)  # nothing need be collected on the way out
