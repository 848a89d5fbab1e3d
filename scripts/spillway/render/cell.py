"""What `%spillway` shows, as HTML and as plain text. No name in it is ever taken for markup.

The HTML has no script, so it also shows in a notebook that isn't trusted.
"""

from __future__ import annotations

import argparse
import base64
import html
from collections.abc import Sequence

from ..analysis import source
from ..analysis.sites import Site, Sites, name_of
from ..analysis.verdict import Judgement, Verdict
from ..model.report import Holder, Sample
from ..text import printable, size
from . import holder_words, verdict_words
from .site_rows import site_tables, title_of

MOST_ROWS = 10
WIDTH, HEIGHT, MARGIN = 640, 180, 20
LIVE, SPILLED, ROOM = "#0072b2", "#d55e00", "#5f6b7a"  # as on the page of `spillway html`
FIGURE_STYLE = 'style="white-space: nowrap; text-align: right; padding: 0 1em"'
BARS = "▁▂▃▄▅▆▇█"
MOST_BARS = 64


def _escaped(text: str) -> str:
    return html.escape(printable(text))


class CellOutput:
    def __init__(self) -> None:
        self._html: list[str] = []
        self._plain: list[str] = []

    def bundle(self) -> dict[str, str]:
        """The classes keep MathJax from reading a name with dollar signs as a formula."""
        start = '<div class="tex2jax_ignore mathjax_ignore">'
        return {
            "text/html": f"{start}{''.join(self._html)}</div>",
            "text/plain": "\n\n".join(self._plain),
        }

    def add_sentence(self, text: str, details: Sequence[str] = ()) -> None:
        lines = [f"<b>{_escaped(text)}</b>", *map(_escaped, details)]
        self._html.append(f"<p>{'<br>'.join(lines)}</p>")
        self._plain.append("\n  ".join(map(printable, [text, *details])))

    def add_verdict(self, judgement: Judgement, sites: Sites) -> None:
        for finding in verdict_words.paragraphs(judgement.verdict, judgement.report, sites):
            self.add_sentence(*finding)

    def add_holders(self, holders: Sequence[Holder]) -> None:
        self._add_table(["Kept now", "Tensors", "Holder"], holder_words.rows(holders, MOST_ROWS))

    def add_sites(self, judgement: Judgement, sites: Sites) -> None:
        def with_its_text(site: Site) -> str:
            text = source.line_at(site, judgement.report.started)
            return f"{name_of(site)}: {text}" if text else name_of(site)

        for table in site_tables([judgement], sites, argparse.Namespace(layer=None, by="line")):
            rows = [
                [size(held.at_peak), size(held.in_use), with_its_text(site)]
                for site, held in table.rows[:MOST_ROWS]
                if held.at_peak or held.in_use
            ]
            self._add_table(["At peak", "In use", title_of(table.layer)], rows)

    def _add_table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        """The last column holds words, and the others hold figures."""
        if not rows:
            return
        marked_up, plain = [], []
        for row in header, *rows:
            tag = "th" if row is header else "td"
            cells = [f"<{tag} {FIGURE_STYLE}>{_escaped(each)}</{tag}>" for each in row[:-1]]
            cells.append(f'<{tag} style="text-align: left">{_escaped(row[-1])}</{tag}>')
            marked_up.append(f"<tr>{''.join(cells)}</tr>")
            plain.append("".join(f"{each:>11}" for each in row[:-1]) + f"  {printable(row[-1])}")
        self._html.append(f"<table>{''.join(marked_up)}</table>")
        self._plain.append("\n".join(plain))

    def add_timeline(self, verdict: Verdict) -> None:
        if verdict.device is None:
            return
        memory = verdict.device.memory.timeline
        live = verdict.device.tensors.timeline if verdict.device.tensors else memory
        if not live:
            return
        peak = max(each.in_use for each in live)
        caption = f"Live memory over {live[-1].seconds:.1f} s, with a peak of {size(peak)}"
        picture = base64.b64encode(_chart(live, memory, peak, verdict.room).encode()).decode()
        self._html.append(f'<img alt="{caption}" src="data:image/svg+xml;base64,{picture}">')
        self._plain.append(f"{caption}: {_sparkline(live, peak)}")


def _sparkline(samples: Sequence[Sample], peak: int) -> str:
    step = -(-len(samples) // MOST_BARS)
    highs = (
        max(each.in_use for each in samples[at : at + step]) for at in range(0, len(samples), step)
    )
    return "".join(BARS[high * (len(BARS) - 1) // max(peak, 1)] for high in highs)


def _chart(live: Sequence[Sample], memory: Sequence[Sample], peak: int, room: int) -> str:
    """Each step of a curve is the most within one sample, which ends at that sample's time."""
    end = max(live[-1].seconds, *(each.seconds for each in memory), 0.001)
    shows_room = 0 < room <= 4 * peak  # A line far above the curve would flatten it.
    top = max(peak, room * shows_room, *(each.spilled for each in memory), 1)

    def y_of(count: int) -> str:
        return f"{HEIGHT - MARGIN - (HEIGHT - 2 * MARGIN) * count / top:.1f}"

    def steps(points: list[tuple[float, int]], colour: str) -> str:
        path = "".join(f"V{y_of(count)}H{WIDTH * seconds / end:.1f}" for seconds, count in points)
        return f'<path d="M0 {y_of(0)}{path}" fill="none" stroke="{colour}" stroke-width="2"/>'

    def label(x: int, y: int, colour: str, text: str, anchor: str = "start") -> str:
        return f'<text x="{x}" y="{y}" fill="{colour}" text-anchor="{anchor}">{text}</text>'

    parts = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>',
        steps([(each.seconds, each.in_use) for each in live], LIVE),
        label(0, 12, LIVE, f"live, at most {size(peak)}"),
        label(0, HEIGHT - 4, ROOM, "0 s"),
        label(WIDTH, HEIGHT - 4, ROOM, f"{end:.1f} s", "end"),
    ]
    if most_spilled := max((each.spilled for each in memory), default=0):
        parts.append(steps([(each.seconds, each.spilled) for each in memory], SPILLED))
        parts.append(label(200, 12, SPILLED, f"spilled, at most {size(most_spilled)}"))
    if shows_room:
        parts.append(f'<path d="M0 {y_of(room)}H{WIDTH}" stroke="{ROOM}" stroke-dasharray="6 4"/>')
        parts.append(label(WIDTH, 12, ROOM, f"dashed: the {size(room)} that the job had", "end"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'font-family="sans-serif" font-size="12">{"".join(parts)}</svg>'
    )
