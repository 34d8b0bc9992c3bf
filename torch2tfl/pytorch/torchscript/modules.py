"""An ordinary module in place of a ScriptModule. Export sees its translation, and its results stay TorchScript's."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from torch2tfl.pytorch.half_weights import HALVES
from torch2tfl.pytorch.torchscript import graphs, values
from torch2tfl.pytorch.torchscript.interception import PACKAGE
from torch2tfl.pytorch.torchscript.translation import translate

Function = Callable[..., Any]

_ROUNDING = 1e-6
_is_inside: ContextVar[bool] = ContextVar("whether translated code is the caller", default=False)


def translated_module(module: nn.Module) -> nn.Module:
    """A copy without TorchScript, which shares its tensors, and its other submodules."""
    builder = _Builder()

    @functools.cache
    def replaced(module: nn.Module) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):
            return builder.build(module)
        if not any(isinstance(one, torch.jit.ScriptModule) for one in module.modules()):
            return module
        twin = object.__new__(type(module))
        children = {name: child if child is None else replaced(child) for name, child in module._modules.items()}
        vars(twin).update(vars(module), _modules=children)
        return twin

    return replaced(module)


def translated_function(function: Any) -> Function:
    python = translate(graphs.prepared(function.graph, True), function.schema, function.name, {})
    return lambda *args, **kwargs: _in_float32(python, args, kwargs)


class _Translated(nn.Module):
    """Its tensors and attributes are the state. `_script` is only read, and `_names` lists the attributes it has."""

    _packed: ClassVar[dict[str, Any]]
    _script: Any
    _names: tuple[str, ...]

    def _as_script(self) -> Any:
        """A ScriptModule in this module's state, which it is free to change."""
        script = copy.copy(self._script)
        for name in self._names:
            value = getattr(self, name)
            script.setattr(name, value if name in self._parameters else _copied(value))
        for name, child in self._modules.items():
            script.setattr(name, cast(_Translated, child)._as_script())
        return script

    def _variables(self, script: Any) -> Iterator[tuple[nn.Module, str, Any]]:
        """What a call may have changed in such a ScriptModule, and where that belongs here."""
        yield from ((self, name, script.getattr(name)) for name in self._names if name not in self._parameters)
        for name, child in torch._C.ModuleDict(script).items():
            yield from cast(_Translated, self._modules[name])._variables(child)

    def _adopt(self, script: Any) -> None:
        for owner, name, value in self._variables(script):
            (owner._buffers if name in owner._buffers else vars(owner))[name] = value


class _Builder:
    """Tensors that are tied stay so."""

    def __init__(self) -> None:
        self._fields: values.Fields = {}
        self._tensors: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}
        self._classes: dict[str, list[tuple[Any, type[_Translated]]]] = {}

    def build(self, script: torch.jit.ScriptModule) -> nn.Module:
        module = self._module(script._c)
        # The hooks of a submodule are part of its caller's graph, and so only these are left to run.
        for hook in script._c._get_forward_pre_hooks():
            module.register_forward_pre_hook(self._translated(hook, type(module).__name__))
        for hook in script._c._get_forward_hooks():
            module.register_forward_hook(self._translated(hook, type(module).__name__))
        return module

    def _module(self, script: Any) -> _Translated:
        kind = script._type()
        concrete: Any = torch._C.ConcreteModuleType.from_jit_type(kind)
        module = self._class(script, concrete)()
        module._modules.update({name: self._module(child) for name, child in torch._C.ModuleDict(script).items()})
        buffers, names = dict(cast(Any, torch._C.BufferDict(script)).items()), []
        for name, (inner, is_parameter) in concrete.get_attributes().items():
            if values.is_record(inner):
                vars(module)[name] = values.record_in(script, name, inner, self._fields)
                continue
            value = tree_map_only(Tensor, functools.partial(self._tensor, is_parameter), script.getattr(name))
            (module._parameters if is_parameter else module._buffers if name in buffers else vars(module))[name] = value
            names.append(name)
        vars(module).update(module._packed, _script=script, _names=tuple(names))
        return module

    def _class(self, script: Any, concrete: Any) -> type[_Translated]:
        """The modules of one type share their code."""
        kind = script._type()
        namesakes = self._classes.setdefault(kind.qualified_name(), [])
        if known := next((made for other, made in namesakes if other == kind), None):
            return known
        name, methods = kind.name(), map(script._get_method, script._method_names())
        packed: dict[str, Any] = {}
        members = {
            one.name: _method(self._translated(one, name, packed), one)
            for one in methods
            if not one.name.endswith("state__")
        }
        made = type(
            name, (_Translated,), {**concrete.get_constants(), **members, "_packed": packed, "__module__": PACKAGE}
        )
        namesakes.append((kind, made))
        return made

    def _translated(self, method: Any, owner: str, packed: dict[str, Any] | None = None) -> Function:
        return translate(
            graphs.prepared(method.graph, True), method.schema, f"{owner}.{method.name}", self._fields, packed
        )

    def _tensor(self, is_parameter: bool, tensor: Tensor) -> Tensor:
        if (key := (id(tensor), is_parameter)) not in self._tensors:
            own = _widened(tensor.detach())
            self._tensors[key] = tensor, nn.Parameter(own, requires_grad=False) if is_parameter else own
        return self._tensors[key][1]


