"""Meeting an error budget: raising the precision of the most sensitive layers, and no more of them than it takes.

Without a budget, the same search mends a dynamic mode where a few layers do most of the harm. Given an estimate of
time, it takes the same steps by what they gain for their price, and so finds the fastest plan.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch2tfl.errors import ConversionError
from torch2tfl.ir import Graph, Interpreter, Node
from torch2tfl.options import DYNAMIC_INT4, DYNAMIC_INT8, FLOAT, FP16, INT8, INT16X8, WEIGHTS_ONLY, Mode
from torch2tfl.quantize.calibration_data import Samples
from torch2tfl.quantize.latency import Estimate
from torch2tfl.quantize.layers import as_filter, as_matrix, floats, readers_in, weights_of
from torch2tfl.quantize.plan import Choice, Plan, Planner, without_islands
from torch2tfl.quantize.ranges import Ranges, rounded
from torch2tfl.quantize.weights import Weights, decoded
from torch2tfl.transforms import noise
from torch2tfl.transforms.masks import is_signal

PROBES = 3  # samples that sensitivity is measured on
CLOSE_ENOUGH = 1 / 50  # of the candidates: each halving of the search costs a run in the interpreter
NEEDED = "the error budget needs it"
SENSITIVE = "the calibration data shows that rounding there does much harm"
SOUND, WORTHWHILE, SLACK = 20.0, 3.0, 1.0  # in dB: the aim of mending, the least gain, and what fewer layers may lose
MARGIN = 0.5  # in dB: a search fits the samples that judge it, so the fastest plan aims higher by this
SAME_PRICE = 1 / 200  # of a plan's: the search for the fastest stops where no more than this is left to gain
MOST_PRUNED = 6  # tries to do without a step that the search took
BY_PRECISION = (INT8, INT16X8, DYNAMIC_INT4, DYNAMIC_INT8, WEIGHTS_ONLY, FP16, FLOAT)
FEW = 1 / 10  # of the weights: the most that one stage of mending raises

Call = Callable[[Sequence[Tensor]], Sequence[Tensor]]
# Given a node, its inputs, its attributes and its first result: what rounding would add to that result, if anything.
Error = Callable[[Node, Sequence[Any], dict[str, Any], Tensor], Tensor | None]


@dataclass(frozen=True)
class Raise:
    """One step up in precision, with the harm that it ends. That comes of rounding this node's result or operands."""

    choices: Plan
    harm: float = 0.0
    node: Node | None = None


