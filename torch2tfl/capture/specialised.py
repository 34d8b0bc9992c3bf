"""One trace with dynamic sizes, converted at several fixed ones. Tracing costs several times what follows it."""

from collections.abc import Mapping
from dataclasses import replace

import sympy
from torch.export import ExportedProgram

from torch2tfl.capture.exportable import Arguments, example_tensors
from torch2tfl.fileformat.metadata import Axis, DynamicSize, Interface, Tree


class Specialised(ExportedProgram):
    """A program whose dynamic sizes stay those of `example`. It shares the graph and the weights."""

    def __init__(self, program: ExportedProgram, example: Arguments) -> None:
        vars(self).update(vars(program))
        self.example_inputs = example

    def fixed(
        self, interface: Interface, symbols: Mapping[sympy.Symbol, DynamicSize]
    ) -> tuple[Interface, dict[sympy.Symbol, DynamicSize]]:
        """Refuses an example that the trace does not hold for."""
        pairs = zip(interface.inputs.tensors, example_tensors(self)[0], strict=True)
        values = interface.sizes_of({leaf.name: tuple(x.shape) for leaf, x in pairs})

        def static(tree: Tree) -> Tree:
            shape = tuple(axis.length(values[axis.size]) if isinstance(axis, Axis) else axis for axis in tree.shape)
            return replace(tree, shape=shape, children=tuple(map(static, tree.children)))

        sizes = {key: DynamicSize(size.name, *[values[size.name]] * 3) for key, size in symbols.items()}
        return Interface(interface.positional, static(interface.inputs), static(interface.outputs)), sizes
