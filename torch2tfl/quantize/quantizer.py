"""Quantizing one graph: the steps, in order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from torch2tfl.errors import ConversionError
from torch2tfl.ir import Constant, Graph, Node, Value
from torch2tfl.ops import tfl
from torch2tfl.ops.quantization_support import QuantizedKernels
from torch2tfl.options import Quantization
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
from torch2tfl.results import Kept, Summary

SMOOTHING_SAMPLES = 8
MENDING_PROBES, MENDING_SAMPLES = 2, 4  # that rank the layers, and that measure a plan, where nobody has set a budget


@dataclass(frozen=True)
class Host:
    """What the pipeline lends: the real interpreter, a progress bar, and facts about the outputs."""

    load: Callable[[Graph], Call]
    progress: Callable[[str, int, int], None]
    random_outputs: list[int]
    float_outputs: bool = False  # whatever the boundary is
    has_task: bool = False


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
    calibrated = [mode.name for mode in options.modes if mode.integer]
    if samples is None and (calibrated or options.min_snr):
        what = "an error budget" if options.min_snr else min(calibrated)
        raise ConversionError(
            f"{what} needs calibration data: a few dozen real inputs. Pass calibration=, or on the command line "
            "give --calibration or define get_calibration(). dynamic-int8 needs none."
        )
    if samples and samples.is_blank():  # verifying would use the same data, and see nothing wrong
        raise ConversionError("the calibration data holds one value throughout. Give a few dozen real inputs.")
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        return _calibrate(graph, Planner(options, kernels), samples, host)


def _calibrate(graph: Graph, planner: Planner, samples: Samples | None, host: Host) -> tuple[Graph, Summary]:
    def shown(label: str, some: Samples) -> Iterator[Sample]:
        for done, sample in enumerate(some):
            host.progress(label, done, len(some))
            yield sample

    def build(graph: Graph, plan: Plan) -> Graph:
        carried = options.modes[0].activations if options.integer_only else "float32"
        recipe = Recipe(plan, ranges, weights, planner.kernels, options.boundary, carried, host.float_outputs)
        return emit(graph, recipe)

    options, before, statistics, snr = planner.options, constant_bytes(graph), None, None
    if static := any(mode.integer for mode in options.modes):
        graph = (FOR_INTEGERS_ONLY if options.integer_only else FOR_INTEGERS)(graph)
    plan = planner.plan(graph)
    _refuse_floats(plan, options)
    if samples and options.min_snr:
        samples, judging = _split(samples)
    data = samples if any(mode.bits for mode in options.modes) else None
    few, spares = data and data.spread(SMOOTHING_SAMPLES), static and not options.integer_only
    unlike = UnlikeRanges(graph, few) if few and spares else None
    if unlike and unlike.values:
        graph, _, _ = standardizing(graph, plan, unlike).apply(graph, plan)
        plan = planner.plan(graph)
    if not static:
        graph, plan, _ = smoothing_of_inputs(graph, plan).apply(graph, plan)
    evening = smoothing(graph, plan, shown("even out channels", few)) if few else smoothing_without_data(graph, plan)
    graph, plan, _ = evening.apply(graph, plan)
    graph, plan, rotations = rotation(graph, plan).apply(graph, plan)
    if data:
        statistics = Statistics(graph, shown("calibrate", data), static)
    spared = UnlikeRanges(graph, few).values if few and unlike and unlike.values else set()
    ranges = Ranges(graph, statistics.histograms if statistics else {}, planner.kernels, spared)
    weights = Weights(graph, statistics, options.block_size)
    if statistics:
        plan = planner.plan(graph, ranges, rotations, spared)
        _refuse_floats(plan, options)
    host.progress("round weights", 0, 0)
    outputs = graph.outputs[: len(graph.outputs) - len(graph.state)]
    judged = [i for i, y in enumerate(outputs) if y.dtype == torch.float32 and i not in host.random_outputs]
    measured, ranked = graph, [] if graph.state else _before_ranking(graph)
    if ranked and (host.has_task or not options.min_snr):  # a budget without a task is a promise about the outputs
        measured = replace(graph, outputs=[*outputs, *ranked])
        judged = list(range(len(outputs), len(measured.outputs)))

    def budget(fitting: Samples, judging: Samples) -> Budget:
        def load(plan: Plan) -> Call:
            return host.load(build(measured, plan))

        return Budget(measured, planner, ranges, weights, fitting, judging, judged, load)

    if samples and options.min_snr:
        if not judged:
            raise ConversionError("an error budget needs a float output that is not random. Return the scores too.")
        host.progress("meet the error budget", 0, 0)
        plan, snr = budget(samples, judging).meet(plan)
    elif data and judged and not static and not (graph.shared or graph.state):
        host.progress("find sensitive layers", 0, 0)
        plan = budget(data.spread(MENDING_PROBES), data.spread(MENDING_SAMPLES)).mend(plan)
    notes = [options.modes[0].note, _on_one_sided(statistics.one_sided()) if statistics and static else ""]
    return build(graph, plan), Summary(options.mode, before, kept_in(plan), snr, "\n".join(filter(None, notes)))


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
    if samples or options.mode != mode.name or options.layers or options.min_snr:
        raise ConversionError(
            f"the model is already quantized to {mode.name}, and keeps its own scales. "
            "Only the boundary and integer-only can still be chosen, and it takes no calibration data."
        )
    _refuse_floats(adopted.plan, options)
    result = emit(graph, Recipe(adopted.plan, adopted, adopted, kernels, options.boundary))
    return result, Summary(mode.name, constant_bytes(graph), kept_in(adopted.plan), note=mode.note)


def _split(samples: Samples) -> tuple[Samples, Samples]:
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
