"""The parts of the page."""

import base64
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from torch2tfl.errors import capital
from torch2tfl.fileformat.reader import File, Tensor
from torch2tfl.inspection import verdicts_on
from torch2tfl.report.page import contents, plot
from torch2tfl.report.page.markup import Markup, folded, names, table, tag
from torch2tfl.results import ChangedSample, Outcome, Report, Summary, Verdict, causes, size_text

LARGEST_SHOWN = 12


def verdict(title: str, outcome: Outcome) -> Markup:
    tone = "good" if outcome.status == "verified" else "plain" if outcome.ok else "bad"
    line = tag("p", _badge(outcome.status, tone), " ", tag("code", outcome.file), f", {size_text(outcome.bytes)}")
    parts: list[object] = [tag("h1", title), line]
    if (report := outcome.verification) is not None:
        if found := report.divergence:
            places = names((place.place for place in found.places), shown=8)
            parts.append(tag("div", tag("p", found.summary), places, class_="fault", id="divergence"))
        heads, *rows = report.table()
        basis = report.min_snr_db is not None and f"{capital(report.basis)}."
        task = report.task and f"{capital(str(report.task))}."
        ways = report.ways and f"{report.ways}."
        parts += [table(heads, rows, numbers=range(2, len(heads))) if rows else None]
        parts += [tag("p", text) for text in filter(None, [report.generation, task, basis, ways, *report.failures])]
    return tag("header", parts, [tag("p", notice, class_="note") for notice in outcome.all_notices])


def answers(report: Report | None) -> Markup | None:
    if report is None or not (task := report.task):
        return None

    def row(sample: ChangedSample) -> Sequence[object]:
        pictures = [_picture(one, sample.name) for one in sample.thumbnails]
        plain, want, got = (None, *pictures) if len(pictures) == 2 else (pictures, None, None)
        given = [plain, sample.text and tag("p", sample.text), tag("div", tag("code", sample.name))]
        return given, f"{sample.score:.3f}", [want, _lines(sample.pytorch)], [got, _lines(sample.file)]

    rows = table(("sample", task.measure, "PyTorch", "the file"), map(row, task.changed_most), numbers=(1,))
    text = f"{len(task.changed_most)} of {task.samples}, with the greatest change first. 1 is full agreement."
    return _section("The samples that changed most", text, tag("div", rows, id="answers"))


def _picture(jpeg: bytes, name: str) -> Markup:
    return tag("img", src=f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}", alt=name)


def _lines(lines: Sequence[str]) -> list[Markup]:
    return [tag("div", line) for line in lines] or [tag("div", "nothing", class_="note")]


def errors(report: Report | None) -> Markup:
    if report is None or not (layers := report.layers):
        reason = "The file was not run." if report is None else "The layers were not compared."
        return _section("Error by layer", reason)
    rows = [
        (i, [tag("code", plot.label(x)), " ", _badge("diverges", "bad") if x.diverges else None], plot.decibels(x))
        for i, x in enumerate(layers, 1)
    ]
    return _section(
        "Error by layer",
        "Each module's signal-to-noise ratio against PyTorch, in the order of running. Higher is better, and a lasting"
        " drop is where error comes in. Fused modules show as the last of them.",
        plot.plot(layers, report.min_snr_db),
        folded(f"All {len(layers)} as a table", table(("", "module", "SNR (dB)"), rows, numbers=(0, 2))),
    )


