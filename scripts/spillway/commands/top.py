"""`spillway top`: a live table of the user's processes under Spillway."""

from __future__ import annotations

import argparse
import shutil
import sys
import time
from collections.abc import Sequence

from ..errors import CommandError
from ..readers import live
from ..readers.live import LiveDevice, LiveProcess
from ..render import as_json, terminal
from ..text import printable, size

COLUMNS = [
    "PID",
    "Rank",
    "GPU",
    "State",
    "In use",
    "Tensors",
    "Cache",
    "Peak",
    "Reserved",
    "Spilled",
    "Yielded",
    "Limit",
    "Req/s",
    "History",
]
# A narrow terminal loses them in this order. They are also left out if no row has them.
SPARE_COLUMNS = [
    *("Rank", "Limit", "Reserved", "Req/s", "History", "Cache", "Peak"),
    *("Yielded", "Tensors", "State", "GPU"),
]
SHORTEST_COMMAND = 12
SECONDS_OF_HISTORY = 12
NOBODY = "No process of yours is using CUDA under Spillway."

HOME, CLEAR_LINE, CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"
OWN_SCREEN, SHELLS_SCREEN = "\x1b[?1049h", "\x1b[?1049l"


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="spillway top",
        description="Watch your processes that run under Spillway, until Ctrl-C.",
    )
    parser.add_argument(
        "pids", type=terminal.positive, nargs="*", metavar="PID", help="Show only these processes."
    )
    parser.add_argument("--once", action="store_true", help="Print the table once and exit.")
    terminal.add_json_option(parser)
    options = parser.parse_args(arguments)
    if options.json and not options.once:
        parser.error("--json prints one document, so it needs --once")
    if options.once:
        _print_once(options.pids, options.json)
    elif sys.stdout.isatty():
        _fill_the_screen(options.pids)
    else:
        while True:
            print(*_lines(live.running(options.pids)), sep="\n", end="\n\n", flush=True)
            time.sleep(1)


def _print_once(pids: list[int], wants_json: bool) -> None:
    processes = live.running(pids)
    if wants_json:
        described = [
            each._asdict() | {"devices": [device._asdict() for device in each.devices]}
            for each in processes
        ]
        as_json.print_document({"processes": described})
    elif processes or not pids:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        print(*_lines(processes, width), sep="\n")
    if unseen := sorted(set(pids) - {each.pid for each in processes}):
        raise CommandError(*map(live.why_unseen, unseen))


def _fill_the_screen(pids: list[int]) -> None:
    print(OWN_SCREEN, end="")
    try:
        while True:
            width, height = shutil.get_terminal_size()
            lines = _lines(live.running(pids), width - 1)
            if len(lines) > height > 1:
                lines[height - 1 :] = [f"and {len(lines) - height + 1} more"]
            print(HOME + f"{CLEAR_LINE}\n".join(lines) + CLEAR_BELOW, end="", flush=True)
            time.sleep(0.5)
    finally:
        print(SHELLS_SCREEN, end="", flush=True)


def _lines(processes: Sequence[LiveProcess], width: int | None = None) -> list[str]:
    """What has spilled most comes first. A figure is left out whole, and never cut."""
    from rich.cells import set_cell_size

    pairs: list[tuple[LiveProcess, LiveDevice | None]] = []
    for process in processes:
        pairs += [(process, device) for device in process.devices] or [(process, None)]
    pairs.sort(
        key=lambda pair: (-pair[1].bytes_spilled, -pair[1].bytes_in_use) if pair[1] else (0, 0)
    )
    if not pairs:
        return [NOBODY]
    rows = [dict(zip(COLUMNS, COLUMNS)), *(_cells(*pair) for pair in pairs)]
    widths = {name: max(len(row.get(name, "")) for row in rows) for name in COLUMNS}
    for name in SPARE_COLUMNS:
        if not any(row.get(name) for row in rows[1:]):
            del widths[name]
    for name in SPARE_COLUMNS:
        if width and sum(widths.values()) + 2 * len(widths) + SHORTEST_COMMAND > width:
            widths.pop(name, None)
    lines = []
    for row, command in zip(rows, ["Command", *(process.command for process, _ in pairs)]):
        figures = "".join(
            f"{row.get(name, ''):>{its_width}}  " for name, its_width in widths.items()
        )
        command = printable(command)
        command = set_cell_size(command, max(width - len(figures), 0)) if width else command
        lines.append((figures + command).rstrip())
    return lines


def _cells(process: LiveProcess, device: LiveDevice | None) -> dict[str, str]:
    cells = {"PID": str(process.pid), "Rank": "" if process.rank is None else str(process.rank)}
    return cells | (
        {
            "GPU": str(device.ordinal),
            "State": {True: "busy", False: "idle", None: ""}[device.busy],
            "In use": size(device.bytes_in_use),
            "Tensors": _size_if_known(device.bytes_tensors),
            "Cache": _size_if_known(device.bytes_tensor_cache),
            "Yielded": _size_if_known(device.bytes_yielded or None),
            "Peak": size(device.bytes_in_use_peak),
            "Reserved": size(device.bytes_reserved),
            "Spilled": size(device.bytes_spilled),
            "Limit": size(device.bytes_limit),
            "Req/s": f"{device.requests_per_second:,.0f}",
            "History": _bars(device.history[-SECONDS_OF_HISTORY:], device.bytes_in_use_peak),
        }
        if device
        else {}
    )


def _size_if_known(count: int | None) -> str:
    return "" if count is None else size(count)


def _bars(history: list[int], peak: int) -> str:
    """One for each second, as a share of the peak."""
    levels = "▁▂▃▄▅▆▇█" if sys.stdout.encoding.lower().startswith("utf") else "_.-=+*#@"
    return "".join(
        levels[min(each * len(levels) // max(peak, 1), len(levels) - 1)] for each in history
    )
