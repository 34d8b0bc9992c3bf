"""The newest torch that the tests have been run with. pyproject.toml has the oldest."""

import torch

NEWEST_TORCH = (2, 14)


def untested_versions() -> list[str]:
    """Notices. Capture and lowering use private parts of torch, which any minor release may change."""
    release = tuple(int(number) for number in torch.__version__.split(".")[:2])
    if release <= NEWEST_TORCH:
        return []
    tested = ".".join(map(str, NEWEST_TORCH))
    advice = f'Keep verification on, and if a model fails, try: pip install "torch=={tested}.*"'
    return [f"torch {torch.__version__} is newer than {tested}, the last that torch2tfl was tested with. {advice}"]
