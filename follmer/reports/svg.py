"""Small charts as SVG text, which stands alone as a file or goes inline in a page."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
from numpy.typing import ArrayLike

BLUE, ORANGE, GREEN, GREY, INK = "#2166ac", "#d95f02", "#1b9e77", "#8c959f", "#24292f"

_TICK_CHARACTER, _LABEL_CHARACTER = 6.4, 6.6  # generous widths in pixels, since no font is measured
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

Range = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Mark:
    """One series. `data` has a row of x, then one or two rows of y."""

    data: np.ndarray
    draw: Callable[..., str]  # from those rows in pixels to SVG
    colour: str
    label: str  # its entry in the legend, if any
    opacity: float = 1.0


def text(value: object) -> str:
    """Any value as the text of an HTML or SVG element."""
    return escape(_NOT_XML.sub("\ufffd", str(value)))


def line(x: ArrayLike, y: ArrayLike, colour: str = BLUE, label: str = "", dashed: bool = False) -> Mark:
    def draw(x: np.ndarray, y: np.ndarray) -> str:
        style = 'stroke-width="1.2" stroke-dasharray="5 4"' if dashed else 'stroke-width="1.8"'
        return f'<polyline points="{_pairs(x, y)}" fill="none" stroke-linejoin="round" {style}/>'

    return Mark(_finite(x, y), draw, colour, label)


def band(
    x: ArrayLike, low: ArrayLike, high: ArrayLike, colour: str = BLUE, label: str = "", opacity: float = 0.2
) -> Mark:
    def draw(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> str:
        return f'<polygon points="{_pairs(x, low)} {_pairs(x[::-1], high[::-1])}" stroke="none"/>'

    return Mark(_finite(x, low, high), draw, colour, label, opacity)


def points(x: ArrayLike, y: ArrayLike, colour: str = INK, label: str = "", radius: float = 2) -> Mark:
    def draw(x: np.ndarray, y: np.ndarray) -> str:
        dots = "".join(f"M{across:.1f} {up:.1f}h0" for across, up in zip(x, y, strict=True))
        return f'<path d="{dots}" stroke-width="{2 * radius:g}" stroke-linecap="round"/>'

    return Mark(_finite(x, y), draw, colour, label, 1.0)


def bars(
    x: ArrayLike, low: ArrayLike, high: ArrayLike, colour: str = BLUE, label: str = "", opacity: float = 0.7
) -> Mark:
    """Upright bars from `low` to `high`, nearly as wide as the least gap in `x`."""

    def draw(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> str:
        width = np.diff(np.unique(x)).min(initial=40.0 if len(x) > 1 else 8.0) * 0.86
        strokes = "".join(f"M{a:.1f} {b:.1f}V{c:.1f}" for a, b, c in zip(x, low, high, strict=True))
        return f'<path d="{strokes}" stroke-width="{max(width, 0.8):.2f}"/>'

    return Mark(_finite(x, low, high), draw, colour, label, opacity)


def chart(
    marks: Sequence[Mark],
    title: str = "",
    x_label: str = "",
    y_label: str = "",
    *,
    x_range: Range | None = None,
    y_range: Range | None = None,
    size: tuple[int, int] = (480, 320),
    whole_x: bool = False,
) -> str:
    """Marks are drawn in order. A range fits the data unless it is given; what lies outside is cut off."""
    width, height = size
    x_range = x_range or _extent([mark.data[0] for mark in marks])
    y_range = y_range or _extent([mark.data[1:] for mark in marks])
    keyed = [mark for mark in marks if mark.label]
    top, bottom = 12 + 20 * bool(title) + 18 * bool(keyed), height - 26 - 18 * bool(x_label)
    y_ticks = _ticks(y_range, (bottom - top) / 36)
    left = 14 + 18 * bool(y_label) + _TICK_CHARACTER * max(map(len, y_ticks.values()), default=0)
    longest = max(map(len, _ticks(x_range, 6).values()), default=0)
    right = width - max(14, round(_TICK_CHARACTER * longest / 2))
    x_ticks = _ticks(x_range, (right - left) / max(55, 20 + _TICK_CHARACTER * longest), whole_x)

    parts = [f'<title>{text(title)}</title><rect width="{width}" height="{height}" fill="#fff"/>']
    for value, name in y_ticks.items():
        y = float(_pixels(value, y_range, bottom, top))
        parts += [
            f'<path d="M{left:.1f} {y:.1f}H{right}" stroke="#e8ebef"/>',
            _label(name, left - 6, y + 4, "end"),
        ]
    for value, name in x_ticks.items():
        x = float(_pixels(value, x_range, left, right))
        parts += [f'<path d="M{x:.1f} {bottom}v4" stroke="{GREY}"/>', _label(name, x, bottom + 17, "middle")]
    # A nested viewport cuts marks off at the axes with no id, which charts on one page would have to share.
    box = f"{left:.1f}", top, f"{right - left:.1f}", bottom - top
    parts.append('<svg x="{0}" y="{1}" width="{2}" height="{3}" viewBox="{0} {1} {2} {3}">'.format(*box))
    for mark in marks:
        pixels = _pixels(mark.data[0], x_range, left, right), *_pixels(mark.data[1:], y_range, bottom, top)
        parts.append(_painted(mark, mark.draw(*pixels)))
    parts.append(f'</svg><path d="M{left:.1f} {bottom}H{right}" stroke="{GREY}"/>')

    parts.append(_label(title, left, 18, "start", 'font-size="13" font-weight="600"', right - left))
    parts.append(_label(x_label, (left + right) / 2, height - 8, "middle", room=right - left))
    parts.append(_label(y_label, -(top + bottom) / 2, 14, "middle", 'transform="rotate(-90)"', bottom - top))
    x = left
    for mark in keyed:
        parts.append(
            _painted(mark, f'<rect x="{x:.1f}" y="{top - 19}" width="9" height="9" rx="2" stroke="none"/>')
        )
        parts.append(_label(mark.label, x + 13, top - 11, "start"))
        x += 26 + 0.86 * _LABEL_CHARACTER * len(mark.label)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="system-ui, sans-serif" font-size="11" fill="{INK}">'
        f"{''.join(parts)}</svg>"
    )


def _finite(*rows: ArrayLike) -> np.ndarray:
    data = np.array(np.broadcast_arrays(*map(np.atleast_1d, rows)), np.float64)
    return data[:, (np.abs(data) < 1e300).all(axis=0)]


def _pairs(x: np.ndarray, y: np.ndarray) -> str:
    return " ".join(f"{across:.1f},{up:.1f}" for across, up in zip(x, y, strict=True))


def _painted(mark: Mark, shape: str) -> str:
    return (
        f'<g fill="{text(mark.colour)}" stroke="{text(mark.colour)}" opacity="{mark.opacity:g}">{shape}</g>'
    )


def _label(words: str, x: float, y: float, anchor: str, style: str = "", room: float = 1000) -> str:
    most = int(room / _LABEL_CHARACTER)
    shown = words if len(words) <= most else words[: most - 1] + "…"
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{text(shown)}</text>' * bool(words)


def _pixels(values: ArrayLike, span: Range, start: float, stop: float) -> np.ndarray:
    # Browsers draw nothing of a path that strays very far.
    return start + ((np.asarray(values) - span[0]) / (span[1] - span[0])).clip(-20, 20) * (stop - start)


def _extent(series: list[np.ndarray]) -> Range:

    values = np.concatenate([np.empty(0), *map(np.ravel, series)])
    return padded(values.min(), values.max()) if len(values) else (0.0, 1.0)


def padded(low: float, high: float) -> Range:
    """A range that holds both with a margin, and is never empty."""
    margin = max(0.04 * (high - low), 1e-13 * abs(high), 1e-300) if high > low else max(abs(low) / 10, 0.5)
    return float(low - margin), float(high + margin)


def _ticks(span: Range, most: float, whole: bool = False) -> dict[float, str]:
    """Round values within the span, with labels just long enough to tell them apart."""
    low, high = span
    least = max((high - low) / max(most, 2), 1.0 if whole else 0.0)
    power = math.floor(math.log10(least))
    step = next(size * 10.0**power for size in (1, 2, 5, 10) if size * 10.0**power >= least * 0.8)
    power = math.floor(math.log10(step) + 1e-9)
    largest = math.floor(math.log10(max(abs(low), abs(high))))
    form = (
        f",.{max(-power, 0)}f"
        if -5 < largest < 7 or largest - power > 4
        else f".{max(largest - power, 0) + 1}g"
    )
    values = (
        count * step for count in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    )
    return {value: format(value, form).replace("-", "−") for value in values}
