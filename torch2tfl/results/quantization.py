"""What a quantization did."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch2tfl.results.candidates import Selection
from torch2tfl.results.formatting import size_text

PLACES_SHOWN = 3


@dataclass(frozen=True)
class Kept:
    """An operator that has more precision than its mode gives."""

    operator: str
    module: str
    precision: str
    reason: str


@dataclass(frozen=True)
class Summary:
    """`float_bytes` is the size of the constants before. `held_out_snr_db` is what an error budget was judged by."""

    mode: str
    float_bytes: int
    kept: list[Kept]
    held_out_snr_db: float | None = None
    note: str = ""
    auto: Selection | None = None

    def to_dict(self) -> dict[str, Any]:
        left_out = ("note",) if self.auto else ("note", "auto")
        return {key: value for key, value in dataclasses.asdict(self).items() if key not in left_out}

    def heading(self, file_bytes: int) -> str:
        return f"{self.mode}: {size_text(self.float_bytes)} of float weights became a file of {size_text(file_bytes)}"

    def lines(self, every_place: bool = False) -> list[str]:
        lines = self.auto.lines() if self.auto else []
        if self.held_out_snr_db is not None:
            lines.append(f"error budget met: {self.held_out_snr_db:.1f} dB on samples that did not calibrate")
        groups: dict[tuple[str, str], list[Kept]] = {}
        for kept in self.kept:
            groups.setdefault((kept.precision, kept.reason), []).append(kept)
        for (precision, reason), group in groups.items():
            counts = Counter(kept.operator for kept in group)
            places = list(dict.fromkeys(kept.module for kept in group if kept.module))
            if len(places) > PLACES_SHOWN and not every_place:
                places[PLACES_SHOWN:] = [f"and {len(places) - PLACES_SHOWN} more"]
            lines += [f"{precision}, as {reason}:", "  " + ", ".join(f"{n} {name}" for name, n in counts.items())]
            lines += [f"  in {', '.join(places)}"] if places else []
        return lines + [self.note] * bool(self.note)
