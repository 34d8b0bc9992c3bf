"""The steps of a quantization, in order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from torch2tfl.errors import ConversionError
from torch2tfl.ops import tfl
from torch2tfl.ops.builder import rebuild
from torch2tfl.ops.declare import constant
from torch2tfl.ops.graph import Constant, Graph, Node, Value
from torch2tfl.quantize.adopting import Adopted, is_quantized
from torch2tfl.quantize.budget import Budget, Call
from torch2tfl.quantize.emitting import Recipe, emit
from torch2tfl.quantize.layers import path_of
from torch2tfl.quantize.options import ACTIVATIONS, Quantization
from torch2tfl.quantize.plan import FLOAT, WEIGHTS_ONLY, Choice, Plan, asked_for, feasible
from torch2tfl.quantize.ranges import Ranges
from torch2tfl.quantize.rotating import rotate
from torch2tfl.quantize.samples import Sample, Samples
from torch2tfl.quantize.smoothing import smooth, smooth_without_data
from torch2tfl.quantize.statistics import Statistics
from torch2tfl.quantize.summary import Kept, Summary
from torch2tfl.quantize.weights import Weights

SMOOTHING_SAMPLES = 8
MOST_HELD_OUT = 32
_PRECISIONS = {WEIGHTS_ONLY: "float with 8-bit weights", "dynamic-int8": "float activations with 8-bit weights"}


@dataclass(frozen=True)
class Host:
    """What the pipeline lends: the real interpreter, a progress bar, and which outputs are random."""

    load: Callable[[Graph], Call]
    progress: Callable[[str, int, int], None]
    random_outputs: list[int]


def quantize(
    graph: Graph, options: Quantization | None, samples: Samples | None, host: Host
) -> tuple[Graph, Summary | None]:
    """Without options, only a model that is already quantized changes."""
    if is_quantized(graph):
        return _adopt(graph, options, samples)
    if options is None:
        if samples:
            raise ConversionError("calibration data has no effect without a quantization mode")
        return graph, None
    if samples is None and (options.modes & ACTIVATIONS.keys() or options.min_snr):
        what = "an error budget" if options.min_snr else min(options.modes & ACTIVATIONS.keys())
        raise ConversionError(
            f"{what} needs calibration data: a few dozen real inputs. Pass calibration=, or on the command line "
            "give --calibration or define get_calibration(). dynamic-int8 needs none."
        )
    if samples and samples.is_blank():  # verifying would use the same data, and see nothing wrong
        raise ConversionError("the calibration data holds one value throughout. Give a few dozen real inputs.")
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        return _calibrate(graph, options, samples, host)


def _calibrate(graph: Graph, options: Quantization, samples: Samples | None, host: Host) -> tuple[Graph, Summary]:
    def shown(label: str, some: Samples) -> Iterator[Sample]:
        for done, sample in enumerate(some):
            host.progress(label, done, len(some))
            yield sample

    def build(plan: Plan) -> Graph:
        carried = ACTIVATIONS[options.mode] if options.integer_only else "float32"
        return emit(graph, Recipe(plan, ranges, weights, options.boundary, carried))

    before, static, statistics, snr = _bytes(graph), bool(options.modes & ACTIVATIONS.keys()), None, None
    if static:
        graph = rebuild(graph, lambda node: _with_integer_kernel(node, options.integer_only))
    plan = feasible(graph, asked_for(graph, options), options, None)
    _refuse_floats(plan, options)
    if samples and options.min_snr:
        samples, held_out = _split(samples)
    if samples and not options.modes <= {"fp16", FLOAT}:
        smooth(graph, plan, shown("even out channels", samples.spread(SMOOTHING_SAMPLES)))
        added = rotate(graph, plan)
        statistics = Statistics(graph, shown("calibrate", samples), static)
    else:
        smooth_without_data(graph, plan)
        rotate(graph, plan)
    ranges = Ranges(graph, statistics.spreads if statistics else {})
    weights = Weights(graph, statistics, options.block_size)
    if statistics:
        asked = asked_for(graph, options) | dict.fromkeys(added, Choice(FLOAT))
        plan = feasible(graph, asked, options, ranges)
        _refuse_floats(plan, options)
    host.progress("round weights", 0, 0)
    if samples and options.min_snr:
        outputs = graph.outputs[: len(graph.outputs) - len(graph.state)]
        judged = [i for i, y in enumerate(outputs) if y.dtype == torch.float32 and i not in host.random_outputs]
        if not judged:
            raise ConversionError("an error budget needs a float output that is not random. Return the scores too.")
        host.progress("meet the error budget", 0, 0)
        plan, snr = Budget(
            graph, options, ranges, weights, samples, held_out, judged, lambda p: host.load(build(p))
        ).meet(plan)
    return build(plan), Summary(options.mode, before, _kept(plan), snr)


def _adopt(graph: Graph, options: Quantization | None, samples: Samples | None) -> tuple[Graph, Summary]:
    adopted = Adopted(graph)
    mode = "int16x8" if any(choice.mode == "int16x8" for choice in adopted.plan.values()) else "int8"
    options = options or Quantization(mode)
    if samples or options.mode != mode or options.layers or options.min_snr:
        raise ConversionError(
            f"the model is already quantized to {mode}, and keeps its own scales. "
            "Only the boundary and integer-only can still be chosen, and it takes no calibration data."
        )
    _refuse_floats(adopted.plan, options)
    result = emit(graph, Recipe(adopted.plan, adopted, adopted, options.boundary))
    return result, Summary(mode, _bytes(graph), _kept(adopted.plan))


def _with_integer_kernel(node: Node, demanded: bool) -> Value | None:
    """The same from an operator that has one. Squares and casts are better left float, unless that is ruled out."""
    if node.out.dtype != torch.float32:
        return None
    if node.op is tfl.neg:
        return tfl.mul(node.x, -1.0)
    if node.op is tfl.div and isinstance(node.y, Constant) and (node.y.tensor().abs() > 1e-20).all():
        return tfl.mul(node.x, tfl.div(1.0, node.y), activation=node.activation)
    if demanded and node.op is tfl.select and (test := node.inputs[0].made_by(tfl.not_equal)):
        x = node.inputs[2]
        if test.x is x and test.y is x and node.out.shape == x.shape:  # argmax's guard against NaN, which no integer is
            return x
    if demanded and node.op is tfl.square:
        return tfl.mul(node.x, node.x)
    if demanded and node.op is tfl.cast and node.x.dtype == torch.bool and node.x.ndim <= tfl.select.max_rank:
        return tfl.select(node.x, constant(1.0, torch.float32), constant(0.0, torch.float32))
    return None


def _split(samples: Samples) -> tuple[Samples, Samples]:
    """Those that calibrate, and those that judge."""
    if len(samples) < 2:
        raise ConversionError("an error budget needs at least 2 calibration samples, as some are kept back to judge it")
    every = max(min(4, len(samples)), -(-len(samples) // MOST_HELD_OUT))
    held_out = range(every - 1, len(samples), every)
    return samples.only(i for i in range(len(samples)) if i not in held_out), samples.only(held_out)


def _refuse_floats(plan: Plan, options: Quantization) -> None:
    if options.integer_only and (nodes := [node for node, choice in plan.items() if not choice.integer]):
        problems = [node.origin.problem(f"{_name(node)} would stay float, as {plan[node].reason}.") for node in nodes]
        raise ConversionError("the model cannot be made integer-only", problems)


def _kept(plan: Plan) -> list[Kept]:
    return [
        Kept(_name(node), path_of(node), _PRECISIONS.get(choice.mode, choice.mode), choice.reason)
        for node, choice in plan.items()
        if choice.reason
    ]


def _name(node: Node) -> str:
    return node.op.name.strip("_").upper()


def _bytes(graph: Graph) -> int:
    constants = {x.key: x for node in graph.walk() for x in node.inputs if isinstance(x, Constant)}
    return sum(x.numel() * x.dtype.itemsize for x in constants.values())
