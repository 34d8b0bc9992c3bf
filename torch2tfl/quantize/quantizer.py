"""Quantizing one graph: the steps, in order."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from torch2tfl.errors import ConversionError
from torch2tfl.ir import Constant, Graph, Node, Value
from torch2tfl.ops import tfl
from torch2tfl.ops.quantization_support import QuantizedKernels
from torch2tfl.options import AUTO, DYNAMIC_INT8, Quantization
from torch2tfl.quantize.calibration import Statistics
from torch2tfl.quantize.calibration_data import Sample, Samples, held_out
from torch2tfl.quantize.emitter import Recipe, emit
from torch2tfl.quantize.error_budget import Budget, Call
from torch2tfl.quantize.hadamard import rotation
from torch2tfl.quantize.integer_forms import FOR_INTEGERS, FOR_INTEGERS_ONLY
from torch2tfl.quantize.layers import floats, is_quantized, path_of
from torch2tfl.quantize.plan import Plan, Planner
from torch2tfl.quantize.prequantized import Prequantized
from torch2tfl.quantize.ranges import Ranges
from torch2tfl.quantize.smoothing import smoothing, smoothing_of_inputs, smoothing_without_data
from torch2tfl.quantize.standardizing import standardizing
from torch2tfl.quantize.unlike_ranges import UnlikeRanges
from torch2tfl.quantize.weights import Weights
from torch2tfl.results import Kept, Summary, TryOut

SMOOTHING_SAMPLES = 8
MENDING_PROBES, MENDING_SAMPLES = 2, 4  # that rank the layers, and that measure a plan, where nobody has set a budget
NOTHING_TO_JUDGE = "an error budget needs a float output that is not random. Return the scores too."


@dataclass(frozen=True)
class Host:
    """What the pipeline lends: the real interpreter, a progress bar, and facts about the outputs."""

    load: Callable[[Graph], Call]
    progress: Callable[[str, int, int], None]
    random_outputs: list[int]
    float_outputs: bool = False  # whatever the boundary is
    has_task: bool = False
    try_out: Callable[[Graph], TryOut] | None = None  # writes the file for the target, and runs it
    optimised_for: Callable[[Quantization | None], dict[str, Graph]] | None = None  # all the signatures


def quantize_graph(
    graph: Graph, options: Quantization | None, kernels: QuantizedKernels, samples: Samples | None, host: Host
) -> tuple[Graph, Summary | None]:
    """Without options, only a model that is already quantized changes."""
    if is_quantized(graph):
        return _adopt(graph, options, kernels, samples)
    if options is None:
        if samples:
            raise ConversionError("calibration data has no effect without a quantization mode or verification")
        return graph, None
    integers = [mode.name for mode in options.modes if mode.integer]
    if samples is None and (integers or options.min_snr):
        what = "an error budget" if options.min_snr else min(integers)
        demands = options.min_snr or options.integer_only or options.boundary != "float32"
        would_do = not demands and (DYNAMIC_INT8.weights, DYNAMIC_INT8.activations) in kernels.speeds.products
        raise ConversionError(
            f"{what} needs calibration data: a few dozen real inputs. Pass calibration=, or on the command line "
            "give --calibration or define get_calibration()." + " dynamic-int8 needs none." * would_do
        )
    with calibrating(samples):
        judging = None
        if samples and options.min_snr:
            samples, judging = split(samples)
        calibrated = Calibrated(graph, Planner(options, kernels), samples, host)
        plan, snr = calibrated.plan, None
        if samples and judging:
            if not calibrated.judged:
                raise ConversionError(NOTHING_TO_JUDGE)
            host.progress("meet the error budget", 0, 0)
            plan, snr = calibrated.budget(samples, judging).meet(plan)
        elif samples and calibrated.can_be_mended:
            host.progress("find sensitive layers", 0, 0)
            plan = calibrated.budget(samples.spread(MENDING_PROBES), samples.spread(MENDING_SAMPLES)).mend(plan)
        return calibrated.build(plan), calibrated.summary(plan, snr)


@contextlib.contextmanager
def calibrating(samples: Samples | None) -> Iterator[None]:
    if samples and samples.is_blank():  # verifying would use the same data, and see nothing wrong
        raise ConversionError("the calibration data holds one value throughout. Give a few dozen real inputs.")
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        yield


class Calibrated:
    """A graph made ready for one mode. `plan` is what was asked for, and any plan with more precision can be built."""

    def __init__(self, graph: Graph, planner: Planner, samples: Samples | None, host: Host) -> None:
        def shown(label: str, some: Samples) -> Iterator[Sample]:
            for done, sample in enumerate(some):
                host.progress(label, done, len(some))
                yield sample

        self.planner, self._host, self._float_bytes = planner, host, constant_bytes(graph)
        options, statistics = planner.options, None
        if static := any(mode.integer for mode in options.modes):
            graph = (FOR_INTEGERS_ONLY if options.integer_only else FOR_INTEGERS)(graph)
        plan = planner.plan(graph)
        _refuse_floats(plan, options)
        data = samples if any(mode.bits for mode in options.modes) else None
        few, spares = data and data.spread(SMOOTHING_SAMPLES), static and not options.integer_only
        unlike = UnlikeRanges(graph, few) if few and spares else None
        if unlike and unlike.values:
            graph, _, _ = standardizing(graph, plan, unlike).apply(graph, plan)
            plan = planner.plan(graph)
        if not static:
            graph, plan, _ = smoothing_of_inputs(graph, plan).apply(graph, plan)
        even = smoothing(graph, plan, shown("even out channels", few)) if few else smoothing_without_data(graph, plan)
        graph, plan, _ = even.apply(graph, plan)
        graph, plan, rotations = rotation(graph, plan).apply(graph, plan)
        if data:
            statistics = Statistics(graph, shown("calibrate", data), static)
        if few and unlike and unlike.values and unlike.graph is not graph:
            unlike = UnlikeRanges(graph, few)
        spared = unlike.values if unlike else set()
        self._ranges = Ranges(graph, statistics.histograms if statistics else {}, planner.kernels, spared)
        self._weights = Weights(graph, statistics, options.block_size)
        if statistics:
            plan = planner.plan(graph, self._ranges, rotations, spared)
            _refuse_floats(plan, options)
        host.progress("round weights", 0, 0)
        self.graph, self.plan = graph, plan
        self._measured, self.judged = judged_in(graph, options, host)
        self.can_be_mended = bool(data and self.judged and not (static or graph.shared or graph.state))
        self._notes = [options.modes[0].note, _on_one_sided(statistics.one_sided()) if statistics and static else ""]

    def build(self, plan: Plan) -> Graph:
        return emit(self.graph, self._recipe(plan))

    def budget(self, fitting: Samples, judging: Samples) -> Budget:
        def load(plan: Plan) -> Call:
            return self._host.load(emit(self._measured, self._recipe(plan)))

        return Budget(self._measured, self.planner, self._ranges, self._weights, fitting, judging, self.judged, load)

    def summary(self, plan: Plan, snr: float | None) -> Summary:
        note = "\n".join(filter(None, self._notes))
        return Summary(self.planner.options.mode, self._float_bytes, kept_in(plan), snr, note)

    def _recipe(self, plan: Plan) -> Recipe:
        options, kernels = self.planner.options, self.planner.kernels
        carried = options.modes[0].activations if options.integer_only else "float32"
        return Recipe(plan, self._ranges, self._weights, kernels, options.boundary, carried, self._host.float_outputs)


def judged_in(graph: Graph, options: Quantization, host: Host) -> tuple[Graph, list[int]]:
    """The graph that a ratio is measured on, and the positions of its outputs that count."""
    outputs = graph.outputs[: len(graph.outputs) - len(graph.state)]
    ranked = [] if graph.state else _before_ranking(graph)
    if ranked and (host.has_task or not options.min_snr):  # a budget without a task is a promise about the outputs
        return replace(graph, outputs=[*outputs, *ranked]), list(range(len(outputs), len(outputs) + len(ranked)))
    return graph, [i for i, y in enumerate(outputs) if y.dtype == torch.float32 and i not in host.random_outputs]


def _before_ranking(graph: Graph) -> list[Value]:
    """The floats that topk or NMS choose among. Rounding may reorder what follows, so a ratio says nothing of that."""
    after, discrete, before = set[Value](), set[Value](), list[Value]()
    for node in graph.nodes:
        inputs = floats(node.inputs)
        if node.op is tfl.cast or (inputs and discrete.issuperset(inputs)):  # nor of the numbers of classes
            discrete.update(node.outputs)
        ops = [node.op, *(one.op for nested in node.subgraphs().values() for one in nested.walk())]
        if tfl.topk in ops or tfl.non_max_suppression in ops or not after.isdisjoint(node.inputs):
            before += [x for x in inputs if x.node and x not in after and x not in discrete]
            after.update(node.outputs)
    return list(dict.fromkeys(before))


def _on_one_sided(branches: list[Node]) -> str:
    if not branches:
        return ""
    places = (node.origin.problem("") for node in branches)
    lines = ", ".join(dict.fromkeys(f"{one.file}:{one.line}" if one.file else "a branch" for one in places))
    return (
        f"The calibration data takes only one way at {lines}. What follows has ranges for that way alone, and may be "
        "clipped after the other. Add samples that take it."
    )


def _adopt(
    graph: Graph, options: Quantization | None, kernels: QuantizedKernels, samples: Samples | None
) -> tuple[Graph, Summary]:
    adopted = Prequantized(graph, kernels)
    mode = adopted.mode
    options = options or Quantization(mode.name)
    if samples or options.mode not in (mode.name, AUTO) or options.layers or options.min_snr:
        raise ConversionError(
            f"the model is already quantized to {mode.name}, and keeps its own scales. "
            "Only the boundary and integer-only can still be chosen, and it takes no calibration data."
        )
    _refuse_floats(adopted.plan, options)
    result = emit(graph, Recipe(adopted.plan, adopted, adopted, kernels, options.boundary))
    return result, Summary(mode.name, constant_bytes(graph), kept_in(adopted.plan), note=mode.note)


def split(samples: Samples) -> tuple[Samples, Samples]:
    """Those that calibrate, and those that judge."""
    if len(samples) < 2:
        raise ConversionError("an error budget needs at least 2 calibration samples, as some are kept back to judge it")
    judging = held_out(len(samples))
    return samples.only(i for i in range(len(samples)) if i not in judging), samples.only(judging)


def _refuse_floats(plan: Plan, options: Quantization) -> None:
    if options.integer_only and (nodes := [node for node, choice in plan.items() if not choice.mode.integer]):
        problems = [node.origin.problem(f"{_name(node)} would stay float, as {plan[node].reason}.") for node in nodes]
        raise ConversionError("the model cannot be made integer-only", problems)


def kept_in(plan: Plan) -> list[Kept]:
    raised = ((node, choice.mode, choice.reason) for node, choice in plan.items() if choice.reason)
    return [Kept(_name(node), path_of(node), mode.described or mode.name, reason) for node, mode, reason in raised]


def _name(node: Node) -> str:
    return node.op.name.strip("_").upper()


def constant_bytes(graph: Graph) -> int:
    constants = {x.key: x for node in graph.walk() for x in node.inputs if isinstance(x, Constant)}
    return sum(x.numel() * x.dtype.itemsize for x in constants.values())
