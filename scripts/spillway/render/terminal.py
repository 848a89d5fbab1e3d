"""Prints headings, tables and findings. Nothing that it is given is taken for markup."""

from __future__ import annotations

import argparse
import shutil
import sys
import textwrap
from collections.abc import Sequence

from .. import text
from ..analysis import source
from ..analysis.sites import OTHER_SITES, Site, add_naming_options
from .verdict_words import Finding

LONGEST_FUNCTION = 120
USUAL_FRAMES = 4


def positive(word: str) -> int:
    """The type of an option that counts something."""
    if not word.isdecimal() or int(word) == 0:
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number above 0")
    return int(word)


def add_table_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--top",
        type=positive,
        default=10,
        metavar="N",
        help="Show at most this many rows of each list (default: 10).",
    )
    parser.add_argument(
        "--frames",
        type=positive,
        metavar="N",
        help=f"Show this many frames of each call site (default: {USUAL_FRAMES}, or all with "
        "--all-frames).",
    )
    add_naming_options(parser)
    add_json_option(parser)


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", help="Print one JSON document instead of text."
    )


def line(words: str = "") -> None:
    print(text.printable(words))


def table(header: Sequence[str], rows: Sequence[Sequence[str]], words: int = 0) -> None:
    """The column numbered `words` holds words, and the others figures. No rows, no table."""
    if not rows:
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, padding=(0, 0, 0, 2), header_style="bold")
    for at, title in enumerate(header):
        if at == words:
            grid.add_column(title, overflow="fold", style="cyan")
        else:
            grid.add_column(title, justify="right", no_wrap=True)
    for row in rows:
        grid.add_row(*(Text(text.printable(cell)) for cell in row))
    # The words fold to fit a terminal. No figure is ever cut, and nothing folds in a pipe.
    figures = sum(
        2 + max(map(len, column)) for at, column in enumerate(zip(header, *rows)) if at != words
    )
    fitting = max(shutil.get_terminal_size().columns, figures + 16)
    console = Console(width=fitting if sys.stdout.isatty() else sys.maxsize)
    with console.capture() as captured:
        console.print(grid)
    print("", *map(str.rstrip, captured.get().splitlines()), sep="\n")


def count_the_rest(listed: int, top: int, noun: str) -> None:
    if listed > top:
        print(f"  and {text.counted(listed - top, f'more {noun}')}; --top lists more")


def site_table(
    header: Sequence[str],
    ranked: Sequence[tuple[Sequence[str], Site]],
    options: argparse.Namespace,
    started: float,
) -> list[Site]:
    """Each top site has its figures, its line's text and its callers. Returns those shown."""
    depth = options.frames or (None if options.all_frames else USUAL_FRAMES)
    shown = [(figures, site[:depth]) for figures, site in ranked[: options.top]]
    link = "in" if header[-1].startswith("Range") else "from"
    rows = []
    for figures, site in shown:
        first, *callers = [
            str(place._replace(function=place.function[: LONGEST_FUNCTION - 3] + "..."))
            if len(place.function) > LONGEST_FUNCTION and not place.is_label
            else str(place)
            for place in site
        ] or [OTHER_SITES]
        below = [f"    {code}" for code in [source.line_at(site, started)] if code]
        below += [f"  {link} {each}" for each in callers]
        rows += [[*figures, first], *([*[""] * len(figures), each] for each in below)]
    table(header, rows, words=len(header) - 1)
    count_the_rest(len(ranked), options.top, "range" if link == "in" else "site")
    return [site for _, site in shown]


def paragraphs(findings: Sequence[Finding]) -> None:
    """A pipe gets each sentence on one line, for grep."""
    width = min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else sys.maxsize
    for finding in findings:
        print()
        for indent, words in ("", finding.text), *(("  ", detail) for detail in finding.details):
            print(
                textwrap.fill(
                    text.printable(words),
                    width,
                    initial_indent=indent,
                    subsequent_indent=indent + "  " * bool(indent),
                    break_long_words=False,
                    break_on_hyphens=False,
                )
            )
