"""The IPython extension: `%load_ext spillway` switches Spillway on, and adds `%spillway`."""

from __future__ import annotations

import argparse
import ctypes
import sys
from typing import Any

from . import program
from .analysis.sites import Sites
from .analysis.verdict import judge
from .cells import name_cells
from .enabling import NotEnabled, switch_on
from .model.report import Holder
from .readers.report_file import report_of
from .readers.report_json import Record
from .render.cell import CellOutput

# Running a notebook again to get its stacks would be costly, and its verdict appears in a cell.
DEFAULTS = {"stacks": 32, "report": "off"}


def load(shell: Any) -> None:
    def spillway(line: str) -> None:
        """Says why the notebook needed its GPU memory, and lists the variables that keep it."""
        if line.strip():
            print("%spillway takes no arguments.", file=sys.stderr)
        else:
            shell.display_pub.publish(_look(why_off).bundle())

    def hint_once(_result: Any) -> None:
        if program.call("spillway_internal_has_run_short", ctypes.c_bool):
            shell.events.unregister("post_run_cell", hint_once)
            print("spillway: the GPU has run short of memory; %spillway says why", file=sys.stderr)

    why_off = ""
    try:
        switch_on({}, DEFAULTS)
    except NotEnabled as why:
        print(f"spillway: {(why_off := str(why))}", file=sys.stderr)
    else:
        name_cells(shell)
        shell.events.register("post_run_cell", hint_once)
    shell.register_magic_function(spillway, "line")


def _look(why_off: str) -> CellOutput:
    """The verdict rests on the holders from when the device ran short, and the table on today's."""
    output, fields = CellOutput(), program.report()
    holders = [Holder(**each) for each in program.holders()]
    if fields is None or not fields["devices"]:
        output.add_sentence(why_off or "Spillway is on, and the notebook hasn't used the GPU yet.")
        output.add_holders(holders)
        return output
    report = report_of(Record(fields, "this notebook"), "this notebook", pictures=True)
    sites = Sites([report], argparse.Namespace(all_frames=False, binaries=[]))
    judgement = judge(report)
    output.add_verdict(judgement, sites)
    output.add_holders(holders)
    output.add_sites(judgement, sites)
    output.add_timeline(judgement.verdict)
    return output
