"""What a quantization did."""

from collections import Counter
from dataclasses import dataclass, replace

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

    def with_float_weights(self) -> "Summary":
        """For a target that stores floats wherever it computes in them."""
        kept = [replace(one, precision="float") if one.precision.startswith("float") else one for one in self.kept]
        return replace(self, kept=kept)

    def heading(self, file_bytes: int) -> str:
        before, after = (
            f"{n / 1e6:.1f} MB" if n >= 1e6 else f"{n / 1e3:.1f} kB" for n in (self.float_bytes, file_bytes)
        )
        return f"{self.mode}: {before} of float weights became a file of {after}"

    def lines(self, every_place: bool = False) -> list[str]:
        lines = []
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
        if self.mode == "int16x8":
            lines.append("int16x8 is for accelerators: on a CPU it can run 30 times slower than int8")
        return lines
