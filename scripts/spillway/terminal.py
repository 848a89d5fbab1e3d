"""Prints headings, tables and findings. Nothing that it is given is taken for markup."""

from __future__ import annotations

import argparse
import shutil
import sys
import textwrap
from collections.abc import Sequence

from . import text
from .findings import Finding
from .sites import OTHER_SITES, Site, add_binaries_option, describe

LONGEST_FUNCTION = 120


def positive(word: str) -> int:
    """The type of an option that counts something."""
    if not word.isdecimal() or int(word) == 0:
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number above 0")
    return int(word)


def add_table_options(parser: argparse.ArgumentParser) -> None:
    for option, default, what in (
        ("--top", 10, "sites or ranks to list"),
        ("--frames", 4, "frames of each site"),
    ):
        parser.add_argument(
            option, type=positive, default=default, metavar="N", help=f"{what} (default: {default})"
        )
    add_binaries_option(parser)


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


def site_table(
    header: Sequence[str], ranked: Sequence[tuple[Sequence[str], Site]], options: argparse.Namespace
) -> list[Site]:
    """Each of the top sites has its figures, and a line for each frame. Returns what it showed."""
    shown = [(figures, site[: options.frames]) for figures, site in ranked[: options.top]]
    rows = []
    for figures, site in shown:
        first, *callers = [
            describe(place._replace(function=place.function[: LONGEST_FUNCTION - 3] + "..."))
            if len(place.function) > LONGEST_FUNCTION
            else describe(place)
            for place in site
        ] or [OTHER_SITES]
        rows += [[*figures, first], *([*[""] * len(figures), f"  from {each}"] for each in callers)]
    table([*header, "Call site"], rows, words=len(header))
    if len(ranked) > len(shown):
        print(f"  and {text.counted(len(ranked) - len(shown), 'more site')}; --top lists more")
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
