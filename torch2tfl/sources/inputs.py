"""--input and --dim, applied to a model's own example arguments."""

import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from torch2tfl.capture import parameter_names
from torch2tfl.errors import WrongUsage
from torch2tfl.pytorch import pytrees
from torch2tfl.sources.arguments import DimArgument, InputArgument
from torch2tfl.sources.arrays import StoredArray, stored_arrays
from torch2tfl.sources.source import Source

LIMIT_BYTES = 2**30
IMAGE_SIZE = 224
OTHER_SIZE = 64

_Parameter = inspect.Parameter


@dataclass(frozen=True)
class _Request:
    """What is asked for one input tensor."""

    name: str
    shape: tuple[int | str, ...]
    dtype: str = ""
    stored: StoredArray | None = None


def apply_inputs(source: Source, given: list[InputArgument], dims: dict[str, DimArgument]) -> None:
    """Replace or add the examples that `given` names. The model's other examples stay."""
    wanted = [request for one in given for request in _requests(one)]
    positional = _positional_names(source.model, max(len(source.args), len(wanted)))
    values = dict(zip(positional, source.args, strict=False)) | source.kwargs
    leaves, spec = pytrees.flatten(values)
    paths = {at: path for at, path in enumerate(pytrees.paths(spec)) if isinstance(leaves[at], Tensor)}
    places = dict(zip(pytrees.input_names(paths.values()), paths, strict=True))
    examples = {name: leaves[at] for name, at in places.items()}
    unfilled = [name for name in positional if name not in values]
    requests = _assign(wanted, [*examples, *unfilled], _parameters(source.model))
    requests |= _followers(requests, examples, source.axes)

    sizes = _example_sizes(requests, examples, dims)
    if sizes and isinstance(source.model, ExportedProgram):
        raise WrongUsage(f"a saved program's dynamic sizes were settled on export. Give a number for {min(sizes)}.")
    shapes = {name: [sizes.get(size, size) for size in request.shape] for name, request in requests.items()}
    dtypes = {name: _dtype(request, examples.get(name), source.model) for name, request in requests.items()}
    _check_size(requests, shapes, dtypes)
    made = {
        name: _read(request.stored, dtypes[name])
        if request.stored
        else _invent(name, shapes[name], dtypes[name], examples.get(name), source.model)
        for name, request in requests.items()
    }

    for name, at in places.items():
        leaves[at] = made.get(name, leaves[at])
    values = pytrees.unflatten(leaves, spec) | {name: tensor for name, tensor in made.items() if name not in examples}
    args = []
    for name in positional:
        if name not in values or name in source.kwargs:
            break
        args.append(values.pop(name))
    source.args, source.kwargs = (*args, *source.args[len(args) :]), values
    require_examples(source)
    if sizes:
        source.dynamic_shapes = _dynamic_shapes(source, requests, made, dims)


def invented_like(blanks: tuple[Any, ...], model: nn.Module) -> tuple[Any, ...]:
    """Positional examples, of which only the shapes and dtypes are known."""
    names = parameter_names(model, len(blanks))
    leaves, spec = pytrees.flatten(blanks)
    named = zip((names[int(path[0])] for path in pytrees.paths(spec)), leaves, strict=True)
    return pytrees.unflatten([_invent(name, list(x.shape), x.dtype, None, model) for name, x in named], spec)


def require_examples(source: Source) -> None:
    if not (isinstance(source.model, nn.Module) or source.args or source.kwargs):
        return  # its graph has the shapes
    parameters = list(_parameters(source.model).values())
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    filled = {*_positional_names(source.model, 0)[: len(source.args)], *source.kwargs}
    missing = [one.name for one in named if one.default is one.empty and one.name not in filled]
    if missing or (parameters and not source.args and not source.kwargs):
        missing = missing or [one.name for one in named[:1]]
        raise WrongUsage(
            f"no example input{' for ' * bool(missing)}{', '.join(missing)}.\n"
            f"Give a shape, as in --input {''.join(f'{name}=' for name in missing[:1])}1,3,224,224, "
            "or have get_model() return (module, args)."
        )


def _parameters(model: nn.Module | ExportedProgram) -> Mapping[str, _Parameter]:
    if isinstance(model, ExportedProgram):
        signature = model.module_call_graph[0].signature
        names = (signature and signature.forward_arg_names) or []
        return {name: _Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD) for name in names}
    return inspect.signature(model.forward).parameters


def _positional_names(model: nn.Module | ExportedProgram, count: int) -> tuple[str, ...]:
    return tuple(_parameters(model)) if isinstance(model, ExportedProgram) else parameter_names(model, count)


def _requests(given: InputArgument) -> list[_Request]:
    if not given.file:
        return [_Request(given.name, given.shape, given.dtype)]
    arrays = stored_arrays(given.file)
    if given.name and len(arrays) > 1:
        keys = ", ".join(array.key for array in arrays)
        arrays = [array for array in arrays if array.key == given.name]
        if not arrays:
            raise WrongUsage(f"--input {given.text}: the file has no array {given.name}, only {keys}")
    # NumPy calls the arrays that were saved without a name arr_0, arr_1...
    return [_Request(given.name or re.sub(r"^arr_\d+$", "", one.key), one.shape, given.dtype, one) for one in arrays]


