"""One trace with dynamic sizes, converted at several fixed ones. Tracing costs several times what follows it."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import sympy
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec

from torch2tfl.capture.exportable import Arguments, example_tensors
from torch2tfl.fileformat.metadata import Axis, DynamicSize, Interface, Tree
from torch2tfl.pytorch import pytrees


class Specialised(ExportedProgram):
    """A program whose dynamic sizes stay those of `example`. It shares the graph and the weights.

    The program returns a dict of tensors. Those whose keys are in `without` are left out.
    """

    def __init__(self, program: ExportedProgram, example: Arguments, without: Collection[str] = ()) -> None:
        vars(self).update(vars(program))
        self.example_inputs = example
        keys, signature = program.call_spec.out_spec.context, program.graph_signature
        returned = [spec for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
        dropped = [spec for key, spec in zip(keys, returned, strict=True) if key in without]
        # A token is an output that is neither returned nor written anywhere.
        specs = [
            OutputSpec(OutputKind.TOKEN, one.arg, None) if one in dropped else one for one in signature.output_specs
        ]
        self._graph_signature = replace(signature, output_specs=specs)
        out_spec = pytrees.flatten({key: 0 for key in keys if key not in without})[1]
        root, *others = program.module_call_graph
        assert root.signature
        self._module_call_graph = [replace(root, signature=replace(root.signature, out_spec=out_spec)), *others]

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
