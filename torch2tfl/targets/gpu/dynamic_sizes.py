"""Sizes that are known only as the file runs. Each is one cause, and not the dozens of rejections that follow it."""

from collections.abc import Iterable

from torch2tfl.fileformat.reader import File, Tensor
from torch2tfl.targets.gpu.operands import given
from torch2tfl.targets.limits import Finding

_SIZED_BY_DATA = ("WHERE", "UNIQUE")
_FROM_DATA = (
    "The size of this {}'s result depends on the data. {}\n"
    "End the model before this step, or keep a fixed size with topk and torch.where."
)
_FROM_INPUTS = "It cannot compute with sizes{}. Make them static.\nWhat follows from such a size is checked once it is."


def by_cause(file: File, rejections: Iterable[Finding], outcome: str) -> tuple[list[Finding], list[Finding]]:
    """The rejections that bring in a dynamic size, and those that no such size reaches.

    `outcome` is a sentence on what the runtime does with a size that depends on the data.
    """
    rejected = {(one.operator.subgraph, one.operator.index): one for one in rejections if one.operator}
    from_inputs: set[Tensor] = set()
    from_data: set[Tensor] = set()
    causes: list[Finding] = []
    others: list[Finding] = []
    for operator in file.operators():
        inputs, finding = given(operator), rejected.get((operator.subgraph, operator.index))
        inherits = any(x.dynamic or x in from_inputs for x in inputs)
        unexplained = any(y.dynamic for y in operator.outputs) and not inherits
        if not from_data.isdisjoint(inputs) or (unexplained and from_data and operator.name not in _SIZED_BY_DATA):
            from_data.update(operator.outputs)
        elif finding and (unexplained or operator.name in _SIZED_BY_DATA):
            causes.append(Finding(operator, _FROM_DATA.format(operator.label, outcome)))
            from_data.update(operator.outputs)
        elif finding and operator.name == "SHAPE":
            causes[:0] = [] if from_inputs else [Finding(operator, _FROM_INPUTS.format(_example(file)))]
            from_inputs.update(operator.outputs)
        elif not from_inputs.isdisjoint(inputs):
            from_inputs.update(operator.outputs)
        elif finding:
            others.append(finding)
    return causes, others


def _example(file: File) -> str:
    axes = (f", such as axis {axis} of {x.name}" for x in file.subgraphs[0].inputs for axis in x.dynamic)
    return next(axes, "")
