"""A TorchScript graph, written out as a Python function with real branches and loops.

Nothing of the graph's becomes code but through `repr`, or as a checked identifier. Other values are globals.
"""

import hashlib
import keyword
import linecache
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from torch2tfl.errors import one_line
from torch2tfl.pytorch.torchscript import operators, values
from torch2tfl.pytorch.torchscript.graphs import CLAIMED_CALL, MODULE_CALL, Block, Graph, Node, Value, claimed_function
from torch2tfl.pytorch.torchscript.interception import PACKAGE

_ENDLESS = 2**63 - 1  # the number of turns of a `while`
_BUILTINS = ("getattr", "setattr", "range", "RuntimeError")
_PLACE = re.compile(r'File "(?!code/)(.+)", line (\d+)|^(.+)\((\d+)\): ', re.MULTILINE)


def translate(
    graph: Graph, schema: Any, title: str, fields: values.Fields, packed: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`title` names the code in messages. The attributes that it reads of any class are added to `fields`.

    A method adds its packed constants to `packed`, and expects them as attributes, where export can unpack them.
    """
    writer = _Writer(fields, packed)
    parameters = []
    for value, argument in zip(graph.inputs(), schema.arguments, strict=True):
        name = writer.variables[value.unique()] = writer.fresh(argument.name)
        parameters.append(name + f"={writer.literal(argument.default_value)}" * argument.has_default_value())
    name = writer.fresh(schema.name.rpartition(".")[2])
    body = [*writer.block(graph), f"return {writer.listed(graph.outputs())}"]
    source = "\n".join([f"def {name}({', '.join(parameters)}):", *_indented(body), ""])
    file = f"<TorchScript of {one_line(title)} {hashlib.sha256(source.encode()).hexdigest()[:6]}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), writer.globals)
    return writer.globals[name]


class _Writer:
    def __init__(self, fields: values.Fields, packed: dict[str, Any] | None) -> None:
        self.globals: dict[str, Any] = {"__name__": PACKAGE}
        self.variables: dict[int, str] = {}  # or for a constant, its expression
        self._fields, self._packed = fields, packed
        self._counts = dict.fromkeys((*_BUILTINS, *keyword.kwlist, "__name__", "__builtins__", "__debug__"), 0)
        self._shared: dict[int, str] = {}

    def fresh(self, wish: str) -> str:
        name = base = wish if wish.isidentifier() and unicodedata.is_normalized("NFKC", wish) else "t"
        while name in self._counts:
            self._counts[base] += 1
            name = f"{base}_{self._counts[base]}"
        self._counts[name] = 0
        return name

    def literal(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return f"({value!r})" if repr(value).startswith("-") else repr(value)
        if type(value) is list:
            return f"[{', '.join(map(self.literal, value))}]"
        return self._global(value, "constant")

    def listed(self, items: Iterable[Value]) -> str:
        return ", ".join(self.variables[value.unique()] for value in items)

    def block(self, block: Graph | Block) -> Iterator[str]:
        for node in block.nodes():
            if node.kind() == "prim::Constant":
                yield from self._constant(node)
            elif node.kind() == "prim::If":
                yield from self._branch(node)
            elif node.kind() == "prim::Loop":
                yield from self._loop(node)
            else:
                expression, targets = self._expression(node), self._declared(node.outputs())
                comma = "," * (node.outputsSize() == 1 and node.kind() in _UNPACKING)
                yield f"{targets}{comma} = " * bool(targets) + expression + _comment(node)

    def _global(self, value: Any, wish: str) -> str:
        if id(value) not in self._shared:
            self._shared[id(value)] = name = self.fresh(wish)
            self.globals[name] = value
        return self._shared[id(value)]

    def _declared(self, items: Iterable[Value]) -> str:
        items = list(items)
        for value in items:
            self.variables[value.unique()] = self.fresh(value.debugName().partition(".")[0])
        return self.listed(items)

    def _constant(self, node: Node) -> Iterator[str]:
        is_used = node.output().uses() and node.output().type().kind() != "FunctionType"
        value = values.constant_of(node) if is_used else None
        if self._packed is not None and values.is_packed(value):
            self._packed[name := f"_packed_constant_{len(self._packed)}"] = value
            text = f"{next(iter(self.variables.values()))}.{name}"  # of the first parameter, which is the module
        else:
            text = self.literal(value)
        if text.startswith("["):  # one list for all its uses
            yield f"{self._declared(node.outputs())} = {text}"
        else:
            self.variables[node.output().unique()] = text

    def _branch(self, node: Node) -> Iterator[str]:
        targets, condition = self._declared(node.outputs()), self.listed(node.inputs())

        def way(block: Block) -> list[str]:
            return [*self.block(block), *_assignment(targets, self.listed(block.outputs()))]

        first, second = node.blocks()
        if condition in ("True", "False"):
            yield from way(first if condition == "True" else second)
        else:
            yield from (f"if {condition}:{_comment(node)}", *_indented(way(first)), "else:", *_indented(way(second)))

    def _loop(self, node: Node) -> Iterator[str]:
        (block,), (turns, starts, *initial) = node.blocks(), node.inputs()
        (counter, *carried), (goes_on, *updated) = block.inputs(), block.outputs()
        state, index, going = self._declared(carried), self._declared([counter]), self.fresh("going")
        for result, value in zip(node.outputs(), carried, strict=True):
            self.variables[result.unique()] = self.listed([value])
        yield from _assignment(state, self.listed(initial))
        yield f"{going} = {self.listed([starts])}"
        body = [*self.block(block), f"{going} = {self.listed([goes_on])}", *_assignment(state, self.listed(updated))]
        if self.listed([turns]) != str(_ENDLESS):
            yield f"for {index} in range({self.listed([turns])}):{_comment(node)}"
            yield from _indented([f"if not {going}: break", *body])
        else:
            yield from [f"{index} = 0"] if counter.uses() else []
            yield f"while {going}:{_comment(node)}"
            yield from _indented([*body, f"{index} += 1"] if counter.uses() else body)

    def _expression(self, node: Node) -> str:
        args = [self.listed([value]) for value in node.inputs()]
        kind, listed = node.kind(), ", ".join(args)
        match kind.removeprefix("prim::"):
            case "GetAttr":
                self._fields.setdefault(str(node.input().type()), {})[node.s("name")] = node.output().type()
                return f"getattr({listed}, {node.s('name')!r})"
            case "SetAttr":
                return f"setattr({args[0]}, {node.s('name')!r}, {args[1]})"
            case "ModuleContainerIndex":
                return f"{self._global(_child, 'child')}({listed})"
            case "ListConstruct":
                return f"[{listed}]"
            case "TupleConstruct":
                named = values.tuple_class(node.output().type())
                return f"{self._global(named, 'record')}({listed})" if named else f"({listed}{',' * bool(args)})"
            case "DictConstruct":
                return "{" + ", ".join(f"{k}: {x}" for k, x in zip(args[::2], args[1::2], strict=True)) + "}"
            case "ListUnpack" | "TupleUnpack" | "unchecked_cast":
                return listed
            case "TupleSlice":
                return f"{listed}[{node.i('beg')}:{node.i('end')}]"
            case "ConstantChunk":
                return f"{listed}.chunk({node.i('chunks')}, {node.i('dim')})"
            case "tolist":
                return f"{args[0]}.tolist()"
            case "isinstance":
                return f"{self._global(values.is_instance, 'is_instance')}({listed}, {values.tested_types(node)!r})"
            case "CreateObject":
                return f"{self._global(SimpleNamespace, 'Instance')}()"
            case "RaiseException":
                return f"raise RuntimeError({args[0]})"
            case "Uninitialized":
                return "None"
            case "Enter" | "Exit" if str(node.inputsAt(0).type()).startswith("__torch__.torch."):
                return "None"  # no_grad, autocast and the profiler's marks change nothing here
        if kind == MODULE_CALL:
            return f"{self._global(_call, 'call')}({args[0]}, {node.s('name')!r})({', '.join(args[1:])})"
        if kind == CLAIMED_CALL:
            return f"{self._global(claimed_function(node.s('name')), 'claimed')}({listed})"
        if kind == "prim::CallMethod":  # of a class that is written in C++
            return f"getattr({args[0]}, {node.s('name')!r})({', '.join(args[1:])})"
        if kind == "prim::PythonOp":
            sources = {"d": iter(args), "c": map(self.literal, node.scalar_args())}
            listed = ", ".join(next(sources[letter]) for letter in node.cconv())
            return f"{self._global(_call_python, 'python')}({self._global(node.pyobj(), 'function')}, {listed})"
        # A primitive with attributes is made for its own node, and crashes if it is called without one.
        if operators.schema_of(node) and not (kind.startswith("prim::") and node.hasAttributes()):
            return f"{self._global(operators.function_for(node.schema()), kind.partition('::')[2])}({listed})"
        return f"{self._global(_refuse, 'unknown')}({kind!r})"


_UNPACKING = ("prim::ListUnpack", "prim::TupleUnpack", "prim::ConstantChunk")


def _call(module: Any, method: str) -> Any:
    """Export learns which module an operator is in from the call of the module itself."""
    return module if method == "forward" else getattr(module, method)


def _call_python(function: Callable[..., Any], *args: Any) -> Any:
    """A custom autograd function, or a method under `torch.jit.ignore`, which expects a ScriptModule."""
    return function(*(x._as_script() if hasattr(x, "_as_script") else x for x in args))


def _child(container: Any, key: int | str) -> Any:
    return container._modules[key] if isinstance(key, str) else list(container._modules.values())[key]


def _refuse(kind: str) -> None:
    raise NotImplementedError(f"TorchScript's {kind} cannot be followed. Convert the module that it was made from.")


def _assignment(targets: str, sources: str) -> list[str]:
    return [f"{targets} = {sources}"] if targets else []


def _indented(lines: list[str]) -> list[str]:
    return [f" {line}" for line in lines or ["pass"]]


def _comment(node: Node) -> str:
    """The line of the user's that it was made from, where TorchScript has kept that."""
    places = [(a or c, b or d) for a, b, c, d in _PLACE.findall(node.sourceRange())]
    own = [(file, line) for file, line in places if not re.search(r"[/\\]torch[/\\]", file)] or places
    return f"  # {one_line(':'.join(own[0]))}" if own else ""
