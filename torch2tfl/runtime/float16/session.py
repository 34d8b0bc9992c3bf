"""The walk through a file's graphs. What XNNPACK takes is computed in float16, and the rest by its own kernel."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.reader import Operator, Tensor, read_file
from torch2tfl.runtime.entries import Entry
from torch2tfl.runtime.float16.kernels import KERNELS, activated, rounded
from torch2tfl.runtime.float16.single_operator import Arrays, SingleOperator
from torch2tfl.runtime.local_session import as_refusal

Kernel = Callable[[Arrays], list[np.ndarray]]


class Float16Session:
    """Its methods are those of `LocalSession`. With `keep`, `tensor` can give any tensor of the last call."""

    def __init__(self, path: Path, threads: int, keep: bool) -> None:
        torch.set_num_threads(threads)
        self._file, self._keep = read_file(path), keep
        self._model = schema.ModelT.InitFromPackedBuf(np.memmap(path, mode="r").data)
        # XNNPACK expands weights when it loads the file, and so takes their readers as it does those of constants.
        self._expansions = {
            operator.outputs[0]: operator
            for operator in self._file.operators()
            if operator.name == "DEQUANTIZE" and operator.inputs[0] and operator.inputs[0].constant
        }
        self._kernels: dict[Operator, Kernel] = {}
        self._kept: dict[Tensor, np.ndarray] = {}
        self._variables: dict[object, np.ndarray] = {}
        self._called: set[int] = set()
        self._fed: dict[int, dict[str, np.ndarray]] = {}

    def run(self, entry: Entry, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        graph = self._file.subgraphs[entry.subgraph]
        fed = self._fed[entry.subgraph] = {**self._fed.get(entry.subgraph, {}), **inputs}
        given = {port.index: fed[port.name] for port in entry.inputs}
        with as_refusal("run"):
            results = self._run(entry.subgraph, [given[x.index] for x in graph.inputs])
        return {port.name: results[graph.outputs.index(graph.tensors[port.index])] for port in entry.outputs}

    run_again = run

    def tensor(self, index: int, subgraph: int) -> np.ndarray | None:
        return self._kept.get(self._file.subgraphs[subgraph].tensors[index])

    def tensors(self, indices: Sequence[int], subgraph: int) -> list[np.ndarray | None]:
        return [self.tensor(index, subgraph) for index in indices]

    def _run(self, subgraph: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        graph = self._file.subgraphs[subgraph]
        values = dict(zip(graph.inputs, inputs, strict=True))
        last_reader = {x: one for one in graph.operators for x in one.inputs} | dict.fromkeys(graph.outputs)
        for operator in graph.operators:
            if self._expansions.keys().isdisjoint(operator.outputs):
                values.update(zip(operator.outputs, self._results(operator, values), strict=True))
            for x in () if self._keep else filter(None, operator.inputs):
                if last_reader[x] is operator:
                    values.pop(x, None)
        self._kept |= values if self._keep else {}
        return [self._read(y, values) for y in graph.outputs]

    def _read(self, x: Tensor, values: Arrays) -> np.ndarray:
        if expansion := self._expansions.get(x):
            return SingleOperator(self._model, self._file, expansion, {}, {})({})[0]
        return x.array() if x.constant else values[x]

    def _results(self, operator: Operator, values: Arrays) -> list[Any]:
        if operator.calls or operator.name in ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"):
            return self._control(operator, [self._read(x, values) for x in operator.inputs if x])
        given = {x: values[x] for x in operator.inputs if x and x in values}
        if operator not in self._kernels:
            self._kernels[operator] = self._kernel(operator, given)
        return self._kernels[operator](given)

    def _control(self, operator: Operator, inputs: list[Any]) -> list[Any]:
        match operator.name, operator.calls:
            case "IF", (then, otherwise):
                return self._run(then if inputs[0].item() else otherwise, inputs[1:])
            case "WHILE", (condition, body):
                while self._run(condition, inputs)[0].item():
                    inputs = self._run(body, inputs)
                return inputs
            case "STABLEHLO_COMPOSITE", (body,):
                return self._run(body, inputs)
            case "CALL_ONCE", (body,):
                if body not in self._called:
                    self._called.add(body)
                    self._run(body, [])
                return []
            case "VAR_HANDLE", _:
                return [(operator.options.get("Container"), operator.options.get("SharedName"))]
            case "READ_VARIABLE", _:
                return [self._variables[inputs[0]]]
            case "ASSIGN_VARIABLE", _:
                self._variables[inputs[0]] = inputs[1]
                return []
        raise ConversionError(f"{operator.name} cannot be verified in float16")

    def _kernel(self, operator: Operator, given: Arrays) -> Kernel:
        inputs = list(filter(None, operator.inputs))
        constants = {x: self._read(x, {}) for x in inputs if x not in given and x.dtype == "float32" and not x.variable}
        alone = functools.partial(SingleOperator, self._model, self._file, operator, given)
        if not (own := alone(constants)).is_delegated:
            return own
        if operator.name in KERNELS and not any(x.quantized for x in inputs):
            fixed = {x: _half(constants[x] if x in constants else x.array()) for x in inputs if x not in given}
            return functools.partial(_as_on_arm, operator, fixed)
        own = alone(_rounded(constants)) if constants else own
        return lambda given: list(map(_stored, own(_rounded(given))))


def _as_on_arm(operator: Operator, constants: Mapping[Tensor, torch.Tensor], given: Arrays) -> list[np.ndarray]:
    inputs = (x and (constants[x] if x in constants else _half(given[x])) for x in operator.inputs)
    return [rounded(activated(operator, KERNELS[operator.name](operator, *inputs))).float().contiguous().numpy()]


def _half(x: np.ndarray) -> torch.Tensor:
    return rounded(torch.tensor(x)) if x.dtype == np.float32 else torch.tensor(x)


def _stored(x: np.ndarray) -> np.ndarray:
    return _half(x).float().numpy() if x.dtype == np.float32 else x


def _rounded(arrays: Arrays) -> Arrays:
    return {x: _stored(array) for x, array in arrays.items()}
