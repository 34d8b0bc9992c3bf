"""Libraries in use that the tests have not been run with."""

import sys

NEWEST_TORCH = (2, 14)  # capture and lowering use private parts of torch, which any minor release may change
OLDEST_TRANSFORMERS = (5, 5)  # as in pyproject.toml, which binds only those who install an extra


def untested_versions() -> list[str]:
    """Notices."""
    notices = []
    if (found := _release("torch")) and found > NEWEST_TORCH:
        notices.append(
            f"torch {_text(found)} is newer than {_text(NEWEST_TORCH)}, the last that torch2tfl was tested with. "
            f'Keep verification on, and if a model fails, try: pip install "torch=={_text(NEWEST_TORCH)}.*"'
        )
    if (found := _release("transformers")) and found < OLDEST_TRANSFORMERS:
        notices.append(
            f"transformers {_text(found)} is older than {_text(OLDEST_TRANSFORMERS)}, the first that torch2tfl was "
            "tested with. If one of its models fails, run: pip install -U transformers"
        )
    return notices


def _release(package: str) -> tuple[int, ...]:
    """Empty unless it has been imported."""
    version = str(getattr(sys.modules.get(package), "__version__", ""))
    return tuple(int(number) for number in version.split(".")[:2] if number.isdigit())


def _text(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))
