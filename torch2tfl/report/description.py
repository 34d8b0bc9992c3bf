"""A file's description, laid out for a terminal."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import TypeVar

from torch2tfl.errors import counted, one_line
from torch2tfl.report.terminal import print_table, print_text
from torch2tfl.results import description as facts
from torch2tfl.results import size_text
from torch2tfl.results.description import Description, PortFacts, SignatureFacts, TensorFacts, WeightFacts

WIDTH = 120
T = TypeVar("T")


def print_description(description: Description, verbose: bool = False) -> None:
    printer = _Printer(verbose)
    printer.summary(description)
    for name, signature in printer.some(list(description.signatures.items()), 20):
        printer.signature(name, signature)
    if description.metadata:
        printer.metadata(description.metadata)
    printer.contents(description)
    for target in description.targets:
        print_text(f"\n{target.text(verbose)}")
    for notice in description.notices:
        print_text(f"\nNote: {one_line(notice)}")
    for position, graph in enumerate(description.subgraphs or ()):
        printer.graph(position, graph)


class _Printer:
    def __init__(self, verbose: bool) -> None:
        self.verbose = verbose

    def summary(self, description: Description) -> None:
        modes = description.quantization.modes
        parts = [size_text(description.bytes), counted(sum(description.operators.values()), "operator")]
        parts.append(f"quantized as {', '.join(modes)}" if modes else "not quantized")
        parts += ["permits float16 arithmetic"] * description.quantization.fp16_arithmetic
        print_text(f"{one_line(description.file)}: {', '.join(parts)}")

    def signature(self, name: str, signature: SignatureFacts) -> None:
        print_text(f"\nSignature {self.name(name)}")
        rows, more = [], []
        for side in ("inputs", "outputs"):
            every = getattr(signature, side)
            ports = every if self.verbose else every[:10]
            rows += [("", side[:-1], self.name(x.name), self.type(x), _remarks(x)) for x in ports]
            more += [f"{hidden} more {side}"] if (hidden := len(every) - len(ports)) else []
        print_table(rows)
        if more:
            print_text(f"  and {' and '.join(more)} (see --verbose)")
        work = _scaled(signature.macs, "multiply-accumulates")
        print_text(f"  {work}, {size_text(signature.peak_bytes)} live at peak")
        if not signature.macs_exact:
            print_text("  That is a guide: a loop of unknown length counts once, and a branch as its dearest side.")
        if timing := signature.timing:
            if timing.runs:
                print_text(f"  {timing.median_ms:.4g} ms, the median of {counted(timing.runs, 'run')} on one thread")
            if timing.error:
                print_text(f"  Timing {'is incomplete' if timing.runs else 'failed'}: {one_line(timing.error)}")
            if (outside := timing.outside_xnnpack) is not None:
                self.counts("XNNPACK leaves out: " if outside else "XNNPACK takes every operator.", outside)

    def metadata(self, metadata: facts.MetadataFacts) -> None:
        about = (metadata.name, metadata.task or metadata.description, metadata.tokenizer)
        print_text(f"\nMetadata: {', '.join(self.name(text) for text in about if text)}".removesuffix(": "))
        tensors = [("input", x) for x in metadata.inputs] + [("output", y) for y in metadata.outputs]
        rows = [(side, self.name(x.name), self.name(_meaning(x))) for side, x in self.some(tensors, 20)]
        files = self.some(list(metadata.files.items()), 10)
        rows += [("file", self.name(name), size_text(size)) for name, size in files]
        print_table(("", *row) for row in rows)

    def contents(self, description: Description) -> None:
        if description.operators:
            print_text("\nOperators")
            self.counts("", description.operators)
        if weights := description.weights:
            totals = sorted(description.quantization.weight_bytes.items(), key=lambda total: -total[1])
            print_text(f"\nWeights: {', '.join(f'{size_text(size)} of {dtype}' for dtype, size in totals)}")
            shown = weights if self.verbose else weights[:5]
            print_table(("", size_text(x.bytes).rjust(8), self.type(x), self.name(x.name)) for x in shown)
            if len(weights) > len(shown):
                print_text(f"  and {len(weights) - len(shown)} more (see --verbose)")

    def graph(self, position: int, graph: facts.SubgraphFacts) -> None:
        def use(index: int | None) -> str:
            if index is None:
                return "none"
            x = graph.tensors[index]
            return f"%{index} {'const ' * x.constant}{self.type(x)}"

        def definition(index: int) -> str:
            remarks = _encoding(graph.tensors[index])
            return f"{use(index)} ({remarks})" if remarks else use(index)

        def names(indices: list[int]) -> str:
            return ", ".join(self.name(graph.tensors[index].name) for index in indices)

        print_text(f"\nSubgraph {position} {self.name(graph.name)}".rstrip())
        for index in graph.inputs:
            print_text(f"  input {definition(index)}  {names([index])}")
        for at, op in enumerate(graph.operators):
            inputs = (definition(i) if i is not None and graph.tensors[i].constant else use(i) for i in op.inputs)
            results = ", ".join(map(definition, op.outputs))
            line = f"  {at} {self.name(op.name)}({', '.join(inputs)}){' -> ' * bool(results)}{results}"
            options = " ".join(f"{key}={self.option(value)}" for key, value in op.options.items())
            print_text(f"{line}  {names(op.outputs)}".rstrip() + (f"\n      {options}" if options else ""))
        for index in graph.outputs:
            print_text(f"  output {use(index)}  {names([index])}")

    def option(self, value: object) -> str:
        return self.name(f"{value:g}" if isinstance(value, float) else str(value))

    def type(self, x: PortFacts | TensorFacts | WeightFacts) -> str:
        sizes = ("?" if size is None else self.name(str(size)) for size in x.shape)
        return f"{x.dtype}[{', '.join(sizes)}]"

    def counts(self, heading: str, counts: dict[str, int]) -> None:
        items = (f"{count}\0{self.name(name)}" for name, count in counts.items())  # no line ends at the NUL
        for line in textwrap.wrap(heading + ", ".join(items), WIDTH - 2):
            print_text("  " + line.replace("\0", " "))

    def name(self, text: str) -> str:
        """The end of a long name tells the most. A table's rows are as wide as its widest, so all have a limit."""
        limit = 2000 if self.verbose else 70
        return one_line(text if len(text) <= limit else f"{text[: limit // 3]}...{text[3 - 2 * limit // 3 :]}")

    def some(self, items: Sequence[T], limit: int) -> Iterable[T]:
        yield from items if self.verbose else items[:limit]
        if len(items) > limit and not self.verbose:
            print_text(f"  and {len(items) - limit} more (see --verbose)")


def _meaning(x: facts.TensorMetadataFacts) -> str:
    numbers = {"mean": x.mean, "std": x.std}
    parts = [f"{name} {' '.join(f'{n:g}' for n in values)}" for name, values in numbers.items() if values]
    parts += [f"{x.sample_rate} Hz"] if x.sample_rate else []
    return ", ".join(filter(None, [x.description.removesuffix(".") or x.content, *parts, *x.files]))


def _remarks(port: PortFacts) -> str:
    example = f"counted as {port.example_shape}" if port.shape != port.example_shape else ""
    return ", ".join(filter(None, ["channels last" * port.channels_last, _encoding(port), example]))


def _encoding(x: PortFacts | TensorFacts) -> str:
    if x.scale is not None:
        return f"scale {x.scale:g}, zero point {x.zero_point}"
    return f"scales {x.scales}" if isinstance(x, TensorFacts) and x.scales else ""


def _scaled(count: int, noun: str) -> str:
    units = ((10**12, "trillion"), (10**9, "billion"), (10**6, "million"))
    return next((f"{count / step:.2f} {unit}" for step, unit in units if count >= step), f"{count:,}") + f" {noun}"