def _assign(requests: list[_Request], slots: list[str], parameters: Mapping[str, _Parameter]) -> dict[str, _Request]:
    """Each request under the name of its input. Those with no name take the remaining slots in order."""
    known = [*slots, *(name for name, one in parameters.items() if one.kind == one.KEYWORD_ONLY)]
    free = iter([name for name in known if all(request.name != name for request in requests)])
    # Beside named parameters, **kwargs would swallow a misspelt name.
    kinds = {one.kind for one in parameters.values()}
    takes_any = kinds - {_Parameter.VAR_POSITIONAL} == {_Parameter.VAR_KEYWORD}
    listing = f"The model's inputs are: {', '.join(known) or 'none'}."
    assigned = {}
    for request in requests:
        name = request.name or next(free, "")
        if not name:
            raise WrongUsage(f"--input gives {len(requests)} inputs, which is too many. {listing}")
        if name not in known and not takes_any:
            origin = f", in {request.stored.path}," if request.stored else ""
            raise WrongUsage(f"--input: {name}{origin} is not an input. {listing}")
        if name in assigned:
            raise WrongUsage(f"--input {name} is given twice")
        assigned[name] = request
    return assigned


def _followers(
    requests: dict[str, _Request], examples: dict[str, Tensor], axes: dict[str, tuple[str, ...]]
) -> dict[str, _Request]:
    """Requests that keep the remaining examples in step, as a mask must be with its tokens."""
    sizes: dict[str, int | str] = {}
    for name, request in requests.items():
        sizes |= dict(zip(axes.get(name, ()), request.shape, strict=False))
    followers = {}
    for name, example in examples.items():
        if name in axes and name not in requests:
            leading = [sizes.get(label, size) for label, size in zip(axes[name], example.shape, strict=False)]
            followers[name] = _Request(name, (*leading, *example.shape[len(leading) :]))
    return followers


def _example_sizes(
    requests: dict[str, _Request], examples: dict[str, Tensor], dims: dict[str, DimArgument]
) -> dict[Any, Any]:
    """A number for each named size: from --dim, else from the model's own example, else a usual one."""
    own: dict[str, int] = {}
    usual: dict[str, int] = {}
    for name, request in requests.items():
        rank = len(request.shape)
        for axis, size in enumerate(request.shape):
            if isinstance(size, str):
                usual.setdefault(size, 1 if axis == 0 and rank > 1 else IMAGE_SIZE if rank == 4 else OTHER_SIZE)
                if name in examples and examples[name].ndim == rank:
                    own.setdefault(size, examples[name].shape[axis])
    sizes = {}
    for size, default in (usual | own).items():
        dim = dims.get(size, DimArgument())
        sizes[size] = dim.example or max(dim.min, min(default, dim.max or default))
    return sizes


def _dtype(request: _Request, example: Tensor | None, model: nn.Module | ExportedProgram) -> torch.dtype:
    if request.dtype:
        return getattr(torch, request.dtype)
    floats = (one.dtype for one in model.parameters() if one.is_floating_point())
    expected = next(floats, torch.float32) if example is None else example.dtype
    # NumPy's default widths are seldom meant, but a change between integers and floats would hide a mistake.
    if request.stored and request.stored.dtype.is_floating_point != expected.is_floating_point:
        return request.stored.dtype
    return expected


def _check_size(requests: dict[str, _Request], shapes: dict[str, list[int]], dtypes: dict[str, torch.dtype]) -> None:
    needs = {
        name: math.prod(shapes[name]) * max(dtypes[name].itemsize, one.stored.dtype.itemsize if one.stored else 0)
        for name, one in requests.items()
    }
    if sum(needs.values()) > LIMIT_BYTES:
        name = max(needs, key=needs.__getitem__)
        raise WrongUsage(
            f"the inputs need {sum(needs.values()):,} bytes, past the limit of {LIMIT_BYTES / 2**30:g} GiB. "
            f"The largest is {name}, of shape {shapes[name]}."
        )


def _read(stored: StoredArray, dtype: torch.dtype) -> Tensor:
    values = stored.read()
    cast = values.to(dtype)
    if not dtype.is_floating_point and not torch.equal(cast.double(), values.double()):
        raise WrongUsage(f"{stored.path} holds values that do not fit {dtype}")
    return cast


def _invent(name: str, shape: list[int], dtype: torch.dtype, example: Tensor | None, model: Any) -> Tensor:
    """Values that the model is likely to accept: the example's own, where there is one."""
    count = math.prod(shape)
    if example is not None and example.numel() and example.is_floating_point() == dtype.is_floating_point:
        values = example.detach().flatten().to(dtype)
        if list(example.shape) != shape:
            values = values.repeat(-(-count // len(values)))[:count]
            # Equal rows would hide a mix-up between them, but the order of a mask or of indices may matter.
            values = values[torch.randperm(count)] if dtype.is_floating_point else values
        return values.reshape(shape).clone()
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype)
    if "mask" in name:
        return torch.ones(shape, dtype=dtype)
    modules = model.modules() if isinstance(model, nn.Module) else ()
    rows = min((one.num_embeddings for one in modules if isinstance(one, nn.Embedding | nn.EmbeddingBag)), default=2)
    high = 2 if dtype == torch.bool else 256 if dtype == torch.uint8 else min(rows, torch.iinfo(dtype).max)
    return torch.randint(high, shape, dtype=dtype)


def _dynamic_shapes(
    source: Source, requests: dict[str, _Request], made: dict[str, Tensor], dims: dict[str, DimArgument]
) -> Any:
    shared: dict[str, Dim] = {}
    shapes = ShapesCollection()
    for name, request in requests.items():
        named = {axis: size for axis, size in enumerate(request.shape) if isinstance(size, str)}
        for size in named.values():
            dim = dims.get(size, DimArgument())
            shared.setdefault(size, Dim(size, min=dim.min, max=dim.max))
        if named:
            shapes[made[name]] = {axis: shared[size] for axis, size in named.items()}
    return shapes.dynamic_shapes(source.model, source.args, source.kwargs)
