"""The one walk from an exported ATen graph to a TFL graph."""

import operator
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.utils._pytree import tree_leaves, tree_map_only

from torch2tfl.decomps import higher_order
from torch2tfl.decomps.gaps import explain
from torch2tfl.decomps.tracing import recorded
from torch2tfl.decomps.tracing.symbols import SYMBOLS, Symbols, symbolic_scalar
from torch2tfl.decomps.tracing.tensor import Cell, Traced, emit, file_dtype, narrowed, traced, untraced, value_of, wrap
from torch2tfl.decomps.tracing.tracer import Tracer
from torch2tfl.errors import ConversionError, Problem, Unsupported
from torch2tfl.fileformat.metadata import DynamicSize
from torch2tfl.ir import Builder, Constant, Graph, Origin, Value, current_builder
from torch2tfl.ir.dtypes import dtype_name
from torch2tfl.ir.sizes import expression, is_symbolic, static
from torch2tfl.lowering.scopes import Scope
from torch2tfl.ops import tfl
from torch2tfl.ops.size_arithmetic import unmerged
from torch2tfl.pytorch import model_settings, origin_of
from torch2tfl.pytorch.decisions import branch_of

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_NUMBER_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float32, torch.SymBool: torch.bool}


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    counts: Counter[str]  # how often each operator's lowering ran
    notices: list[str]
    random_outputs: list[int]
    state: list[str]  # the names of the stored tensors that the graph carries
    problems: list[Problem]
    first_cause: Exception | None


def lower(program: ExportedProgram, sizes: Mapping[sympy.Symbol, DynamicSize], state: Sequence[str] = ()) -> Lowered:
    """`sizes` has the name, range and example of each symbol in the inputs' shapes. `state` is changed elsewhere.

    With problems, the graph is the rest of the model: what a failed node reads is an output, and its result an input.
    """
    # Which buffers are state shows only on the way, and those cannot be folded as constants: start again with them.
    while True:
        walk = _Walk(program, sizes, list(state))
        graph = walk.run()
        if walk.changed == walk.state:
            break
        state = walk.changed
    random = [] if walk.problems else _random_outputs(graph)
    return Lowered(graph, walk.tracer.counts, walk.notices(), random, walk.state, walk.problems, walk.first_cause)


def stored_tensors(program: ExportedProgram) -> dict[str, Tensor]:
    tensors = {**program.state_dict, **program.constants}
    return {spec.target: tensors[spec.target] for spec in program.graph_signature.input_specs if spec.kind in _STORED}  # type: ignore[index,misc]


