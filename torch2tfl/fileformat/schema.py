"""What the numbers in a `.tflite` file stand for. The schema package lags behind the runtime, so some are added."""

import functools
import struct
from typing import Any

import tflite

from torch2tfl.fileformat.flatbuffer import NUMBER, Damaged, Flatbuffer, Table


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


_DTYPES = {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"} | _names(tflite.TensorType)
_OPERATORS = {209: "STABLEHLO_CASE"} | _names(tflite.BuiltinOperator)
# By the field of an operator that holds the union's type. Its table is in the next.
_OPTIONS = {3: _names(tflite.BuiltinOptions), 11: {23: "StablehloCaseOptions"} | _names(tflite.BuiltinOptions2)}
_ENUMERATIONS = {
    "Algorithm": _names(tflite.RngAlgorithm),
    "Combiner": _names(tflite.CombinerType),
    "CompareType": _names(tflite.StablehloComparisonType),
    "ComparisonDirection": _names(tflite.StablehloComparisonDirection),
    "CompositeAttributesFormat": _names(tflite.CustomOptionsFormat),
    "FusedActivationFunction": _names(tflite.ActivationFunctionType),
    "KernelType": _names(tflite.LSTMKernelType),
    "Mode": _names(tflite.MirrorPadMode),
    "Padding": _names(tflite.Padding),
    "ReduceFunction": _names(tflite.ReduceWindowFunction),
    "Type": _names(tflite.LSHProjectionType),
    "WeightsFormat": _names(tflite.FullyConnectedOptionsWeightsFormat),
}


class OperatorOptions(dict[str, Any]):
    """Strings are bytes, and vectors lists."""

    def __missing__(self, key: str) -> int:
        """An operator without its table runs with zeroed parameters."""
        return 0


def tensor_type_name(code: int) -> str:
    return _DTYPES.get(code, f"type_{code}").lower()


def operator_name(code: int) -> str:
    return _OPERATORS.get(code, f"OPERATOR_{code}")


def enumerated(option: str, value: Any) -> Any:
    """The name of an option's value, if it has one."""
    if not isinstance(value, int):
        return value
    names = _ENUMERATIONS.get(option, _DTYPES if option.endswith(("Type", "Dtype")) else {})
    return names.get(value, value)


def read_options(file: Flatbuffer, operator: Table) -> OperatorOptions:
    options = OperatorOptions()
    for field, kinds in _OPTIONS.items():
        if (code := operator.number(field, "<B")) and (table := operator.table(field + 1)):
            if (kind := kinds.get(code, "")) == "StablehloCaseOptions":
                options["BranchSubgraphIndices"] = list(table.integers(0))
            elif hasattr(tflite, kind):
                options |= _fields(file, getattr(tflite, kind), table)
    return options


def called_subgraphs(options: OperatorOptions) -> tuple[int, ...]:
    single = (value for key, value in options.items() if key.endswith(("SubgraphIndex", "Subgraph")))
    return (*single, *options.get("BranchSubgraphIndices", ()), *options.get("CalledComputations", ()))


def _fields(file: Flatbuffer, kind: Any, table: Table) -> dict[str, Any]:
    accessors, fields = kind(), {}
    accessors.Init(file.data, table.position)
    try:
        for name, is_vector in _field_names(kind):
            if is_vector:
                file.spend(NUMBER * getattr(accessors, f"{name}Length")())
                values = getattr(accessors, f"{name}AsNumpy")()
                fields[name] = [] if isinstance(values, int) else values.tolist()
            else:
                fields[name] = value = getattr(accessors, name)()
                file.spend(len(value) if isinstance(value, bytes) else NUMBER)
    except (struct.error, TypeError, ValueError):
        raise Damaged(f"a table of {kind.__name__} refers to bytes that the file does not have") from None
    return fields


@functools.cache
def _field_names(kind: type) -> list[tuple[str, bool]]:
    names = [name for name in vars(kind) if name[0].isupper() and "Options" not in name]
    names = [n for n in names if n not in ("Init", "GetRootAs") and not n.endswith(("Length", "AsNumpy", "IsNone"))]
    return [(name, hasattr(kind, f"{name}Length")) for name in names]
