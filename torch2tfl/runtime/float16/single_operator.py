"""One operator of a file, in a LiteRT interpreter of its own."""

import copy
from collections.abc import Mapping

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from torch2tfl.fileformat.reader import File, Operator, Tensor
from torch2tfl.runtime.local_session import RESOLVERS

Arrays = Mapping[Tensor, np.ndarray]


class SingleOperator:
    """`given` are first values of its inputs. `constants` take the place of the file's, or of inputs."""

    def __init__(self, model: schema.ModelT, file: File, operator: Operator, given: Arrays, constants: Arrays) -> None:
        graph, tensors = model.subgraphs[operator.subgraph], file.subgraphs[operator.subgraph].tensors
        alone, part, places = copy.copy(model), schema.SubGraphT(), {-1: -1}
        alone.subgraphs, alone.buffers, part.tensors = [part], [schema.BufferT()], []
        alone.metadata = alone.metadataBuffer = alone.signatureDefs = None

        def place(index: int) -> int:
            if index not in places:
                x, places[index] = tensors[index], len(part.tensors)
                part.tensors.append(table := copy.deepcopy(graph.tensors[index]))
                table.buffer, table.shapeSignature = 0, None
                table.shape = list(given[x].shape) if x in given else table.shape
                if (data := constants[x].tobytes() if x in constants else x.data) is not None:
                    table.buffer = len(alone.buffers)
                    alone.buffers.append(schema.BufferT())
                    alone.buffers[-1].data = np.frombuffer(data, np.uint8)
                if x.blockwise:
                    blocks = table.quantization.details
                    blocks.scales, blocks.zeroPoints = place(blocks.scales), place(blocks.zeroPoints)
            return places[index]

        step = copy.copy(graph.operators[operator.index])
        for side in ("inputs", "outputs", "intermediates"):
            setattr(step, side, None if (indices := getattr(step, side)) is None else [*map(place, map(int, indices))])
        self._inputs, self._outputs = {x: place(x.index) for x in given}, step.outputs
        part.operators, part.inputs, part.outputs = [step], list(self._inputs.values()), step.outputs
        builder = flatbuffers.Builder()
        builder.Finish(alone.Pack(builder), b"TFL3")
        # XNNPACK fails on a graph without inputs.
        content, resolver = bytes(builder.Output()), OpResolverType[RESOLVERS["xnnpack" if given else "builtin"]]
        self._interpreter = Interpreter(model_content=content, num_threads=1, experimental_op_resolver_type=resolver)
        self._interpreter.allocate_tensors()

    @property
    def is_delegated(self) -> bool:
        """Whether XNNPACK takes it."""
        return any(node["op_name"] == "DELEGATE" for node in self._interpreter._get_ops_details())

    def __call__(self, given: Arrays) -> list[np.ndarray]:
        for x, index in self._inputs.items():
            self._interpreter.resize_tensor_input(index, given[x].shape)
        self._interpreter.allocate_tensors()
        for x, index in self._inputs.items():
            self._interpreter.set_tensor(index, given[x])
        self._interpreter.invoke()
        return list(map(self._result, self._outputs))

    def _result(self, index: int) -> np.ndarray:
        """An empty tensor has no memory to read."""
        details = self._interpreter._get_tensor_details(index, 0)
        is_empty = 0 in details["shape"]
        return np.empty(details["shape"], details["dtype"]) if is_empty else self._interpreter.get_tensor(index)
