"""Why an operator does not convert, and what the user can do about it."""

from typing import Any

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torch2tfl.decomps.registry import Rule
from torch2tfl.decomps.tracing.symbols import Symbols
from torch2tfl.decomps.tracing.tracer import NoRule
from torch2tfl.errors import Unsupported

# Operators that are known not to convert, by packet name.
REASONS: dict[str, str] = {
    **dict.fromkeys(
        ("aten._standard_gamma", "aten._sample_dirichlet", "aten.binomial"),
        "TFLite has no sampler for this distribution.",
    ),
    **dict.fromkeys(
        ("aten._linalg_eigh", "aten.linalg_eig", "aten._linalg_eigvals", "aten._linalg_svd"),
        "TFLite has no eigensolver, and none made here would give vectors with PyTorch's signs.",
    ),
    "aten.linalg_polar": "TFLite has no eigensolver.",
    **dict.fromkeys(
        ("aten.linalg_ldl_factor_ex", "aten.linalg_ldl_solve"),
        "LAPACK's pivoting in blocks has no rule, though linalg.solve, lu_factor and cholesky convert.",
    ),
    "aten.special_airy_ai": "TFLite has no Airy function.",
}


def explain(error: Exception, target: Any, symbols: Symbols, user_rules: list[Rule]) -> str:
    """The reason and the way forward, for an error raised while `target` was lowered."""
    own_rule = f"@torch2tfl.register_decomp(torch.ops.{target})"
    if isinstance(error, NoRule):
        name = str(error.op.overloadpacket)
        if name in REASONS:
            return f"{REASONS[name]} Move this step out of the model, or say how to compute it:\n{own_rule}"
        if error.op is target and not error.is_complex:
            return f"Say how to compute it: {own_rule}"
        kind = " on complex numbers" if error.is_complex else ""
        return f"It needs {name}{kind}, which has no rule. Say how to compute it: {own_rule}"
    if isinstance(error, Unsupported):
        return str(error)
    if isinstance(error, GuardOnDataDependentSymNode):
        size = symbols.describe(error.cond)
        return f"It cannot take {size}. Make that size static, or say how to compute it:\n{own_rule}"
    first_line = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if user_rules:
        return f"The decomposition {user_rules[-1].name} raised {first_line}"
    if symbols.names and "symbolic" in first_line.lower():
        sizes = " or ".join(f"'{name}'" for name in dict.fromkeys(symbols.names.values()))
        return f"It cannot take the dynamic size {sizes}. Make that size static, or say how to compute it:\n{own_rule}"
    return f"It cannot take these arguments ({first_line}).\nSay how to compute it: {own_rule}"
