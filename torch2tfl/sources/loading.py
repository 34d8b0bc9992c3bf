"""From the command line's arguments to a model with its weights and examples."""

import importlib
from pathlib import Path

from torch import nn

from torch2tfl.capture import is_signatures
from torch2tfl.errors import WrongUsage
from torch2tfl.sources.arguments import HUBS, Arguments
from torch2tfl.sources.checksums import checking_loads
from torch2tfl.sources.inputs import apply_inputs
from torch2tfl.sources.program import load_program
from torch2tfl.sources.python import load_python
from torch2tfl.sources.randomness import RandomDraws, seed
from torch2tfl.sources.source import Source
from torch2tfl.sources.weights import load_weights, some


def load_source(arguments: Arguments) -> Source:
    seed()
    if arguments.model.kind == "program":
        if arguments.weights or arguments.model_args:
            raise WrongUsage("a saved program is already built, so --weights and --model-arg do not apply to it")
        source = load_program(Path(arguments.model.location))
    else:
        source = _build(arguments)
    if arguments.inputs:
        if is_signatures(source.model):
            raise WrongUsage("--input does not apply to signatures, which have the inputs that they were exported with")
        apply_inputs(source, arguments.inputs, arguments.dims)
    return source


def _build(arguments: Arguments) -> Source:
    model, model_args, pretrained = arguments.model, arguments.model_args, arguments.weights is None
    with RandomDraws() as draws, checking_loads():
        if model.kind in HUBS:
            hub = importlib.import_module(f"{__package__}.hubs.{model.kind}")
            source = hub.load(model.location, model_args, pretrained)
        else:
            source = load_python(model, model_args)
    if not isinstance(source.model, nn.Module):
        if arguments.weights:
            raise WrongUsage("--weights does not apply to exported programs. Load the weights before exporting.")
        return source
    if arguments.weights:
        load_weights(source.model, arguments.weights)
    elif model.kind != "hf" and (names := draws.parameters_of(source.model)):
        download = ", or --model-arg weights=DEFAULT" if model.kind == "torchvision" else ""
        source.notices.append(f"the model has random weights ({some(names, 3)}). Give --weights{download}.")
    return source
