"""The layers' signal-to-noise ratios, as SVG. Widths are percentages, so that text keeps its size in any window."""

import math
from collections.abc import Sequence

from torch2tfl.report.page.contents import TOP_LEVEL
from torch2tfl.report.page.markup import Markup, tag
from torch2tfl.results import LayerReport

TOP, HEIGHT, BELOW = 26, 220, 26
MOST_DOTS = 150
LONGEST_LABEL = 40


def label(layer: LayerReport) -> str:
    return layer.module or TOP_LEVEL


def decibels(layer: LayerReport) -> str:
    return "exact" if _is_exact(layer) else f"{layer.snr_db:.1f}"


def plot(layers: Sequence[LayerReport], bar: float | None) -> Markup:
    """`bar` is the ratio that a quantized file's outputs need."""
    figures = [x for x in (bar, *(layer.snr_db for layer in layers)) if x is not None and math.isfinite(x)] or [0]
    step = next(n for n in (5, 10, 20, 50, 100, math.inf) if max(figures) - min(figures) <= 7 * n)
    low, high = step * math.floor(min(figures) / step), step * (math.floor(max(figures) / step) + 1)
    any_exact = any(map(_is_exact, layers))
    high += step * any_exact

    def y(snr: float) -> float:
        return round(TOP + HEIGHT * (0 if not math.isfinite(snr) else (high - snr) / (high - low)), 1)

    def across(snr: float, text: str, kind: str, x: str, anchor: str, dx: int, dy: int) -> list[Markup]:
        line = tag("line", x1=0, x2="100%", y1=y(snr), y2=y(snr), class_=kind)
        return [line, tag("text", text, x=x, y=y(snr) + dy, dx=dx, text_anchor=anchor)]

    width = 100 / len(layers)
    points = [(round((i + 0.5) * width, 3), y(layer.snr_db)) for i, layer in enumerate(layers)]
    parts: list[object] = [
        across(snr, "exact" if any_exact and snr == high else f"{snr} dB", "grid", "0", "end", -8, 4)
        for snr in range(int(low), int(high) + 1, int(step))
    ]
    parts += [] if bar is None else [across(bar, f"outputs need {bar:g} dB", "bar", "0", "start", 4, -5)]
    curve = tag("polyline", points=" ".join(f"{x},{height}" for x, height in points))
    total = TOP + HEIGHT + BELOW
    parts.append(tag("svg", curve, viewBox=f"0 0 100 {total}", preserveAspectRatio="none", height=total))
    first = next((layer for layer in layers if layer.diverges), None)
    for layer, (x, height) in zip(layers, points, strict=True):
        if layer.diverges:
            parts.append(tag("line", x1=f"{x}%", x2=f"{x}%", y1=TOP - 6, y2=TOP + HEIGHT, class_="fault"))
            parts.append(tag("circle", cx=f"{x}%", cy=height, r=5, class_="fault"))
        elif len(layers) <= MOST_DOTS:
            parts.append(tag("circle", cx=f"{x}%", cy=height, r=2.5))
        if layer is first:
            anchor = "start" if x < 33 else "end" if x > 67 else "middle"
            parts.append(tag("text", _short(label(layer)), x=f"{x}%", y=TOP - 12, text_anchor=anchor, class_="fault"))
        tip = tag("title", f"{label(layer)}: {decibels(layer)}{' dB' * (not _is_exact(layer))}")
        parts.append(tag("rect", tip, x=f"{x - width / 2:.3f}%", y=TOP, width=f"{width:.3f}%", height=HEIGHT))
    for layer, edge, anchor in ((layers[0], "0", "start"), (layers[-1], "100%", "end"))[: len(layers)]:
        parts.append(tag("text", _short(label(layer), LONGEST_LABEL // 2), x=edge, y=total - 6, text_anchor=anchor))
    described = f"Signal-to-noise ratio of {len(layers)} layers"
    return tag("figure", tag("svg", parts, width="100%", height=total, role="img", aria_label=described))


def _is_exact(layer: LayerReport) -> bool:
    return not math.isfinite(layer.snr_db)


def _short(name: str, longest: int = LONGEST_LABEL) -> str:
    return name if len(name) <= longest else "…" + name[1 - longest :]
