"""LiteRT's builtin kernels and XNNPACK, which every file must suit."""
