"""The steps that make a graph suit the GPU, in order."""

from collections.abc import Sequence

from torch import Tensor

from torch2tfl.errors import Problem
from torch2tfl.ops.graph import Graph
from torch2tfl.targets.gpu import indexing, kernels, layers  # noqa: F401 - importing a module registers its rules
from torch2tfl.targets.gpu.axes import AXES
from torch2tfl.targets.gpu.forms import FORMS
from torch2tfl.targets.gpu.halves import for_float16
from torch2tfl.targets.gpu.integers import doubts, narrowed
from torch2tfl.targets.gpu.limits import ACCELERATOR, CLASSIC
from torch2tfl.targets.gpu.logic import in_floats, with_own_comparisons
from torch2tfl.targets.gpu.loops import unrolled
from torch2tfl.targets.gpu.watching import overflows
from torch2tfl.targets.gpu.weights import with_readable_weights
from torch2tfl.targets.target import Target


def adapt(graph: Graph) -> Graph:
    graph = for_float16(narrowed(unrolled(graph)))
    return AXES.apply(in_floats(FORMS.apply(layers.with_tied_tables_split(graph))))


def finish(graph: Graph) -> Graph:
    return with_own_comparisons(with_readable_weights(graph))


def watch(graph: Graph, inputs: Sequence[Tensor]) -> list[Problem]:
    return doubts(graph) + overflows(graph, inputs)


TARGET = Target((ACCELERATOR, CLASSIC), adapt, finish, watch=watch, xnnpack=False)
