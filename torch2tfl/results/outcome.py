"""What converting or verifying found out about a file."""

from dataclasses import dataclass, field
from typing import Any

from torch2tfl.results.formatting import size_text, to_json
from torch2tfl.results.quantization import Summary
from torch2tfl.results.verdicts import Verdict
from torch2tfl.results.verification import Report


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of the file. A dynamic axis is its size's name, or None if it has none."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: str


@dataclass(frozen=True)
class QuantizedSpec(TensorSpec):
    """Integers that stand for (integer - zero_point) * scale. A call from Python takes and returns the floats."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class SignatureSpec:
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]


@dataclass(frozen=True)
class Outcome:
    """`verification` is None if the file was not run. Only a conversion has `signatures`, and what follows them."""

    file: str
    bytes: int
    verification: Report | None
    notices: list[str]
    signatures: dict[str, SignatureSpec] = field(default_factory=dict)
    quantization: Summary | None = None
    targets: list[Verdict] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    lowerings: dict[str, int] = field(default_factory=dict)  # how often each operator's ran

    @property
    def ok(self) -> bool:
        return self.verification is None or bool(self.verification)

    @property
    def status(self) -> str:
        if self.verification is None:
            return "not verified"
        if not self.ok:
            return "does not match"
        matched = any(output.status == "match" for output in self.verification.outputs)
        return "verified" if matched else "runs, but the comparison shows nothing"

    @property
    def all_notices(self) -> list[str]:
        verifying = [] if self.verification is None else self.verification.notices
        return list(dict.fromkeys(self.notices + verifying))

    def to_dict(self, verbose: bool = False) -> dict[str, Any]:
        report = None if self.verification is None else self.verification.to_dict()
        document: dict[str, Any] = {"ok": self.ok, "file": self.file, "bytes": self.bytes}
        document |= {"verification": report, "notices": self.all_notices}
        if self.signatures:
            document |= to_json({"signatures": self.signatures, "quantization": None, "targets": self.targets})
            document["quantization"] = self.quantization and self.quantization.to_dict()
            document |= {"seconds": self.seconds, "lowerings": self.lowerings} if verbose else {}
        return document


def cost_of_speed(added_bytes: int | None) -> str:
    """The notice of a conversion that was asked for speed."""
    if added_bytes is None:
        return (
            "Optimising for speed changes only float files for the CPU, made without quantization or float16 "
            "arithmetic, so this one is as it would be without."
        )
    if added_bytes <= 0:
        return (
            "Optimising for speed found no layer that more weights would make faster, and added nothing to the file. "
            "It is for wide convolutions over a static height and width."
        )
    return f"Optimising for speed added {size_text(added_bytes)} to the file."