@dataclass
class Budget:
    """`load` gives a plan's file in the real interpreter. `judged` has the positions of the outputs that count."""

    graph: Graph
    planner: Planner
    ranges: Ranges
    weights: Weights
    calibration: Samples
    held_out: Samples
    judged: list[int]
    load: Callable[[Plan], Call]

    def __post_init__(self) -> None:
        self.readers = readers_in(self.graph)
        self.wanted = [[outputs[i] for i in self.judged] for outputs in map(Interpreter(self.graph), self.held_out)]
        self.reason = NEEDED if self.planner.options.min_snr else SENSITIVE
        self._by_price: list[Raise] | None = None

    def meet(self, plan: Plan) -> tuple[Plan, float]:
        """The plan that meets the budget, and its ratio."""
        target = self.planner.options.min_snr or 0
        snr = self.measure(plan)
        for stage in (
            () if self.planner.options.integer_only else (self._activations, self._bits, self._inputs, self._floats)
        ):
            if snr >= target or not (steps := stage(plan)):
                continue
            steps, snr = self._fewest(plan, steps, target, self.measure(self._raised(plan, steps)))
            plan = self._raised(plan, steps)
        if all(choice.mode is FLOAT or not (choice.mode.integer or weights_of(node)) for node, choice in plan.items()):
            raise ConversionError(f"the error budget of {target:g} dB cannot be met with any layer quantized")
        if snr < target:
            limit = " with integers only" if self.planner.options.integer_only else ""
            raise ConversionError(
                f"the error budget of {target:g} dB cannot be met{limit}: the best is {snr:.1f} dB. "
                "Lower it, or try a more precise mode."
            )
        return plan, snr

    def mend(self, plan: Plan) -> Plan:
        """Raises a few layers if that gains much. It never refuses, and leaves alone what the user's patterns name."""
        snr, most = self.measure(plan), FEW * _weights_in(plan)
        for stage in (self._bits, self._inputs):
            if snr >= SOUND - WORTHWHILE:
                break
            steps = [one for one in self._unnamed(stage(plan)) if _weights_in(one.choices) <= most]
            totals = itertools.accumulate(_weights_in(one.choices) for one in steps)
            steps = steps[: sum(total <= most for total in totals)]
            if steps and (best := self.measure(self._raised(plan, steps))) >= snr + WORTHWHILE:
                steps, snr = self._fewest(plan, steps, min(SOUND, best - SLACK), best)
                plan = self._raised(plan, steps)
        return plan

    def fastest(
        self, plan: Plan, snr: float, target: float, estimate: Estimate, in_time: Callable[[Plan], bool]
    ) -> tuple[Plan, float]:
        """From a plan and its ratio, the cheapest that reaches the target. It stays as it is if none does `in_time`."""
        if snr >= target or self.planner.options.integer_only:
            return plan, snr
        if self._by_price is None:
            self._by_price = self._unnamed(self._all_steps(plan))
            self._by_price.sort(key=lambda one: -one.harm / estimate.price_of_change(plan, one.choices))
        steps = self._by_price
        counts = range(len(steps), 0, -max(1, round(CLOSE_ENOUGH * len(steps))))
        steps = steps[: next((n for n in counts if in_time(self._raised(plan, steps[:n]))), 0)]
        if not steps or (best := self.measure(self._raised(plan, steps))) < target:
            return plan, snr

        def close(low: int, high: int) -> bool:
            cheaper, dearer = (estimate.price(self._raised(plan, steps[:n])) for n in (low, high))
            return abs(dearer - cheaper) < SAME_PRICE * dearer

        steps, snr = self._fewest(plan, steps, target + MARGIN, best, close)
        steps, snr = self._pruned(plan, steps, target + MARGIN, snr, estimate)
        return self._raised(plan, steps), snr

    def _pruned(
        self, plan: Plan, steps: list[Raise], target: float, snr: float, estimate: Estimate
    ) -> tuple[list[Raise], float]:
        """The ranking is rough, so the dearest of the steps taken may not be needed after all."""
        dearest = sorted(steps, key=lambda one: -estimate.price_of_change(plan, one.choices))
        for node in list(dict.fromkeys(one.node for one in dearest))[:MOST_PRUNED]:
            if snr < target + MARGIN:  # there is nothing to spare
                break
            rest = [one for one in steps if one.node is not node]
            fewer, price = self._raised(plan, rest), estimate.price(self._raised(plan, steps))
            if estimate.price(fewer) < (1 - SAME_PRICE) * price and (found := self.measure(fewer)) >= target:
                steps, snr = rest, found
        return steps, snr

    def _fewest(
        self, plan: Plan, steps: list[Raise], target: float, snr: float, close: Callable[[int, int], bool] | None = None
    ) -> tuple[list[Raise], float]:
        """As few of the first steps as reach the target, or else all of them, which give `snr`."""
        low, high = 0, len(steps)
        close = close or (lambda low, high: high - low <= CLOSE_ENOUGH * len(steps))
        while snr >= target and high - low > 1 and not close(low, high):
            middle = (low + high) // 2
            if (found := self.measure(self._raised(plan, steps[:middle]))) >= target:
                high, snr = middle, found
            else:
                low = middle
        return steps[:high], snr

    def _raised(self, plan: Plan, steps: list[Raise]) -> Plan:
        plan = dict(plan)
        for node, choice in (pair for step in steps for pair in step.choices.items()):
            plan[node] = max(choice, plan[node], key=lambda one: BY_PRECISION.index(one.mode))
        return without_islands(plan, self.readers)

    def _unnamed(self, steps: list[Raise]) -> list[Raise]:
        """Without changes to what the user's patterns name."""
        named = set(filter(self.planner.is_named, {node for one in steps for node in one.choices}))
        left = (replace(one, choices={n: x for n, x in one.choices.items() if n not in named}) for one in steps)
        return [one for one in left if one.choices]

    def _all_steps(self, plan: Plan) -> list[Raise]:
        """Those of every stage, so that they can be taken in any order."""
        floated, widened = self._activations(plan), self._bits(plan)
        unrounded = self._inputs(plan := self._raised(plan, floated + widened))
        exact = self._floats(self._raised(plan, unrounded))
        # A dynamic layer rounds its input again, so the harm of that does not end with the integer tensor.
        again = {one.node: one.harm for one in unrounded}
        around = {one.node.out: one.choices for one in floated if one.node}

        def less_again(step: Raise) -> Raise:
            left = sum(again.get(node, 0) for node in step.choices if node is not step.node)
            return replace(step, harm=max(step.harm - left, 0))

        def with_float_input(step: Raise) -> Raise:
            return replace(step, choices=around.get(step.node.x, {}) | step.choices) if step.node else step

        return [*map(less_again, floated), *widened, *map(with_float_input, unrounded + exact)]

    def measure(self, plan: Plan) -> float:
        """The ratio of the worst output, in its worst part and sample."""
        got = list(map(self.load(plan), self.held_out))
        found = [math.inf]
        for position, wanted in zip(self.judged, zip(*self.wanted, strict=True), strict=True):
            # An output of another shape counts as all error.
            pairs = [
                (y if y.shape == want.shape else 0 * want, want)
                for y, want in zip((one[position] for one in got), wanted, strict=True)
            ]
            if pairs := [pair for pair in pairs if pair[1].numel()]:
                found += [one.decibels for one in noise.ratios(pairs) if one.certain or one.part is None]
                found.append(noise.across_trials(pairs) - 10 * math.log10(noise.OFFSET_SHARE))  # credit as for a mean
        return min(min(found), 200)

    def _activations(self, plan: Plan) -> list[Raise]:
        """A tensor is spared its rounding only if its maker and all its readers work on floats."""
        around = {node: (node, *self.readers.get(node.out, [])) for node in plan if floats(node.outputs[:1])}
        sides = {node: [n for n in near if n in plan and plan[n].mode.integer] for node, near in around.items()}

        def error(node: Node, tensors: Sequence[Any], attrs: dict[str, Any], y: Tensor) -> Tensor | None:
            if not sides.get(node) or node.out in self.ranges.masks:
                return None
            encoding = self.ranges.encoding(node.out, plan[sides[node][0]].mode.activations)
            return rounded(y, encoding).sub_(encoding.zero_point).mul_(encoding.step).sub_(y)

        def floated(nodes: list[Node]) -> Plan:
            return {node: self.planner.with_float_activations(node, DYNAMIC_INT8, self.reason) for node in nodes}

        harms = self._ranked(error, [node for node in sides if sides[node]])
        steps = [Raise(floated(sides[node]), harm, node) for node, harm in harms.items()]
        rest = floated([node for node in plan if plan[node].mode.integer])
        return [*steps, Raise(rest)] if rest else steps

    def _bits(self, plan: Plan) -> list[Raise]:
        return self._each(self._by_weights(plan, lambda mode: mode.blockwise), DYNAMIC_INT8)

    def _inputs(self, plan: Plan) -> list[Raise]:
        """Dynamic kernels still round their input, to a range that they find as they run."""

        def error(node: Node, tensors: Sequence[Any], attrs: dict[str, Any], y: Tensor) -> Tensor:
            x = tensors[0]
            axes = (-1,) if node.filter.ndim == 2 else (1, 2, 3)
            step = (x.amax(axes, True).clamp(min=0) - x.amin(axes, True).clamp(max=0)).clamp(min=1e-20) / 255
            return node.op.run([(x / step).round() * step, *tensors[1:]], attrs)[0] - y

        layers = [node for node in plan if node.op.is_layer and plan[node].mode is DYNAMIC_INT8]
        return self._each(self._ranked(error, layers), WEIGHTS_ONLY)

    def _floats(self, plan: Plan) -> list[Raise]:
        return self._each(self._by_weights(plan, _is_last_before_float), FLOAT)

    def _each(self, harms: dict[Node, float], mode: Mode) -> list[Raise]:
        return [Raise({node: Choice(mode, self.reason)}, harm, node) for node, harm in harms.items()]

    def _by_weights(self, plan: Plan, chosen: Callable[[Mode], bool]) -> dict[Node, float]:
        def error(node: Node, tensors: Sequence[Any], attrs: dict[str, Any], y: Tensor) -> Tensor:
            weights = weights_of(node)
            assert weights
            at, mode = node.inputs.index(weights), plan[node].mode
            if not mode.bits:
                matrix = as_matrix(node, tensors[at].half().float())
            else:
                matrix = decoded(node, self.weights.filter(node, weights, mode.bits))
            filter = as_filter(node, matrix, weights.shape)
            return node.op.run([*tensors[:at], filter, *tensors[at + 1 :]], attrs)[0] - y

        return self._ranked(error, [node for node in plan if weights_of(node) and chosen(plan[node].mode)])

    def _ranked(self, error: Error, nodes: list[Node]) -> dict[Node, float]:
        """The most harmful first. One backward pass from random directions in the outputs weighs all errors at once."""
        run = _Sensitivity(self.graph, error, nodes)
        for sample in self.calibration.spread(PROBES) if nodes else ():
            with torch.enable_grad():
                outputs = run(sample)
                if ends := [outputs[i] for i in self.judged if outputs[i].requires_grad and outputs[i].numel()]:
                    torch.autograd.backward(ends, list(map(_direction, ends)))
        return dict(sorted(run.harm.items(), key=lambda pair: -pair[1]))


