"""A profile as one HTML page, which has no script and loads nothing."""

import math
from collections.abc import Sequence
from html import escape

from ...errors import printable
from .ceilings import Ceilings
from .kernels import HEADER, Row, figures

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 880, 20, 400
_STYLE = """
:root { color-scheme: light dark; --accent: #c2542d; --faint: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 75rem; margin: 2rem auto; padding: 0 1rem }
h1, td:last-child { overflow-wrap: anywhere }
svg { width: 100%; max-width: 56rem; font-size: 13px; fill: currentColor }
line { stroke: var(--faint) }
polyline { fill: none; stroke: currentColor; stroke-width: 2 }
circle { fill: var(--accent); fill-opacity: .5; stroke: var(--accent) }
circle:hover { fill-opacity: 1 }
div { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .5rem; border-bottom: 1px solid var(--faint); text-align: right; vertical-align: top }
tr > :first-child, tr > :last-child { text-align: left; min-width: 14rem }
tr:target { background: var(--faint) }
"""


def _text(text: str) -> str:
    return escape(printable(text))


def profile_page(title: str, summary: str, rows: Sequence[Row], ceilings: Ceilings) -> str:
    total = sum(row.seconds for row in rows)
    lines = []
    for number, row in enumerate(rows):
        cells = [_text(row.kernel), *figures(row, total, ceilings), "<br>".join(map(_text, row.nodes))]
        lines.append(f'<tr id="kernel-{number}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>\n')
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Profile of {_text(title)}</title>
<style>{_STYLE}</style>
<h1>Profile of {_text(title)}</h1>
<p>{_text(summary)}</p>
<h2>Roofline</h2>
{_plot(rows, total, ceilings)}
<p>Each circle is a kernel that counts FLOPs, and its area is its share of the time. Click one to see its row.
A kernel can lie above the roof: convolutions are counted as direct although Winograd's algorithm does less,
integer arithmetic is faster than float32, and a cache is faster than memory.</p>
<h2>Kernels</h2>
<div><table>
<tr>{"".join(f"<th>{name}</th>" for name in HEADER)}</tr>
{"".join(lines)}</table></div>
</html>
"""


def _decades(values: Sequence[float]) -> range:
    return range(math.floor(math.log10(min(values) / 1.2)), math.ceil(math.log10(max(values) * 1.2)) + 1)


def _plot(rows: Sequence[Row], total: float, ceilings: Ceilings) -> str:
    """Plot GFLOP/s against FLOPs per byte, on logarithmic axes."""
    peak, bandwidth = ceilings.flops_per_second / 1e9, ceilings.bytes_per_second / 1e9
    points = {
        number: (row.flops / row.bytes, row.flops / row.seconds / 1e9)
        for number, row in enumerate(rows)
        if row.flops and row.bytes and row.seconds
    }
    ridge = peak / bandwidth
    across = _decades([ridge / 4, ridge * 4, *(intensity for intensity, _ in points.values())])
    least, most = 10.0 ** across[0], 10.0 ** across[-1]
    up = _decades([least * bandwidth * 1.25, peak, *(rate for _, rate in points.values())])

    def x(intensity: float) -> float:
        return round(_LEFT + (math.log10(intensity) - across[0]) / (len(across) - 1) * (_RIGHT - _LEFT), 1)

    def y(rate: float) -> float:
        return round(_BOTTOM - (math.log10(rate) - up[0]) / (len(up) - 1) * (_BOTTOM - _TOP), 1)

    parts = []
    for tick in (10.0**power for power in across):
        parts.append(f'<line x1="{x(tick)}" x2="{x(tick)}" y1="{_TOP}" y2="{_BOTTOM}"/>')
        parts.append(f'<text x="{x(tick)}" y="{_BOTTOM + 18}" text-anchor="middle">{tick:g}</text>')
    for tick in (10.0**power for power in up):
        parts.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(tick)}" y2="{y(tick)}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(tick) + 4}" text-anchor="end">{tick:g}</text>')
    parts += [
        f'<polyline points="{x(least)},{y(least * bandwidth)} {x(ridge)},{y(peak)} {x(most)},{y(peak)}"/>',
        f'<text x="{_RIGHT - 4}" y="{y(peak) - 6}" text-anchor="end">{peak:,.0f} GFLOP/s</text>',
        f'<text x="{_LEFT + 12}" y="{y(least * bandwidth) + 12}">{bandwidth:,.0f} GB/s</text>',
        f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_BOTTOM + 42}" text-anchor="middle">FLOPs per byte</text>',
        f'<text transform="translate(14 {(_TOP + _BOTTOM) // 2}) rotate(-90)" text-anchor="middle">GFLOP/s</text>',
    ]
    for number, (intensity, rate) in points.items():
        row = rows[number]
        radius = max(2.5, 30 * math.sqrt(row.seconds / total))
        tip = "\n".join(map(_text, [f"{row.kernel}: {row.seconds * 1e3:.3f} ms", *row.nodes]))
        circle = f'<circle cx="{x(intensity)}" cy="{y(rate)}" r="{radius:.1f}"><title>{tip}</title></circle>'
        parts.append(f'<a href="#kernel-{number}">{circle}</a>')
    return "\n".join(['<svg viewBox="0 0 910 450" aria-label="Roofline plot">', *parts, "</svg>"])