class _Walk:
    def __init__(self, program: ExportedProgram, sizes: Mapping[sympy.Symbol, DynamicSize], state: list[str]) -> None:
        self.program, self.sizes, self.state = program, sizes, state
        self.tracer, self.symbols = Tracer(), Symbols()
        self.numbers: dict[sympy.Symbol, Any] = {}  # ours, for export's symbols
        self.inputs: dict[str, Traced] = {}
        self.stored: dict[str, Traced] = {}
        self.tied: dict[Hashable, Cell] = {}
        self.changed: list[str] = []
        self.problems: list[Problem] = []
        self.first_cause: Exception | None = None
        self.loose: tuple[list[Value], list[Value]] = [], []  # the results and the operands of the nodes that failed
        self.dtypes: set[torch.dtype] = set()
        self.checker = recorded.Checker(program, {symbol: size.example for symbol, size in sizes.items()}, self.symbols)

    def run(self) -> Graph:
        token = SYMBOLS.set(self.symbols)
        try:
            with model_settings(least=torch.float32), torch.inference_mode(), Builder() as builder, self.tracer:
                return self._graph(builder)
        except Unsupported as error:
            raise ConversionError(f"the model's inputs, weights or outputs cannot be converted\n{error}") from error
        finally:
            SYMBOLS.reset(token)

    def notices(self) -> list[str]:
        changed = [name for name, x in self.inputs.items() if x.cell.memory.writes]
        unseen = "The caller of the file will not see that change."
        notices = [f"The model changes its input '{name}' in place. {unseen}" for name in changed]
        if other := sorted(dtype_name(t) for t in self.dtypes if t.is_floating_point and t != torch.float32):
            used = " and ".join(other)
            notices.append(f"The model uses {used}. The file computes in float32, and takes and returns it.")
        return notices

    def _graph(self, builder: Builder) -> Graph:
        signature, graph = self.program.graph_signature, self.program.graph
        placeholders = graph.find_nodes(op="placeholder")
        arguments = [self._argument(node, spec) for node, spec in zip(placeholders, signature.input_specs, strict=True)]
        first = {name: value_of(narrowed(self._weight(name))) for name in self.state}
        inputs = [value_of(x) for x in (*self.inputs.values(), *(self.stored[name] for name in self.state))]
        cells = {name: x.cell for name, x in self.stored.items()}
        outputs: list[tuple[Traced | None, Traced]] = []  # each with the tensor that it updates, if any
        results = self.walk(self.program.graph_module, arguments)
        for result, node, spec in zip(results, graph.output_node().args[0], signature.output_specs, strict=True):
            if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION):
                target = (self.inputs if spec.kind == OutputKind.USER_INPUT_MUTATION else self.stored)[spec.target]
                outputs.append((target, result.cell.copy()))
            elif spec.kind == OutputKind.USER_OUTPUT and isinstance(node, fx.Node):
                like = node.meta.get("val")
                if isinstance(like, Tensor) or is_symbolic(like):
                    outputs.append((None, self._output(result, like).cell.copy()))
        for updated, result in outputs:
            if updated is not None:
                updated.copy_(result)
        written = [name for name, x in self.stored.items() if x.cell.memory.writes or name in self.state]
        self.changed = [name for name in written if name in self.state or not self._ends_as_it_began(name)]
        for name, x in self.stored.items():
            if x.cell is not cells[name]:
                raise Unsupported(f"forward changes the shape or strides of {name} in place. Use a view of it instead.")
            if twin := next((other for other in written if other != name and self._overlap(name, other)), None):
                raise Unsupported(f"forward changes {twin}, which shares memory with {name}. Clone one of the two.")
        finals = [*(x for updated, x in outputs if updated is None), *(self.stored[name] for name in self.state)]
        values = [value_of(narrowed(x)) for x in finals]
        for side, loose in zip((inputs, values), self.loose, strict=True):
            side[len(side) - len(self.state) : len(side) - len(self.state)] = loose
        return Graph(inputs, builder.nodes, values, self.symbols.examples, list(first.values())).pruned()  # type: ignore[arg-type]

    def _tensor(self, name: str) -> Tensor:
        return (self.program.constants if name in self.program.constants else self.program.state_dict)[name]

    def _ends_as_it_began(self, name: str) -> bool:
        """Such as a weight that is masked in every call, and is masked already. It stays a constant."""
        first, last = value_of(self._weight(name)), value_of(self.stored[name])
        with untraced():
            return isinstance(first, Constant) and isinstance(last, Constant) and first.tensor().equal(last.tensor())

    def _overlap(self, first: str, second: str) -> bool:
        """Whether two stored tensors lie in the same memory without being one tensor, which export would merge."""
        a, b = self._tensor(first), self._tensor(second)
        (a_start, a_end), (b_start, b_end) = _extent(a), _extent(b)
        return a is not b and max(a_start, b_start) < min(a_end, b_end)

    def _weight(self, name: str) -> Traced:
        x = self._tensor(name)
        first = traced(x, name).cell  # tied weights are one constant
        return self.tied.setdefault((x.data_ptr(), x.shape, x.stride(), x.dtype, x.is_conj()), first).copy()

    def _argument(self, node: fx.Node, spec: InputSpec) -> Any:
        like: Any = node.meta.get("val")
        if spec.kind in _STORED:
            assert spec.target
            is_state = spec.target in self.state
            x = wrap(Value(like.shape, file_dtype(like.dtype))) if is_state else self._weight(spec.target)
            return self.stored.setdefault(spec.target, x)
        if not isinstance(like, Tensor):
            if is_symbolic(like):
                hint = "Pass it as a tensor, and call .item()."
                raise Unsupported(f"The input '{node.name}' is a dynamic number. {hint}")
            return getattr(spec.arg, "value", None)
        self.dtypes.add(like.dtype)
        axes = list(map(self._size, like.shape))
        shape = [n * factor + offset for n, factor, offset in axes]
        x = self.inputs[node.name] = wrap(Value(shape, file_dtype(like.dtype)))
        for axis, (number, factor, offset) in enumerate(axes):
            if not static(number) and expression(number) not in current_builder().definitions:
                emit(tfl.define, [(tfl.shape(x)[axis] - offset) // factor], size=number)
        return x

    def _size(self, size: Any) -> tuple[Any, int, int]:
        """An input's size as one of our symbols, times a factor, plus an offset."""
        expr = size.node.expr if is_symbolic(size) else sympy.Integer(size)
        if expr.is_number:
            return int(expr), 1, 0
        offset, term = expr.as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        if not symbol.is_Symbol:  # such as the sum of two other sizes: the file reads it from this axis
            offset, factor, symbol = 0, 1, expr
        if (known := self.sizes.get(symbol)) and known.low == known.high:
            self.numbers[symbol] = known.low
        if symbol not in self.numbers:
            parts = [self.sizes[part] for part in sorted(symbol.free_symbols, key=str)]
            low, high = (parts[0].low, parts[0].high) if symbol.is_Symbol else (1, None)
            example = int(symbol.xreplace({part: self.sizes[part].example for part in symbol.free_symbols}))
            self.numbers[symbol] = number = self.symbols.new(torch.int32, low, high, example)
            self.symbols.names[expression(number)] = "' and '".join(part.name for part in parts)
        return self.numbers[symbol], int(factor), int(offset)

    def _output(self, result: Any, like: Any) -> Traced:
        if isinstance(like, Tensor):
            file_dtype(like.dtype)
            return traced(result)
        make = symbolic_scalar if is_symbolic(result) else torch.scalar_tensor
        return traced(make(result, dtype=_NUMBER_DTYPES[type(like)]))

    def walk(self, module: fx.GraphModule, arguments: Sequence[Any], outer: fx.Node | None = None) -> Any:
        def compute(node: fx.Node, scope: Scope) -> Any:
            if node.op == "get_attr":
                return operator.attrgetter(str(node.target))(module)
            current_builder().origin = origin = origin_of(node, outer)
            before = len(self.problems)
            args, kwargs = fx.node.map_arg((node.args[:1] if branch_of(node) else node.args, node.kwargs), scope.read)
            result = self._call(node, args, kwargs, origin, scope)
            if outer is None and scope.is_outermost and len(self.problems) > before:
                self._cut(result, (args, kwargs))
            return result

        scope = Scope.of(module.graph, arguments, compute, self.numbers)
        scope.run(None)
        return fx.node.map_arg(module.graph.output_node().args[0], scope.read)

    def _call(self, node: fx.Node, args: Any, kwargs: Any, origin: Origin, scope: Scope) -> Any:
        self.tracer.user_rules.clear()
        self.dtypes.update(x.dtype for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor))
        try:
            if node.target is operator.getitem:
                return args[0][args[1]]
            if branch_of(node):
                return scope.branch(node)
            if isinstance(node.target, torch._ops.HigherOrderOperator):
                result = higher_order.lower(node.target, args, lambda module, *xs: self.walk(module, xs, node))
            else:
                result = unmerged(self.checker.call(node, args, kwargs))
            return self.checker.check(node, args, result, self.tracer.user_rules)
        except Exception as error:  # go on with a stand-in, so as to report every cause at once
            self.problems.append(origin.problem(explain(error, node.target, self.symbols, self.tracer.user_rules)))
            self.first_cause = self.first_cause or error
            return tree_map_only((Tensor, *_NUMBER_DTYPES), self._stand_in, node.meta.get("val"))

    def _cut(self, results: Any, operands: Any) -> None:
        """Leave a failed node out, and with it any nested graph that holds one."""
        for x in tree_leaves(results):
            if isinstance(x, Traced):
                x.cell = Cell(Value(x.cell.value.shape, x.cell.value.dtype), x.cell.is_complex)
                self.loose[0].append(x.cell.value)
        self.loose[1].extend(x.cell.value for x in tree_leaves(operands) if isinstance(x, Traced) and x.cell.value.node)

    def _stand_in(self, like: Any) -> Any:
        if not isinstance(like, Tensor):
            return self.checker.example(like)
        shape = [self.checker.translate(size, self.numbers) for size in like.shape]
        dtype = torch.float32 if like.is_floating_point() or like.is_complex() else like.dtype
        return wrap(Value(shape + [2] * like.is_complex(), dtype), like.is_complex())


def _extent(x: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size() * bool(x.numel())


def _random_outputs(graph: Graph) -> list[int]:
    """The positions of the outputs that depend on a random draw, in this call or, through state, an earlier one."""
    random: set[Any] = set()
    count = len(graph.outputs) - len(graph.state)
    while True:
        before = len(random)
        for node in graph.nodes:
            if node.is_random or (random and not random.isdisjoint([*map(id, node.inputs), *node.symbols()])):
                random.update(node.symbols() if node.op is tfl.define else map(id, node.outputs))
        carried = zip(graph.inputs[len(graph.inputs) - len(graph.state) :], graph.outputs[count:], strict=True)
        random.update(id(first) for first, last in carried if id(last) in random)
        if len(random) == before:
            return [position for position, value in enumerate(graph.outputs[:count]) if id(value) in random]
