"""The mode "auto": of the files that still do their job, the fastest for the target.

Each mode is calibrated in turn, and the error budget raises its layers for as long as it can still win. Times are
estimated, so that the choice never hangs on how busy the machine is.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from torch2tfl.errors import ConversionError, counted
from torch2tfl.ir import Graph
from torch2tfl.ops import tfl
from torch2tfl.ops.quantization_support import QuantizedKernels
from torch2tfl.options import BOUNDARIES, DYNAMIC_INT8, FLOAT, FP16, MODES, Mode, Quantization, in_mode
from torch2tfl.quantize.calibration_data import Samples
from torch2tfl.quantize.error_budget import SOUND
from torch2tfl.quantize.latency import Estimate
from torch2tfl.quantize.layers import weights_of
from torch2tfl.quantize.plan import Plan, Planner
from torch2tfl.quantize.quantizer import MENDING_SAMPLES, Calibrated, Host, calibrating, judged_in, split
from torch2tfl.results import Candidate, Selection, Summary, TryOut

TIE, WIDE_TIE = (
    1.03,
    1.1,
)  # figures within this count as equal: the estimate that decides, and those that break its ties
HOPELESS = 1.5  # times the best estimate so far, beyond which a mode is not calibrated
WORTH_ADVICE = 1.2  # times as fast on other processors
FEWEST_SAMPLES, FEWEST_ANSWERS = 4, 4  # to compare modes at all; and kept back, for a task's measure to judge
AIMS = (-math.inf, 12.0, 16.0, 20.0, 25.0, 30.0, 40.0)  # in dB. A task's measure is too coarse to bisect on.
DOT_PRODUCTS = ("dot", "avx_vnni", "avx512_vnni")  # in torch's words
SEVERAL = "modes are not compared for a model that generates or has several signatures"

Summarised = TypeVar("Summarised", Summary, Summary | None)


def obstacle(graph: Graph, options: Quantization, samples: Samples | None, host: Host) -> str:
    """Why no candidates can be compared, if so."""
    if not samples:
        return "there is no calibration data to judge others by"
    if len(samples) < FEWEST_SAMPLES:
        return f"it takes {FEWEST_SAMPLES} samples to calibrate and judge others, and a few dozen are better"
    return "" if judged_in(graph, options, host)[1] else "the model has no float output to judge others by"


def safely(
    graphs: Mapping[str, Graph],
    options: Quantization,
    kernels: QuantizedKernels,
    why: str,
    quantize: Callable[[Quantization], tuple[dict[str, Graph], Summarised]],
) -> tuple[dict[str, Graph], Summarised]:
    """Dense layers round each row by itself, which seldom does harm. A convolution has one scale for all its input."""
    weights = [(node, x.numel()) for one in graphs.values() for node in one.walk() if (x := weights_of(node))]
    dense = sum(count for node, count in weights if node.op in (tfl.fully_connected, tfl.gather))
    is_dynamic = 2 * dense > sum(count for _, count in weights) and not options.fp16_arithmetic
    wanted = [DYNAMIC_INT8, FP16, FLOAT] if is_dynamic else [FP16, FLOAT]
    allowed = _allowed(options, kernels)
    mode = next((one for one in wanted if one in allowed), allowed[0])
    results, summary = quantize(in_mode(replace(options, min_snr=None) if mode is FLOAT else options, mode))
    assert summary
    return results, replace(summary, auto=Selection(f"auto took {mode.name}, the safe choice, as {why}."))


def search(
    graph: Graph, options: Quantization, kernels: QuantizedKernels, samples: Samples, host: Host
) -> tuple[Graph, Summary]:
    with calibrating(samples):
        return _Search(graph, options, kernels, samples, host).run()


def suited(graphs: Mapping[str, Graph], chosen: Quantization, host: Host) -> Mapping[str, Graph]:
    """The graphs were optimised for 8 bits. Wider weights allow forms that would make rounding worse."""
    if any(mode.bits for mode in chosen.modes) or not host.optimised_for:
        return graphs
    return host.optimised_for(None if chosen.modes == [FLOAT] else chosen)


def has_dot_products() -> bool:
    return any(map(torch.cpu.get_capabilities().get, DOT_PRODUCTS))


def _allowed(options: Quantization, kernels: QuantizedKernels) -> list[Mode]:
    if needed := BOUNDARIES[options.boundary]:
        return [needed]
    if options.integer_only:
        return [mode for mode in MODES.values() if mode.integer]
    modes = [one for one in MODES.values() if not one.integer] if options.fp16_arithmetic else [*MODES.values(), FLOAT]
    return [mode for mode in modes if (mode.weights, mode.activations) in kernels.speeds.products]


@dataclass(frozen=True)
class _Built:
    """`time` is for the processor that decides, and `usual_time` for most of the target's devices."""

    row: Candidate
    graph: Graph
    summary: Summary
    time: float
    usual_time: float
    passes: bool