def _method(python: Function, method: Any) -> Function:
    signature = inspect.signature(python)
    in_torchscript = functools.cache(lambda: graphs.as_function(graphs.prepared(method.graph, False)))

    def judged(module: _Translated, /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(module, *args, **kwargs)
        bound.apply_defaults()
        return _judged(module, python, in_torchscript(), bound.args[1:])

    @functools.wraps(python)
    def call(module: _Translated, /, *args: Any, **kwargs: Any) -> Any:
        if _is_inside.get():
            return python(module, *args, **kwargs)
        token = _is_inside.set(True)
        try:
            return _in_float32(
                functools.partial(python if torch.compiler.is_exporting() else judged, module), args, kwargs
            )
        finally:
            _is_inside.reset(token)

    return call


def _judged(module: _Translated, python: Function, in_torchscript: Function, args: tuple[Any, ...]) -> Any:
    """TorchScript's result, and its next state.

    Verification looks into a call with function modes, to break ties or to find a faulty layer, and they see only
    Python. So the translation runs under them too. Its result counts only if, left alone, it gives TorchScript's.
    """
    with torch._C.DisableTorchFunction():
        start, after, spare = module._as_script(), module._as_script(), _copied(args)
        with torch.random.fork_rng(devices=[]), torch.jit.optimized_execution(False):
            try:
                expected = in_torchscript(after, *_copied(args))
            except (RuntimeError, torch.jit.Error) as error:  # its reason comes after a page of code
                raise RuntimeError(str(error).strip().rpartition("\nRuntimeError: ")[2]) from error
        random_state = torch.get_rng_state()

    def agrees(result: Any) -> bool:
        with torch._C.DisableTorchFunction():
            state = [(getattr(owner, name), value) for owner, name, value in module._variables(after)]
            return all(_same(*pair) for pair in [(result, expected), *state])

    def translated(args: tuple[Any, ...]) -> Any:
        try:
            return python(module, *args)
        except RuntimeError as error:  # the model is sound, and export reports this if it takes that way
            return error

    result = translated(args)
    if agrees(result):
        return result
    disturbed = module._as_script()
    with torch._C.DisableTorchFunction():
        module._adopt(start)
        torch.set_rng_state(random_state)
        is_faithful = agrees(translated(spare))
    module._adopt(disturbed if is_faithful else after)
    return result if is_faithful else expected


def _same(got: Any, expected: Any) -> bool:
    def same(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return isinstance(b, torch.ScriptObject) or (not (torch.is_tensor(a) or torch.is_tensor(b)) and a == b)
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        a, b = a.to_dense(), b.to_dense()
        if torch.equal(a, b) or not (a.is_floating_point() or a.is_complex()):
            return torch.equal(a, b)
        return torch.allclose(a, b, _ROUNDING, _ROUNDING * float(b.abs().nan_to_num(0, 0).median()), equal_nan=True)

    ours, theirs = tree_leaves(got), tree_leaves(expected)
    return len(ours) == len(theirs) and all(map(same, ours, theirs))


def _copied(value: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, value)


def _widened(value: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.float() if x.dtype in HALVES else x, value)


def _in_float32(function: Function, args: Any, kwargs: Any) -> Any:
    """A caller in half precision gets that back."""
    halves = [x.dtype for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.dtype in HALVES]
    if not halves:
        return function(*args, **kwargs)
    result = function(*_widened(args), **_widened(kwargs))
    return tree_map_only(Tensor, lambda y: y.to(halves[0]) if y.dtype == torch.float32 else y, result)
