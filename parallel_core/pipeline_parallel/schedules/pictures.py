"""A timeline as SVG: a row for each rank, and a box for each action. Those of a pair lie one above the other."""

from __future__ import annotations

from collections.abc import Sequence

from parallel_core.pipeline_parallel.schedules.actions import Span

# Dark for a rank's first stage and light for its last. The hues stay apart under colour blindness.
_KINDS = {
    "F": ("forward", 205),
    "B": ("backward", 20),
    "I": ("input gradient", 38),
    "W": ("weight gradient", 160),
}
_LEFT, _WIDTH, _ROW = 52, 900, 22


def box(x: float, y: float, width: float, height: float, fill: str, title: str = "") -> str:
    place = f'x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}"'
    return f'<rect {place} fill="{fill}">{title and f"<title>{title}</title>"}</rect>'


def _fill(kind: str, depth: float) -> str:
    return f"hsl({_KINDS[kind][1]},70%,{38 + 40 * depth:.0f}%)"


def draw(timeline: Sequence[Sequence[Span]], until: float = 0) -> str:
    """An SVG document whose time axis reaches at least `until`. A box shows its microbatch where that fits."""
    makespan = max(row[-1].end for row in timeline)
    scale, bottom = _WIDTH / (max(until, makespan) or 1), 4 + _ROW * len(timeline)
    parts: list[str] = []
    for rank, row in enumerate(timeline):
        top, stages = 4 + rank * _ROW, sorted({action.stage for action, _, _ in row})
        parts += [f'<text x="4" y="{top + 14}">rank {rank}</text>']
        parts += [box(_LEFT, top, makespan * scale, _ROW - 2, "#eee")]
        times = [(start, end) for _, start, end in row]
        for at, (action, start, end) in enumerate(row):
            left, width = _LEFT + start * scale, (end - start) * scale
            upper, lower = (end > start and times[i : i + 1] == [(start, end)] for i in (at + 1, at - 1))
            height = (_ROW - 2) // (1 + (upper or lower))
            y = top + height * lower
            depth = stages.index(action.stage) / max(len(stages) - 1, 1)
            parts += [
                box(left, y, max(width - 0.6, width / 2), height, _fill(action.kind, depth), str(action))
            ]
            if width >= 6.5 * len(str(action.microbatch)):
                style = f'text-anchor="middle" fill="{"white" if depth < 0.5 else "black"}"'
                parts += [
                    f'<text x="{left + width / 2:.1f}" y="{y + height // 2 + 4}" {style}>{action.microbatch}</text>'
                ]
    present = {action.kind for row in timeline for action, _, _ in row}
    for index, kind in enumerate(kind for kind in _KINDS if kind in present):
        parts += [box(_LEFT + 120 * index, bottom + 6, 11, 11, _fill(kind, 0))]
        parts += [f'<text x="{_LEFT + 120 * index + 15}" y="{bottom + 15}">{_KINDS[kind][0]}</text>']
    parts += [f'<text x="{_LEFT + _WIDTH}" y="{bottom + 15}" text-anchor="end">makespan {makespan:g}</text>']
    return document(parts, _LEFT + _WIDTH + 8, bottom + 24)


def document(parts: Sequence[str], width: int, height: int) -> str:
    size = f'viewBox="0 0 {width} {height}" width="{width}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([opening, box(0, 0, width, height, "white"), *parts, "</svg>\n"])
