"""Quantizing all the signatures of a file, so that the weights and state that they share stay shared.

Smoothing, rotation and GPTQ fit a layer's weights to its input. If two signatures fitted one weight differently, the
file would hold it twice. So such weights are marked as shared, and those three steps leave them alone.
"""

import contextlib
import hashlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from torch2tfl.errors import ConversionError
from torch2tfl.ir import Constant, Graph, Interpreter, InvalidInput
from torch2tfl.ops.quantization_support import QuantizedKernels
from torch2tfl.options import Quantization
from torch2tfl.quantize import auto
from torch2tfl.quantize.calibration_data import Samples, SampleWriter
from torch2tfl.quantize.layers import is_quantized
from torch2tfl.quantize.plan import Planner, dynamic_inputs, refuse_idle_patterns
from torch2tfl.quantize.quantizer import Host, quantize_graph
from torch2tfl.quantize.smoothing import follows_norm
from torch2tfl.quantize.weight_cache import cached, weight_cache
from torch2tfl.results import Summary


def quantize(
    graphs: Mapping[str, Graph],
    options: Quantization | None,
    kernels: QuantizedKernels,
    samples: Mapping[str, Samples | None],
    hosts: Mapping[str, Host],
) -> tuple[dict[str, Graph], Summary | None]:
    """With data, every weight that several graphs hold is shared. Without, only those whose layers are fed unalike."""
    if options:
        refuse_idle_patterns(graphs.values(), options)
    if options and options.is_auto and not any(map(is_quantized, graphs.values())):
        (key, graph), *others = graphs.items()
        given, host = samples[key], hosts[key]
        why = auto.SEVERAL if others and given else auto.obstacle(graph, options, given, host)
        if given and not why:
            with weight_cache(), _blaming_the_data():
                graph, summary = auto.search(graph, options, kernels, given, host)
            return {key: graph}, summary

        def quantized(safe: Quantization) -> tuple[dict[str, Graph], Summary | None]:
            return quantize(auto.suited(graphs, safe, host), safe, kernels, samples, hosts)

        return auto.safely(graphs, options, kernels, why, quantized)
    names = [first.name for graph in graphs.values() for first in graph.state]
    with contextlib.ExitStack() as files, weight_cache(), _blaming_the_data():
        shared: list[Constant] = []
        if options and len(graphs) > 1:
            planner = Planner(options, kernels)
            shared = _shared_weights(graphs) if any(samples.values()) else _treated_unequally(graphs, planner)
        if options and len(set(names)) < len(names) and any(samples.values()):
            if options.min_snr or options.integer_only:
                what = "an error budget" if options.min_snr else "integer-only quantization"
                raise ConversionError(f"{what} cannot follow state from one signature to another. Pass it explicitly.")
            writers = {key: files.enter_context(SampleWriter()) for key in graphs}
            for key, sample in _in_turns(graphs, samples):
                writers[key].add(sample)
            samples = {key: writer.samples() for key, writer in writers.items()}
        results = {
            key: quantize_graph(replace(graph, shared=shared), options, kernels, samples[key], hosts[key])
            for key, graph in graphs.items()
        }
    summaries = [summary for _, summary in results.values() if summary]
    return {key: graph for key, (graph, _) in results.items()}, _merged(summaries) if summaries else None


@contextlib.contextmanager
def _blaming_the_data() -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise ConversionError(f"the model fails on the calibration data: {error}") from error


def _in_turns(graphs: Mapping[str, Graph], samples: Mapping[str, Samples | None]) -> Iterator[tuple[str, list[Tensor]]]:
    """Each sample with the state that it meets, when the signatures take turns at even rates, the first first."""
    counts = {key: len(samples[key] or ()) for key in graphs}
    turns = sorted((i / count, at, key) for at, (key, count) in enumerate(counts.items()) for i in range(count))
    runners = {key: Interpreter(graph) for key, graph in graphs.items()}
    remaining = {key: iter(samples[key] or ()) for key in graphs}
    state = {first.name: first.tensor().clone() for graph in graphs.values() for first in graph.state}
    for _, _, key in turns:
        names = [first.name for first in graphs[key].state]
        sample = [*next(remaining[key]), *(state[name] for name in names)]
        yield key, sample
        runners[key](sample)
        state.update(zip(names, runners[key].state, strict=True))


def _shared_weights(graphs: Mapping[str, Graph]) -> list[Constant]:
    """The large constants whose contents several graphs hold."""
    holders: dict[Hashable, list[tuple[str, Constant]]] = {}
    for key, graph in graphs.items():
        for x in graph.weights():
            holders.setdefault(cached("digest", x, partial(_digest, x)), []).append((key, x))
    return [x for group in holders.values() if len({key for key, _ in group}) > 1 for _, x in group]


def _treated_unequally(graphs: Mapping[str, Graph], planner: Planner) -> list[Constant]:
    """The weights that would be smoothed or rotated in one graph, and otherwise in another."""
    plans = [(graph, planner.plan(graph)) for graph in graphs.values()]
    weights = [graph.weights() for graph in graphs.values()]
    tied: list[Constant] = []
    while True:  # tying a layer changes the treatment of those that share its input
        treatments: dict[Hashable, set[Hashable]] = {}
        for (graph, plan), own in zip(plans, weights, strict=True):
            treated = {
                layer.filter: (follows_norm(x), frozenset(one.filter.lineage for one in layers))
                for x, layers in dynamic_inputs(replace(graph, shared=tied), plan)
                for layer in layers
            }
            for x in own:
                treatments.setdefault(x.lineage, set()).add(treated.get(x))
        if not (unequal := [x for own in weights for x in own if len(treatments[x.lineage]) > 1]):
            return tied
        tied += unequal


def _digest(x: Constant) -> bytes:
    digest = hashlib.blake2b()
    for _, slab in x.slabs():
        digest.update(slab.contiguous().numpy().data)
    return digest.digest()


def _merged(summaries: list[Summary]) -> Summary:
    """Its size is only right for one signature: the graphs do not say which weights were one tensor."""
    ratios = [one.held_out_snr_db for one in summaries if one.held_out_snr_db is not None]
    kept = [item for one in summaries for item in one.kept]
    return replace(summaries[0], kept=kept, held_out_snr_db=min(ratios, default=None))
