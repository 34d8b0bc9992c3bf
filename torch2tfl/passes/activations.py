"""Finding the runtime's own activation functions in the ways that people spell them."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torch2tfl.ir import Constant, Graph, Interpreter, Node, Value
from torch2tfl.ir.sizes import same_shape
from torch2tfl.ops import tfl
from torch2tfl.transforms import RuleSet, uniform

_SMOOTH = (
    *(tfl.add, tfl.sub, tfl.mul, tfl.div, tfl.neg, tfl.square, tfl.abs, tfl.sign, tfl.pow, tfl.exp, tfl.tanh),
    *(tfl.logistic, tfl.gelu, tfl.maximum, tfl.minimum, tfl.relu, tfl.relu6, tfl.relu_n1_to_1),
)
MOST_STEPS = 48
# Each takes fewer than three operators. With it, the same function in PyTorch.
_GATES: list[tuple[Callable[[Value], Value], Callable[[Tensor], Tensor]]] = [
    (tfl.gelu, F.gelu),
    (lambda x: tfl.gelu(x, approximate=True), lambda x: F.gelu(x, approximate="tanh")),
    (tfl.hard_swish, F.hardswish),
    (lambda x: tfl.mul(x, tfl.logistic(x)), F.silu),
]

RULES = RuleSet()


@RULES.rule(tfl.maximum, tfl.minimum)
def clamps_as_relus(node: Node) -> Value | None:
    bound = uniform(node.y)
    if node.x.dtype != torch.float32 or bound is None or not same_shape(node.x.shape, node.out.shape):
        return None
    if bound == (-math.inf if node.op is tfl.maximum else math.inf):
        return node.x
    if node.op is tfl.maximum:
        return tfl.relu(node.x) if bound == 0 else None
    if bound == 6 and (inner := node.x.made_by(tfl.relu)):
        return tfl.relu6(inner.x)
    if bound == 1 and (inner := node.x.made_by(tfl.maximum)) and uniform(inner.y) == -1:
        return tfl.relu_n1_to_1(inner.x) if same_shape(inner.x.shape, node.out.shape) else None
    return None


@RULES.rule(tfl.mul, tfl.div)
def handwritten_gate(node: Node) -> Value | None:
    """GELU, hard-swish and SiLU are x times a function of x, and people spell them in many ways.

    So the formula is not matched but evaluated, in float64 at every scale, and compared to within float32's rounding.
    """
    if node.out.dtype != torch.float32:
        return None
    for x in _factors(node, 3):
        steps: dict[Value, Node] = {}
        if not _depends_only_on(x, node, steps) or len(steps) < 3:
            continue
        (result,) = _InFloat64(Graph([x], list(steps.values()), node.outputs))([_probe()])
        for gate, function in _GATES:
            close = (result - function(_probe())).abs() <= 4e-7 * _probe().abs()
            if close.all() and same_shape(x.shape, node.out.shape):
                return gate(x)
    return None


class _InFloat64(Interpreter):
    def constant(self, value: Constant) -> Tensor:
        return value.tensor().double().reshape(())


def _factors(node: Node, depth: int) -> list[Value]:
    found = [x for x in node.inputs[: 2 if node.op is tfl.mul else 1] if not isinstance(x, Constant)]
    inner = [product for x in found if depth > 1 and (product := x.made_by(tfl.mul, tfl.div))]
    return found + [x for product in inner for x in _factors(product, depth - 1)]


def _depends_only_on(x: Value, node: Node, steps: dict[Value, Node], depth: int = 0) -> bool:
    """Whether the node is a function of `x` and of numbers. `steps` gets the nodes between, in order."""
    for y in node.inputs:
        if y is x or y in steps or (isinstance(y, Constant) and y.numel() == 1):
            continue
        inner = y.made_by(*_SMOOTH)
        if not inner or len(steps) + depth > MOST_STEPS or not _depends_only_on(x, inner, steps, depth + 1):
            return False
    steps[node.out] = node
    return True


@functools.cache
def _probe() -> Tensor:
    scales = torch.logspace(-4, 38, 169, dtype=torch.float64)
    return torch.cat([-scales, torch.linspace(-10, 10, 1000, dtype=torch.float64), scales])
