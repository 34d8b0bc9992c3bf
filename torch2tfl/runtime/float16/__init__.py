"""Running a file as an ARM phone does when it is permitted float16 arithmetic, on any machine.

XNNPACK on x86 ignores the permission. If forced, it stores float16 but sums in float32 and keeps subnormal numbers, and
so passes files that a phone gets wrong. So `session.py` computes as ARM does, and `make test-arm` holds it against the
aarch64 runtime.
"""