class _Search:
    def __init__(
        self, graph: Graph, options: Quantization, kernels: QuantizedKernels, samples: Samples, host: Host
    ) -> None:
        assert host.try_out
        self.graph, self.options, self.kernels, self.host, self.try_out = graph, options, kernels, host, host.try_out
        # Plans are shaped for the target's usual processor. Where this machine is another kind, it picks among them.
        self.usual = self.speeds = kernels.speeds
        if self.usual.varies and options.fp16_arithmetic:
            self.usual = self.speeds = self.usual.with_fp16_arithmetic()
        elif self.usual.varies and not has_dot_products():
            self.speeds = self.usual.without_dot_products()
        self.graph_for = functools.cache(self._graph_for)
        self.float_time = max(self._rough(FLOAT), 1)
        self.target, self.task = options.min_snr or SOUND, None
        if host.has_task and not options.min_snr and self.unquantized.sound:
            self.task = task if (task := self.unquantized.task) and task.samples >= FEWEST_ANSWERS else None
        # A task has kept samples back already, and the ratio then only orders the plans that it is asked about.
        self.fitting, self.judging = (samples, samples.spread(MENDING_SAMPLES)) if self.task else split(samples)
        self.built: list[_Built] = []

    @functools.cached_property
    def unquantized(self) -> TryOut:
        return self.try_out(self.graph)

    @property
    def limit(self) -> float:
        """The longest that a file may take and still be chosen."""
        return TIE * min((one.time for one in self.built if one.passes), default=math.inf)

    def run(self) -> tuple[Graph, Summary]:
        rough = {mode: self._rough(mode) for mode in _allowed(self.options, self.kernels)}
        rows, errors = [], []
        # Those that need no calibration go first, and set the time to beat.
        for mode in sorted(rough, key=lambda mode: (bool(mode.bits), rough[mode])):
            row = Candidate(mode.name, 0, rough[mode] / self.float_time, "not tried, as it would be slower")
            if mode.blockwise and TIE * rough[mode] > rough[DYNAMIC_INT8]:
                rows.append(replace(row, verdict=f"not tried, as it would be no faster than {DYNAMIC_INT8.name}"))
            elif mode.bits and rough[mode] > HOPELESS * self.limit:
                rows.append(row)
            else:
                try:
                    self.built.append(self._best_in(mode))
                except ConversionError as error:
                    errors.append(error)
                    rows.append(replace(row, verdict=f"refused: {error.summary}"))
        if not self.built:
            raise errors[0]
        best = self._chosen()
        rows += [replace(one.row, verdict="chosen") if one is best else self._passed_over(one) for one in self.built]
        rows.sort(key=lambda row: (row.bytes is None, row.estimate))
        measure = self.task.measure if self.task else None
        selection = Selection(self._reason(best), rows, self.speeds.described, measure, self._advice(best))
        return best.graph, replace(best.summary, auto=selection)

    def _graph_for(self, mode: Mode) -> Graph:
        (graph,) = suited({"": self.graph}, in_mode(self.options, mode), self.host).values()
        return graph

    def _rough(self, mode: Mode) -> float:
        """Before any data is seen."""
        graph, planner = self.graph_for(mode), Planner(in_mode(self.options, mode), self.kernels)
        plan = self._quickened(planner.plan(graph), planner, Estimate(graph, self.usual))
        return Estimate(graph, self.speeds).time(plan)

    def _quickened(self, plan: Plan, planner: Planner, estimate: Estimate) -> Plan:
        """A target without a fast kernel for the mode has it only because the user demands it."""
        mode = planner.options.modes[0]
        is_demanded = self.options.integer_only or (mode.weights, mode.activations) not in self.usual.products
        return plan if is_demanded else estimate.without_slow_kernels(plan, planner)

    def _best_in(self, mode: Mode) -> _Built:
        """The mode's fastest file that passes, or else the last that was tried."""

        def progress(label: str, done: int, total: int) -> None:
            self.host.progress(f"try {mode.name}: {label}", done, total)

        torch.default_generator.manual_seed(0)
        planner = Planner(in_mode(self.options, mode), self.kernels)
        calibrated = Calibrated(self.graph_for(mode), planner, self.fitting, replace(self.host, progress=progress))
        usual, estimate = (Estimate(calibrated.graph, speeds) for speeds in (self.usual, self.speeds))
        start = self._quickened(calibrated.plan, planner, usual)
        budget = calibrated.budget(self.fitting, self.judging)
        progress("measure", 0, 0)
        first, tried, built = budget.measure(start), list[Plan](), list[_Built]()

        def in_time(plan: Plan) -> bool:
            return estimate.time(plan) <= self.limit

        for aim in AIMS if self.task else [self.target]:
            plan, snr = budget.fastest(start, first, aim, usual, in_time)
            if plan not in tried:
                tried.append(plan)
                built.append(self._judged(calibrated, plan, snr, estimate.time(plan), usual.time(plan)))
            if built[-1].passes or snr < aim:
                break
        return built[-1]

    def _judged(self, calibrated: Calibrated, plan: Plan, snr: float, time: float, usual_time: float) -> _Built:
        found = self.try_out(graph := calibrated.build(plan))
        fault = "" if (found.sound if self.task else snr >= self.target) else "not accurate enough"
        if found.rejected and found.rejected > self.unquantized.rejected:
            fault = f"the target rejects {counted(found.rejected, 'operator')}"
        raised = sum(choice.mode is not calibrated.plan[node].mode for node, choice in plan.items())
        if raised and not fault and self._has_a_plainer_name(calibrated.planner, plan):
            fault = "no layer would stay in this mode"
        quality = (None, found.task.score if found.task else 0.0) if self.task else (snr, None)
        mode, share = calibrated.planner.options.mode, time / self.float_time
        row = Candidate(mode, raised, share, fault, found.bytes, found.ms, *quality)
        summary = calibrated.summary(plan, None if self.task or fault else snr)
        return _Built(row, graph, summary, time, usual_time, not fault)

    def _has_a_plainer_name(self, planner: Planner, plan: Plan) -> bool:
        """Whether the plan has come to plain floats, which another candidate offers under a name that fits them."""
        allowed = _allowed(self.options, self.kernels)
        plainest = next((mode for mode in (FLOAT, FP16) if mode in allowed), None)
        return (
            plainest is not None
            and planner.options.mode != plainest.name
            and all(
                choice.mode is FLOAT or planner.is_named(node) or not (choice.mode.integer or weights_of(node))
                for node, choice in plan.items()
            )
        )

    def _chosen(self) -> _Built:
        """Of equals, the fastest on the usual processor, then the smallest, and then the most accurate."""
        tied = [one for one in self.built if one.passes]
        for name, tie in (("time", TIE), ("usual_time", WIDE_TIE), ("row.bytes", WIDE_TIE)):
            least = min(map(cost := operator.attrgetter(name), tied), default=0)
            tied = [one for one in tied if cost(one) <= tie * least]
        best = max(tied or self.built, key=lambda one: (one.row.score or 0, one.row.snr_db or 0))
        if self.options.min_snr and (snr := best.row.snr_db or 0) < self.target:
            raise ConversionError(
                f"the error budget of {self.target:g} dB cannot be met: the best is {snr:.1f} dB, in {best.row.mode}. "
                "Lower it, or leave out an option that rules out more precision."
            )
        return best

    def _passed_over(self, one: _Built) -> Candidate:
        return replace(one.row, verdict="slower" if one.time > self.limit else "no faster") if one.passes else one.row

    def _reason(self, best: _Built) -> str:
        if task := self.task:
            goal = f"does its job by the task's measure, on {task.samples} samples that did not calibrate"
        else:
            goal = f"keeps {self.target:g} dB on {counted(len(self.judging), 'sample')} that did not calibrate"
        reason = f"auto chose {best.row.mode}: the fastest that {goal}."
        if not best.passes:
            reason = f"auto took {best.row.mode}, the most accurate, as none {goal}."
        if self.host.has_task and not (task or self.options.min_snr):
            reason += " The answers are too few or too alike for the task's measure to judge."
        return reason

    def _advice(self, best: _Built) -> str:
        other = min((one for one in self.built if one.passes), key=lambda one: one.usual_time, default=best)
        if WORTH_ADVICE * other.usual_time > best.usual_time:
            return ""
        flags = f"--quantize {other.row.mode}" + f" --min-snr {self.target:g}" * (not self.task)
        return f"On {self.usual.described}, which phones have and this machine lacks, {flags} should be faster."
