"""What `inspect` finds in a file. The fields are the keys of its JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch2tfl.results.formatting import to_json
from torch2tfl.results.verdicts import Verdict


@dataclass(frozen=True)
class PortFacts:
    name: str
    dtype: str
    shape: list[int | str | None]
    example_shape: list[int]
    channels_last: bool
    scale: float | None = None
    zero_point: int | None = None


@dataclass(frozen=True)
class Timing:
    """What could not be measured is None, and `error` says why."""

    median_ms: float | None
    runs: int
    outside_xnnpack: dict[str, int] | None
    error: str | None


@dataclass(frozen=True)
class SignatureFacts:
    inputs: list[PortFacts]
    outputs: list[PortFacts]
    macs: int
    macs_exact: bool
    peak_bytes: int
    timing: Timing | None = None


@dataclass(frozen=True)
class WeightFacts:
    name: str
    dtype: str
    shape: list[int]
    bytes: int


@dataclass(frozen=True)
class QuantizationFacts:
    modes: list[str]
    weight_bytes: dict[str, int]  # by dtype
    fp16_arithmetic: bool = False  # the file permits it


@dataclass(frozen=True)
class TensorFacts:
    name: str
    dtype: str
    shape: list[int | None]
    constant: bool
    scales: str | None = None  # "per channel" or "per block"
    scale: float | None = None
    zero_point: int | None = None


@dataclass(frozen=True)
class OperatorFacts:
    name: str
    version: int
    inputs: list[int | None]
    outputs: list[int]
    options: dict[str, Any]


@dataclass(frozen=True)
class SubgraphFacts:
    name: str
    inputs: list[int]
    outputs: list[int]
    tensors: list[TensorFacts]
    operators: list[OperatorFacts]


@dataclass(frozen=True)
class TensorMetadataFacts:
    name: str
    description: str
    content: str  # such as "image"
    files: list[str]
    mean: list[float] | None = None  # with which a client normalises it
    std: list[float] | None = None
    sample_rate: int | None = None


@dataclass(frozen=True)
class MetadataFacts:
    """What a file tells its clients. Only our own files have a `task`. `files` has the sizes of those in its zip."""

    task: str
    files: dict[str, int]
    name: str = ""
    description: str = ""
    tokenizer: str = ""
    inputs: Sequence[TensorMetadataFacts] = ()
    outputs: Sequence[TensorMetadataFacts] = ()


@dataclass(frozen=True)
class Description:
    file: str
    bytes: int
    signatures: dict[str, SignatureFacts]
    quantization: QuantizationFacts
    operators: dict[str, int]
    weights: list[WeightFacts]
    targets: list[Verdict]
    notices: list[str]
    subgraphs: list[SubgraphFacts] | None = None
    metadata: MetadataFacts | None = None

    def to_dict(self) -> dict[str, Any]:
        targets = [one.to_dict_by_cause() for one in self.targets]
        return {"ok": True, **to_json(replace(self, targets=[])), "targets": targets}
