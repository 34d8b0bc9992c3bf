"""Models from Python code: model.py, model.py:Name and package.module:Name."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import operator
import statistics  # noqa: F401 - verification and torch import it later, when a file beside the model could stand in
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from torch2tfl.capture import as_exportable, as_exportables, is_signatures
from torch2tfl.errors import ConversionError, WrongUsage, as_refusal
from torch2tfl.sources.arguments import ModelArgument
from torch2tfl.sources.randomness import seed
from torch2tfl.sources.source import Source


def load_python(model: ModelArgument, model_args: dict[str, Any]) -> Source:
    module = _import(model)
    name = model.name or _only_model(module, model.location)
    try:
        found = operator.attrgetter(name)(module)
    except AttributeError:
        others = ", ".join(_candidates(module))
        raise WrongUsage(f"{model.location} has no {name}" + (f". It has: {others}" if others else "")) from None
    if callable(found) and not isinstance(found, nn.Module):
        found = _construct(found, name, model_args)
    elif model_args:
        raise WrongUsage(f"--model-arg needs a class or function to call, but {name} is already built")
    source = _unpack(found, name)
    source.dynamic_shapes = getattr(module, "dynamic_shapes", None)
    source.get_calibration = getattr(module, "get_calibration", None)
    return source


def _import(model: ModelArgument) -> ModuleType:
    # Python puts the working folder on the path for `python -m`, but not for an installed command.
    sys.path.append(str(Path.cwd()))
    # A training script may parse its command line on import, and must not see ours.
    argv, sys.argv = sys.argv, [model.location]
    try:
        with as_refusal(f"cannot import {model.location}"):
            if model.kind == "file":
                return _import_file(Path(model.location).resolve())
            return importlib.import_module(model.location)
    finally:
        sys.argv = argv


def _import_file(path: Path) -> ModuleType:
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    if root != path.parent:
        # In a package the file needs its full name for relative imports, and must not hide installed modules.
        sys.path.insert(0, str(root))
        sys.path.append(str(path.parent))
        return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"))
    sys.path.insert(0, str(root))
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "_model_file"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _candidates(module: ModuleType) -> list[str]:
    """The best kind of name that the file has: get_model, else module instances, else its own module classes."""
    names = vars(module)
    if "get_model" in names:
        return ["get_model"]
    instances = {id(value): name for name, value in names.items() if isinstance(value, nn.Module)}
    # A script's loss function is a module too.
    built = [name for name in instances.values() if type(names[name]).__module__ != nn.modules.loss.__name__]
    modules = {x: name for name, x in names.items() if inspect.isclass(x) and issubclass(x, nn.Module)}
    classes = {x: name for x, name in modules.items() if x.__module__ == module.__name__}
    # A shared activation is no model while a class of the file's own is left.
    substantial = [name for name in built if type(names[name]) in classes or names[name].state_dict()]
    return substantial or list(classes.values()) or built


def _only_model(module: ModuleType, location: str) -> str:
    names = _candidates(module)
    if not names:
        raise ConversionError(f"{location} has no get_model(), and no nn.Module class or instance of its own")
    if len(names) > 1:
        hint = f"Choose one, as in {location}:{names[-1]}"
        raise WrongUsage(f"{location} holds several models: {', '.join(names)}. {hint}")
    return names[0]


def _construct(build: Any, name: str, model_args: dict[str, Any]) -> Any:
    with as_refusal(f"{name}() failed"):
        signature = inspect.signature(build)
        try:
            signature.bind(**model_args)
        except TypeError as error:
            raise WrongUsage(
                f"cannot call {name}({', '.join(signature.parameters)}): {error}. "
                "Its arguments come from --model-arg KEY=VALUE."
            ) from None
        seed()
        return build(**model_args)


def _unpack(found: Any, name: str) -> Source:
    if isinstance(found, ExportedProgram) or is_signatures(found):
        as_exportables(found)
        return Source(found)
    match found if isinstance(found, tuple | list) else (found,):
        case (nn.Module() as model,):
            args, kwargs = (), {}
        case (nn.Module() as model, Mapping() as named):
            args, kwargs = (), dict(named)
        case (nn.Module() as model, tuple() | list() | torch.Tensor() as given):
            args, kwargs = _positional(given), {}
        case (nn.Module() as model, tuple() | list() | torch.Tensor() as given, Mapping() | None as optional):
            args, kwargs = _positional(given), dict(optional or {})
        case parts:
            kinds = ", ".join(type(part).__name__ for part in parts)
            raise ConversionError(
                f"{name} gives ({kinds}), but must give an nn.Module, (module, args) or (module, args, kwargs), "
                "or a dict of exported programs"
            )
    # What torch.compile and DataParallel wrap has the real parameter names.
    return Source(as_exportable(model), args, kwargs)


def _positional(given: Any) -> tuple[Any, ...]:
    return (given,) if isinstance(given, torch.Tensor) else tuple(given)
