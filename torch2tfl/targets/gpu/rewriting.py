"""The steps that make a graph suit the GPU, in order."""

from torch2tfl.ops.graph import Graph
from torch2tfl.targets.gpu import indexing, kernels, layers  # noqa: F401 - importing a module registers its rules
from torch2tfl.targets.gpu.axes import AXES
from torch2tfl.targets.gpu.forms import FORMS
from torch2tfl.targets.gpu.halves import for_float16
from torch2tfl.targets.gpu.integers import narrowed
from torch2tfl.targets.gpu.limits import ACCELERATOR, CLASSIC
from torch2tfl.targets.gpu.logic import in_floats, with_own_comparisons
from torch2tfl.targets.gpu.loops import unrolled
from torch2tfl.targets.gpu.merging import kept_apart
from torch2tfl.targets.gpu.watching import overflows
from torch2tfl.targets.gpu.weights import with_readable_weights
from torch2tfl.targets.sweeping import swept
from torch2tfl.targets.target import Target
from torch2tfl.targets.wrapping import doubts


def adapt(graph: Graph) -> Graph:
    graph = for_float16(narrowed(unrolled(graph)))
    graph = in_floats(FORMS.apply(layers.with_tied_tables_split(graph)))
    return kept_apart(AXES.apply(graph))


def finish(graph: Graph) -> Graph:
    """On copies of the nodes: these steps change them, and `watch` has yet to run those of the float graph."""
    return with_own_comparisons(with_readable_weights(swept(graph, lambda node: None)))


TARGET = Target((ACCELERATOR, CLASSIC), adapt, finish, doubts=doubts, watch=overflows, xnnpack=False, int4=False)
