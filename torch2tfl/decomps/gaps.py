"""Why an operator does not convert, and what the user can do about it."""

from typing import Any

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torch2tfl.decomps.registry import Rule
from torch2tfl.decomps.tracing.symbols import Symbols
from torch2tfl.decomps.tracing.tracer import NoRule
from torch2tfl.errors import Unsupported


def _each(names: str, text: str) -> dict[str, str]:
    return {name if "." in name else f"aten.{name}": text for name in names.split()}


# Operators that are known not to convert, by packet name. A composite one stands beside the one that it ends in.
REASONS: dict[str, str] = {
    **_each("_standard_gamma _sample_dirichlet binomial", "TFLite has no sampler for this distribution."),
    **_each(
        "_linalg_eigh linalg_eigh linalg_eig _linalg_eigvals linalg_eigvals _linalg_svd linalg_svd svd",
        "TFLite has no eigensolver, and none made here would give vectors with PyTorch's signs.",
    ),
    **_each("linalg_polar", "TFLite has no eigensolver."),
    **_each(
        "linalg_ldl_factor linalg_ldl_factor_ex linalg_ldl_solve",
        "LAPACK's pivoting in blocks has no rule, though linalg.solve, lu_factor and cholesky convert.",
    ),
    **_each("special_airy_ai", "TFLite has no Airy function."),
    **_each("coalesce smm sspaddmm hspmm to_sparse _to_sparse sparse_sampled_addmm", "TFLite has no sparse tensors."),
    **_each("resize resize_as", "It exposes a tensor's memory, which a file does not have. reshape and pad convert."),
    **_each("cov corrcoef", "torch.export cannot capture it. Centre the rows and multiply them instead."),
    **_each("chalf", "A file holds complex values as pairs of float32."),
    **_each("hash_tensor", "It hashes the bits of float64 values, which a file does not have."),
}

# Operators that convert, but refuse some arguments.
LIMITS: dict[str, str] = {
    **_each(
        "convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
        "Floats only: TFLite has no convolution of plain integers.",
    ),
    **_each("upsample_bilinear2d upsample_bicubic2d", "Floats only: PyTorch interpolates integers in fixed point."),
    **_each("linalg_lstsq", "The drivers 'gels' and 'gelsy': with others, a shape depends on the rank."),
    **_each("unique_consecutive", "Not with dim=-1, for which torch.export records a wrong shape."),
    **_each("linspace logspace", "As integers, only with static arguments: PyTorch truncates them from float64."),
    **_each("torchvision.nms", "A threshold from 0 to 1."),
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
    if isinstance(error, AttributeError | NameError | LookupError | RecursionError):
        return f"This is a bug in torch2tfl ({first_line}). Please report it.\nTo get round it: {own_rule}"
    return f"It cannot take these arguments ({first_line}).\nSay how to compute it: {own_rule}"
