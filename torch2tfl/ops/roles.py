"""Finding an operator's data, weights or bias among its inputs in a `.tflite` file, by its declaration."""

from torch2tfl.fileformat.reader import Operator, Tensor
from torch2tfl.fileformat.schema import operator_name
from torch2tfl.ir import OPS, Role
from torch2tfl.ops import tfl, variables  # noqa: F401 - importing a module declares its operators

DECLARED = {operator_name(op.code): op for op in reversed(OPS.values()) if op.code is not None}
LAYERS = frozenset(name for name, op in DECLARED.items() if op.is_layer)
_UNDECLARED_DATA = {"FILL": 1, "SELECT": 1, "SPLIT": 1}  # that of any other operator comes first


def operand(operator: Operator, role: Role = Role.DATA) -> Tensor | None:
    """The first with this role, if the operator has one."""
    if declared := DECLARED.get(operator.name):
        at = declared.position_in_file(role)
    else:
        at = _UNDECLARED_DATA.get(operator.name, 0) if role is Role.DATA else None
    return None if at is None else operator.input(at)
