"""Libraries of published models. A module here gives the MODEL `its_name:NAME`, and needs no other registration.

It defines `load(name, model_args, pretrained) -> Source`. `pretrained` is false if the user brings weights.
"""

import difflib
from collections.abc import Iterable

from torch2tfl.errors import WrongUsage


def unknown_model(hub: str, name: str, known: Iterable[str]) -> WrongUsage:
    close = difflib.get_close_matches(name, known)
    return WrongUsage(f"{hub} has no model '{name}'" + (f". Close names: {', '.join(close)}" if close else ""))
