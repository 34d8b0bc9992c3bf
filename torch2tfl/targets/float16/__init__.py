"""Arithmetic in float16: the protections that the GPU target shares, and the target for a CPU that is permitted it."""