class _Sensitivity(Interpreter):
    """In a backward pass, `harm` adds up each node's error, weighted by the gradient of its result."""

    def __init__(self, graph: Graph, error: Error, nodes: list[Node]) -> None:
        super().__init__(graph)
        self.harm, self._error = dict.fromkeys(nodes, 0.0), error

    def call(self, node: Node, inputs: Sequence[Any], attrs: dict[str, Any]) -> Sequence[Tensor]:
        plain = [x if x is None else x.detach() for x in inputs]
        y, *others = super().call(node, inputs if floats(node.outputs) else plain, attrs)
        if node in self.harm and y.numel():
            wrong = self._error(node, plain, attrs, y.detach())
            y = y.view_as(y) if y.requires_grad else y.detach().requires_grad_()
            if wrong is not None:
                y.register_hook(functools.partial(self._weigh, node, wrong))
        return [y, *others]

    def _weigh(self, node: Node, wrong: Tensor, gradient: Tensor) -> None:
        self.harm[node] += float((gradient * wrong).nan_to_num_(0, 0, 0).norm()) ** 2


def _weights_in(plan: Plan) -> int:
    return sum(weights.numel() for node in plan if (weights := weights_of(node)))


def _is_last_before_float(mode: Mode) -> bool:
    return mode is not FLOAT and not (mode.integer or mode.blockwise)


def _direction(y: Tensor) -> Tensor:
    """Each part of an output counts alike, however quiet it is."""
    counted = is_signal(y.detach())
    signal = y.detach().where(counted, 0)

    def weight(x: Tensor) -> float:
        return max(noise.power_of(x) * x.numel(), 1e-40) ** -0.5

    weights = torch.full_like(signal, weight(signal))
    for part in (part for part in noise.parts_of([signal]) if part.distinct):
        weights.index_fill_(part.axis, part.positions, weight(part.of(signal)))
    return torch.randn_like(y) * counted * weights
