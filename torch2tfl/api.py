"""The public functions: their arguments, and their notices as warnings."""

import contextlib
import inspect
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torch2tfl import pipeline, sources
from torch2tfl.capture import Exportables, as_arguments
from torch2tfl.errors import refusing_exit
from torch2tfl.fileformat import temporary
from torch2tfl.model import Model, file_of
from torch2tfl.options import Calibration, Options, Task, VerifyOptions, as_task
from torch2tfl.overheads import rare_collections
from torch2tfl.results import Findings, Report, progress_text
from torch2tfl.runtime import start_worker
from torch2tfl.sources.source import Source
from torch2tfl.sources.versions import untested_versions

Function = TypeVar("Function", bound=Callable[..., Any])
Named = str | os.PathLike[str]  # a MODEL of the command line

# Export, and our own stages, patch torch and set the warnings filters and the logging level for the whole process.
_turn = threading.RLock()


def _with_options(function: Function) -> Function:
    """Spells `**options` out as the fields of `Options`, for `help` and for editors."""
    own = inspect.signature(function)
    parameters = [*list(own.parameters.values())[:-1], *inspect.signature(Options).parameters.values()]
    vars(function)["__signature__"] = own.replace(parameters=parameters)
    function.__doc__ = "\n\n".join([inspect.getdoc(function) or "", *(inspect.getdoc(Options) or "").split("\n\n")[1:]])
    return function


@_with_options
def convert(
    source: Exportables | Named, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Model:
    """Convert a module, given example inputs; an `ExportedProgram`; or a mapping of signature names to programs.

    A string or a path is a MODEL of the command line, but for a pickle.
    Every refusal, and a mismatch, is a `ConversionError`.
    """
    chosen = Options(**options)
    with _guarded():
        if chosen.verification:
            start_worker()
        with _source(source, args, kwargs) as found:
            chosen = _with_own_calibration(chosen, found)
            with _progress_line(chosen.calibration is not None) as progress:
                conversion = pipeline.convert(found, chosen, progress)
        conversion.refuse_mismatch()
        for notice in conversion.outcome.all_notices:  # in our turn, or another thread's export would swallow them
            warnings.warn(notice, stacklevel=2)
    return conversion.model


@_with_options
def check(
    source: Exportables | Named, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Findings:
    """All that stands in the way of `convert` with these options, or keeps part of the model off the target.

    The result is true if nothing does. No numbers are compared.
    """
    chosen = Options(**options)
    with _guarded(), _source(source, args, kwargs) as found:
        chosen = _with_own_calibration(chosen, found)
        with _progress_line(chosen.calibration is not None) as progress:
            return pipeline.check(found, chosen, progress)


def verify(
    source: Exportables | Named,
    model_or_path: Model | str | os.PathLike[str],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    trials: int = VerifyOptions.trials,
    seed: int = VerifyOptions.seed,
    rtol: float | None = None,
    atol: float | None = None,
    min_snr: float | None = None,
    calibration: Calibration = None,
    task: str | Task | None = None,
) -> Report:
    """Run a file against its source, on the example inputs and `trials` fresh ones. The report is true if they match.

    Without example inputs, their shapes and dtypes come from the file. A quantized file is held to `min_snr` dB, and
    best tried on real inputs, from `calibration`. `task` is read from the file, unless it is given.
    """
    settings = VerifyOptions(trials, seed, rtol, atol, min_snr)
    with _guarded():
        start_worker()
        file = file_of(model_or_path)
        with _source(source, args, kwargs) as found:
            if calibration is None and any(file.quantized_types):
                calibration = sources.own_calibration(found)
            return pipeline.verify(found, file, settings, calibration, as_task(task))


@contextlib.contextmanager
def _source(source: Exportables | Named, args: Any, kwargs: Any) -> Iterator[Source]:
    """The caller's example inputs replace those of a named model."""
    args, kwargs = as_arguments(args, kwargs)
    if not isinstance(source, str | os.PathLike):
        yield Source(source, args, kwargs)
        return
    with sources.named_source(source) as found:
        yield replace(found, args=args, kwargs=kwargs, sized=True) if args or kwargs else found


def _with_own_calibration(options: Options, source: Source) -> Options:
    is_wanted = options.quantize and options.calibration is None
    return replace(options, calibration=sources.own_calibration(source)) if is_wanted else options


@contextlib.contextmanager
def _guarded() -> Iterator[None]:
    with _turn, rare_collections(), temporary.removed_on_sigterm(), refusing_exit():
        try:
            yield
        except Exception:
            for notice in untested_versions():  # which may be the cause
                warnings.warn(notice, stacklevel=4)
            raise


def _new_turn() -> None:
    """The thread that held the lock does not exist in a forked child."""
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_turn)


@contextlib.contextmanager
def _progress_line(wanted: bool) -> Iterator[pipeline.Progress]:
    """Yields a function that shows one line in place of the last, if standard error is a terminal."""

    def show(label: str, done: int, total: int) -> None:
        if wanted and sys.stderr and sys.stderr.isatty():
            print(f"\r{progress_text(label, done, total)}\x1b[K", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        show("", 0, 0)