def sizes(file: File) -> Markup:
    layers = contents.weights_by_layer(file)
    taken = {layer: sum(len(x.data or b"") for x in weights) for layer, weights in layers.items()}
    if not (total := sum(taken.values())):
        return _section("Size by layer", "The file has no weights.")
    most = max(taken.values())

    def listed(chosen: Iterable[str]) -> Markup:
        def row(layer: str) -> Sequence[object]:
            largest: Tensor = max(layers[layer], key=lambda x: x.nbytes)
            bar = tag("div", class_="share", style=f"width:{100 * taken[layer] / most:.1f}%")
            return tag("code", layer), largest.dtype, size_text(taken[layer]), f"{taken[layer] / total:.1%}", bar

        return table(("layer", "type", "size", "share", ""), map(row, chosen), numbers=(2, 3))

    return _section(
        "Size by layer",
        f"Constants take {size_text(total)} of the file's {size_text(file.size)}. The largest come first.",
        listed(sorted(taken, key=lambda layer: -taken[layer])[:LARGEST_SHOWN]),
        folded(f"All {len(taken)}, in the order of running", listed(taken)) if len(taken) > LARGEST_SHOWN else None,
    )


def candidates(quantization: Summary | None) -> Markup | None:
    if not (quantization and (auto := quantization.auto)):
        return None
    heads, *rows = auto.table()
    weighed = [table(heads, rows, numbers=range(1, len(heads) - 1)), tag("p", auto.basis, class_="note")]
    return _section("How the mode was chosen", auto.reason, weighed * bool(rows), auto.advice and tag("p", auto.advice))


def floats(file: File, quantization: Summary | None) -> Markup:
    heading, kept = "What stayed float", quantization.kept if quantization else []
    if not (kept or contents.is_quantized(file)):
        return _section(heading, "Everything: the file is not quantized.")
    reasons = {(one.operator, one.module): one.reason for one in kept}
    groups, left = defaultdict(list), contents.left_float(file)
    for operator, precision in left:
        layer = contents.layer_of(operator, file)
        if operator.outputs[0] in file.subgraphs[operator.subgraph].outputs and (operator.name, layer) not in reasons:
            layer = next((at for name, at in reversed(reasons) if name == operator.name), layer)  # outputs are renamed
        groups[precision, reasons.get((operator.name, layer), "")].append((operator.label, layer))
    shown = {entry for group in groups.values() for entry in group}
    for one in kept:  # also what has more bits than the rest, without being float
        if (one.operator, one.module) not in shown and not one.precision.startswith("float"):
            groups[one.precision, one.reason].append((one.operator, one.module))
    rows = []
    for (precision, reason), group in groups.items():
        places = names(at or contents.TOP_LEVEL for _, at in group)
        rows.append((precision, _counted(name for name, _ in group), reason or "-", places))
    text = f"{len(left)} of {sum(1 for _ in file.operators())} operators compute in float."
    if not contents.has_integer_activations(file):
        text = f"All activations, as only weights are quantized. Operators that have float32 weights too: {len(left)}."
    return _section(heading, text, table(("precision", "operators", "why", "where"), rows) if rows else None)


def targets(file: File, verdicts: Sequence[Verdict]) -> Markup:
    """The conversion's own verdicts have source lines. The other runtimes are asked now."""
    own = {one.runtime for one in verdicts}
    parts: list[object] = []
    for one in [*verdicts, *(one for one in verdicts_on(file) if one.runtime not in own)]:
        count = len(one.rejected)
        badge = _badge(f"rejects {count}", "bad") if count else _badge("takes every operator", "good")
        parts.append(tag("h3", capital(one.title), " ", badge))
        for problems, head in ((one.rejected, "rejected because"), (one.warnings, "may be wrong because")):
            rows = [(x.operator or "-", x.count, x.hint, names(x.places)) for x in causes(problems)]
            parts += [table(("operator", "uses", head, "where"), rows, numbers=(1,))] if rows else []
        if needs := one.needs:
            parts.append(folded(f"Needs an arena of {needs.arena_bytes} bytes", names(needs.operators, 100)))
    return _section("What each target rejects", "Converting with --target rewrites what it can.", parts)


def _counted(operators: Iterable[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(operators).most_common())


def _section(heading: str, text: str, *parts: object) -> Markup:
    return tag("section", tag("h2", heading), tag("p", text, class_="note"), parts)


def _badge(text: str, tone: str) -> Markup:
    return tag("span", text, class_=f"badge {tone}")
