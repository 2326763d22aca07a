"""Draws a contest as bars. No background, and colours of middle brightness, suit light and dark pages."""

import statistics
from html import escape
from typing import Any

_WIDTH, _LEFT, _LONGEST, _TOP, _ROW = 760, 260, 380, 58, 26
_GREY, _BLUE = "#767e89", "#2f7de1"


def draw(title: str, report: dict[str, Any]) -> str:
    rates = {name: statistics.median(run["rate"] for run in runs) for name, runs in report["runs"].items()}
    hardware = report["hardware"]
    about = (
        f"{report['data']}; {hardware['cores']} cores of {hardware['processor']}; medians of {report['rounds']} runs"
    )
    shapes = [_text(0, 18, title, 'font-size="16" font-weight="600"'), _text(0, 39, about, 'font-size="12"')]
    names = [*sorted(rates, key=rates.__getitem__, reverse=True), *report["absent"]]
    for row, name in enumerate(names):
        top, ours = _TOP + row * _ROW, name in report["leads"]
        style = f'fill="{_BLUE}" font-weight="600"' if ours else ""
        shapes.append(_text(_LEFT - 10, top + 14, name, f'text-anchor="end" {style}'))
        if name not in rates:
            shapes.append(_text(_LEFT, top + 14, "absent", 'font-style="italic"'))
            continue
        length, paint = round(_LONGEST * rates[name] / max(rates.values())), style if ours else 'opacity=".6"'
        lead = f" ({statistics.median(leads):.2f}×)" if (leads := report["leads"].get(name)) else ""
        shapes.append(f'<rect x="{_LEFT}" y="{top}" width="{length}" height="18" rx="2" {paint}/>')
        shapes.append(_text(_LEFT + length + 8, top + 14, f"{rates[name]:,.0f}{lead}", style))
    bottom = _TOP + len(names) * _ROW + 16
    note = "Feedline is antialiased, and includes its client. In brackets: its lead over the fastest peer."
    shapes.append(_text(0, bottom, note, 'font-size="12"'))
    size = f'width="{_WIDTH}" height="{bottom + 8}" viewBox="0 0 {_WIDTH} {bottom + 8}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="14" fill="{_GREY}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>'
    return "\n".join([head, f"<title>{escape(title)}</title>", *shapes, "</svg>\n"])


def _text(x: int, y: int, words: str, style: str) -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'
