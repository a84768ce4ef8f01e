"""A dot chart of speeds relative to a baseline, as SVG."""

import math
from collections.abc import Mapping, Sequence
from xml.sax.saxutils import escape

# Told apart by shape too, for those who see few colours. The first is drawn on top.
MARKS = [
    '<circle r="4.5" fill="#0b62a4"/>',
    '<circle r="6" fill="none" stroke="#0b62a4" stroke-width="1.3"/>',
    '<path d="M0 -5L5 4H-5Z" fill="#d9700d"/>',
]
LEFT, WIDTH, TOP, ROW = 230, 560, 76, 19


def text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" font-weight="{weight}">{escape(words)}</text>'


def line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<path d="M{x1:.1f} {y1}L{x2:.1f} {y2}" stroke="{colour}"/>'


def chart(title: str, labels: Sequence[tuple[str, str]], series: Mapping[str, Sequence[float | None]]) -> str:
    """A row for each (group, name) of `labels`. The scale is logarithmic, so half and twice look alike."""
    ratios = [ratio for values in series.values() for ratio in values if ratio is not None]
    low, high = math.log(min([0.8, *ratios]) / 1.05), math.log(max([1.25, *ratios]) * 1.05)
    bottom = TOP + ROW * len(labels)

    def x_of(ratio: float) -> float:
        return LEFT + WIDTH * (math.log(ratio) - low) / (high - low)

    parts = [text(12, 22, title, weight="bold")]
    for index, name in enumerate(series):
        x = LEFT + 180 * index
        parts += [f'<g transform="translate({x} 46)">{MARKS[index]}</g>', text(x + 12, 50, name)]
    for tick in [0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.8, 1, 1.25, 2, 3, 5, 10, 30]:
        if low < math.log(tick) < high:
            parts.append(line(x_of(tick), TOP - 12, x_of(tick), bottom - 6, "#222" if tick == 1 else "#ddd"))
            parts.append(text(x_of(tick), bottom + 10, f"{tick:g}", "middle"))
    for row, (group, name) in enumerate(labels):
        y = TOP + ROW * row
        if row == 0 or group != labels[row - 1][0]:
            parts += [line(12, y - 10, LEFT + WIDTH, y - 10, "#bbb"), text(12, y + 4, group, weight="bold")]
        parts.append(text(LEFT - 12, y + 4, name, "end"))
        for mark, values in reversed(list(zip(MARKS, series.values(), strict=False))):
            if (ratio := values[row]) is not None:
                parts.append(f'<g transform="translate({x_of(ratio):.1f} {y})">{mark}</g>')
    size = f'width="{LEFT + WIDTH + 16}" height="{bottom + 24}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
