"""The OpInfo operators that are refused, and why. A name holds for both dtypes, unless it ends in one."""


def each(names, reason):
    return dict.fromkeys(names.split(), reason)


GAPS = {
    **each("linalg.eig linalg.eigh linalg.eigvals linalg.polar", "TFLite has no eigensolver"),
    **each("svd linalg.svd svd_lowrank pca_lowrank", "singular vectors would not have LAPACK's signs"),
    **each("linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve", "no rule for LAPACK's pivoting in blocks"),
    **each("special.airy_ai", "no rule for the Airy function"),
    **each("resize_ resize_as_", "they expose a tensor's memory"),
    **each("unique_consecutive", "torch.export records a wrong shape for dim=-1"),
    **each("linspace.tensor_overload-int64 logspace.tensor_overload-int64", "integers truncated from float64"),
    **{
        f"nn.functional.conv{kind}{rank}d-int64": "TFLite has no convolution of plain integers"
        for kind in ("", "_transpose")
        for rank in (1, 2, 3)
    },
}

# These convert at static sizes only.
DYNAMIC_GAPS = {
    **each(
        "pinverse norm.nuc linalg.matrix_rank linalg.matrix_rank.hermitian linalg.pinv linalg.pinv.hermitian "
        "linalg.pinv.singular linalg.svdvals linalg.matrix_sqrth linalg.cond linalg.eigvalsh",
        "Jacobi rotations are planned for a static matrix size",
    ),
    **each("linalg.tensorinv linalg.tensorsolve", "PyTorch's decomposition branches on the sizes"),
}
