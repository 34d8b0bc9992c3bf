"""From the command line's arguments to a model with its weights and examples."""

import contextlib
import importlib
import logging
import os
import sys
from collections.abc import Iterator
from unittest import mock

from torch import nn

from torch2tfl.capture import is_signatures
from torch2tfl.errors import WrongUsage, some
from torch2tfl.pytorch import plain_settings
from torch2tfl.sources.arguments import HUBS, Arguments, parse_arguments
from torch2tfl.sources.checksums import checking_loads
from torch2tfl.sources.inputs import apply_inputs
from torch2tfl.sources.python import load_python
from torch2tfl.sources.randomness import RandomDraws, kept_generators, seed
from torch2tfl.sources.saved import load_saved
from torch2tfl.sources.source import Source
from torch2tfl.sources.ultralytics import adopted
from torch2tfl.sources.weights import load_weights
from torch2tfl.tasks.ultralytics import is_yolo_object


def load_source(arguments: Arguments) -> Source:
    seed()
    source = load_saved(arguments) if arguments.model.kind == "saved" else _build(arguments)
    if arguments.weights:
        if not isinstance(source.model, nn.Module):
            raise WrongUsage("--weights does not apply to exported programs. Load the weights before exporting.")
        source.notices += load_weights(source.model, arguments.weights, arguments.weights_key)
    if arguments.model.kind == "saved":
        source = adopted(source, always=True, model_args=arguments.model_args)
    elif is_yolo_object(source.model) or not arguments.inputs:
        source = adopted(source)
    if arguments.inputs:
        if is_signatures(source.model):
            raise WrongUsage("--input does not apply to signatures, which have the inputs that they were exported with")
        apply_inputs(source, arguments.inputs, arguments.dims)
        source.sized = True
    return source


@contextlib.contextmanager
def named_source(model: str | os.PathLike[str]) -> Iterator[Source]:
    """For a caller in Python, whose random generators, import path and logging are afterwards as they were."""
    logger = logging.getLogger("transformers")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        stack.callback(logger.setLevel, logger.level)
        with kept_generators(), plain_settings():
            source = load_source(parse_arguments(os.fspath(model)))
        yield source


def _build(arguments: Arguments) -> Source:
    model, model_args, pretrained = arguments.model, arguments.model_args, arguments.weights is None
    with RandomDraws() as draws, checking_loads():
        if model.kind in HUBS:
            hub = importlib.import_module(f"{__package__}.hubs.{model.kind}")
            source = hub.load(model.location, model_args, pretrained)
            source.sized = False
        else:
            source = load_python(model, model_args)
    is_watched = pretrained and model.kind != "hf" and isinstance(source.model, nn.Module)
    if is_watched and (names := draws.parameters_of(source.model)):
        download = ", or --model-arg weights=DEFAULT" if model.kind == "torchvision" else ""
        source.notices.append(f"the model has random weights ({some(names, 3)}). Give --weights{download}.")
    return source
