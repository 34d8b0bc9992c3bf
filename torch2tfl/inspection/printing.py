"""The text form of what `inspect` gives as JSON."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from torch2tfl.console import Document, print_table, print_text
from torch2tfl.errors import capital

WIDTH = 120


def print_description(description: Document, verbose: bool = False) -> None:
    printer = _Printer(verbose)
    printer.summary(description)
    for name, signature in printer.some(list(description["signatures"].items()), 20):
        printer.signature(name, signature)
    printer.contents(description)
    for target in description["targets"]:
        printer.target(target)
    for notice in description["notices"]:
        print_text(f"\nNote: {_one_line(notice)}")
    for position, graph in enumerate(description.get("subgraphs", ())):
        printer.graph(position, graph)


class _Printer:
    def __init__(self, verbose: bool) -> None:
        self.verbose = verbose

    def summary(self, description: Document) -> None:
        modes = description["quantization"]["modes"]
        facts = [
            _size(description["bytes"]),
            _counted(sum(description["operators"].values()), "operator"),
            f"quantized as {', '.join(modes)}" if modes else "not quantized",
        ]
        print_text(f"{_one_line(description['file'])}: {', '.join(facts)}")

    def signature(self, name: str, signature: Document) -> None:
        print_text(f"\nSignature {self.name(name)}")
        rows, more = [], []
        for side in ("inputs", "outputs"):
            ports = signature[side] if self.verbose else signature[side][:10]
            rows += [("", side[:-1], self.name(x["name"]), self.type(x), _remarks(x)) for x in ports]
            more += [f"{hidden} more {side}"] if (hidden := len(signature[side]) - len(ports)) else []
        print_table(rows)
        if more:
            print_text(f"  and {' and '.join(more)} (see --verbose)")
        print_text(
            f"  {_scaled(signature['macs'], 'multiply-accumulates')}, {_size(signature['peak_bytes'])} live at peak"
        )
        if not signature["macs_exact"]:
            print_text("  That is a guide: a loop of unknown length counts once, and a branch as its dearest side.")
        if timing := signature.get("timing"):
            if timing["runs"]:
                print_text(
                    f"  {timing['median_ms']:.4g} ms, the median of {_counted(timing['runs'], 'run')} on one thread"
                )
            if timing["error"]:
                print_text(f"  Timing {'is incomplete' if timing['runs'] else 'failed'}: {_one_line(timing['error'])}")
            if (outside := timing["outside_xnnpack"]) is not None:
                self.counts("XNNPACK leaves out: " if outside else "XNNPACK takes every operator.", outside)

    def contents(self, description: Document) -> None:
        if description["operators"]:
            print_text("\nOperators")
            self.counts("", description["operators"])
        if weights := description["weights"]:
            totals = sorted(description["quantization"]["weight_bytes"].items(), key=lambda total: -total[1])
            print_text(f"\nWeights: {', '.join(f'{_size(size)} of {dtype}' for dtype, size in totals)}")
            shown = weights if self.verbose else weights[:5]
            print_table(("", _size(x["bytes"]).rjust(8), self.type(x), self.name(x["name"])) for x in shown)
            if len(weights) > len(shown):
                print_text(f"  and {len(weights) - len(shown)} more (see --verbose)")

    def target(self, target: Document) -> None:
        title = capital(target["title"])
        count = sum(cause["count"] for cause in target["rejected"] if cause["operator"])
        outcome = f"rejects {_counted(count, 'operator') if count else 'the file'}:"
        print_text(f"\n{title} {outcome if target['rejected'] else 'takes every operator.'}")
        self.causes(target["rejected"])
        if needs := target["needs"]:
            print_text(f"  It needs an arena of {needs['arena_bytes']} bytes, and these:")
            _print_wrapped(" ".join(needs["operators"]), "    ")
        if target["warnings"]:
            print_text("  The results may be wrong:")
            self.causes(target["warnings"])

    def causes(self, causes: list[Document]) -> None:
        by_hint: dict[str, list[Document]] = {}
        for cause in causes:
            by_hint.setdefault(cause["hint"], []).append(cause)
        for hint, alike in self.some(list(by_hint.items()), 8):
            self.counts("", {cause["operator"]: cause["count"] for cause in alike if cause["operator"]})
            _print_wrapped(hint, "    ")
            places = list(dict.fromkeys(place for cause in alike for place in cause["places"]))
            more = f" and {_counted(len(places) - 1, 'more place')}" * (len(places) > 1 and not self.verbose)
            for place in places if self.verbose else places[:1]:
                print_text(f"    At {self.name(place)}{more}")

    def graph(self, position: int, graph: Document) -> None:
        def use(index: int | None) -> str:
            if index is None:
                return "none"
            x = graph["tensors"][index]
            return f"%{index} {'const ' * x['constant']}{self.type(x)}"

        def definition(index: int) -> str:
            remarks = _encoding(graph["tensors"][index])
            return f"{use(index)} ({remarks})" if remarks else use(index)

        def names(indices: list[int]) -> str:
            return ", ".join(self.name(graph["tensors"][index]["name"]) for index in indices)

        print_text(f"\nSubgraph {position} {self.name(graph['name'])}".rstrip())
        for index in graph["inputs"]:
            print_text(f"  input {definition(index)}  {names([index])}")
        for at, op in enumerate(graph["operators"]):
            inputs = (
                definition(i) if i is not None and graph["tensors"][i]["constant"] else use(i) for i in op["inputs"]
            )
            results = ", ".join(map(definition, op["outputs"]))
            line = f"  {at} {self.name(op['name'])}({', '.join(inputs)}){' -> ' * bool(results)}{results}"
            options = " ".join(f"{key}={self.option(value)}" for key, value in op["options"].items())
            print_text(f"{line}  {names(op['outputs'])}".rstrip() + (f"\n      {options}" if options else ""))
        for index in graph["outputs"]:
            print_text(f"  output {use(index)}  {names([index])}")

    def option(self, value: Any) -> str:
        return self.name(f"{value:g}" if isinstance(value, float) else str(value))

    def type(self, x: Document) -> str:
        sizes = ("?" if size is None else self.name(str(size)) for size in x["shape"])
        return f"{x['dtype']}[{', '.join(sizes)}]"

    def counts(self, heading: str, counts: dict[str, int]) -> None:
        items = (f"{count}\0{self.name(name)}" for name, count in counts.items())  # no line ends at the NUL
        for line in textwrap.wrap(heading + ", ".join(items), WIDTH - 2):
            print_text("  " + line.replace("\0", " "))

    def name(self, text: str) -> str:
        """The end of a long name tells the most. A table's rows are as wide as its widest, so all have a limit."""
        limit = 2000 if self.verbose else 70
        return _one_line(text if len(text) <= limit else f"{text[: limit // 3]}...{text[3 - 2 * limit // 3 :]}")

    def some(self, items: Sequence[Any], limit: int) -> Iterable[Any]:
        yield from items if self.verbose else items[:limit]
        if len(items) > limit and not self.verbose:
            print_text(f"  and {len(items) - limit} more (see --verbose)")


def _remarks(port: Document) -> str:
    example = f"counted as {port['example_shape']}" if port["shape"] != port["example_shape"] else ""
    return ", ".join(filter(None, ["channels last" * port["channels_last"], _encoding(port), example]))


def _encoding(x: Document) -> str:
    if "scale" in x:
        return f"scale {float(x['scale']):g}, zero point {x['zero_point']}"
    return f"scales {x['scales']}" if "scales" in x else ""


def _print_wrapped(text: str, indent: str) -> None:
    print_text(textwrap.fill(text, WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False))


def _one_line(text: str) -> str:
    """The console lets line breaks through, with which a name could forge a line of the report."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _size(count: int) -> str:
    units = ((10**9, "GB"), (10**6, "MB"), (10**3, "kB"))
    return next((f"{count / step:.1f} {unit}" for step, unit in units if count >= step), f"{count} B")


def _scaled(count: int, noun: str) -> str:
    units = ((10**12, "trillion"), (10**9, "billion"), (10**6, "million"))
    return next((f"{count / step:.2f} {unit}" for step, unit in units if count >= step), f"{count:,}") + f" {noun}"
