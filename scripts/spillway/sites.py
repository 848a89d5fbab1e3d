"""Call sites as the program's author knows them: by name, and without the frames of others."""

from __future__ import annotations

import argparse
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from .report_file import Held, Report, Stack, summed
from .symbols import Place, Symbols

RUNTIME_MODULE = re.compile(r"lib(spillway|cudart|cuda)([-.].*)?")
# A static runtime lies in the program's own file. Its header adds templates of the same names.
RUNTIME_FUNCTION = re.compile(
    r"libcudart_static_\w+|__cudart\d+|(\w+ )?cudart::.*|"
    r"(\w+ )?cudaMalloc(Pitch|3D|(3D|Mipmapped)?Array|Managed|(FromPool)?Async(_ptsz)?)?([<(].*)?"
)
C_LIBRARY = re.compile(r"lib(c|pthread)[-.].*")

# Innermost first. It is empty for the sites that a report has folded into one.
Site = tuple[Place, ...]
OTHER_SITES = "(other sites)"
ONLY_THE_RUNTIME = Place("(the CUDA runtime: a larger SPILLWAY_STACKS reaches its caller)", "")


def add_binaries_option(parser: argparse.ArgumentParser) -> None:
    def folder(name: str) -> Path:
        if not os.path.isdir(name):
            raise argparse.ArgumentTypeError(f"{name!r} is not a folder")
        return Path(name)

    parser.add_argument(
        "--binaries",
        action="append",
        default=[],
        type=folder,
        metavar="FOLDER",
        help="look here first for the program and its libraries; may be repeated",
    )


def describe(place: Place) -> str:
    return place.function if place is ONLY_THE_RUNTIME else str(place)


def name_of(site: Site) -> str:
    """The innermost place alone is often a wrapper that every site shares."""
    return ", called from ".join(map(describe, site[:2])) or OTHER_SITES


class Sites:
    """Names the stacks of some reports. Those that read the same are one site."""

    def __init__(self, reports: Sequence[Report], folders: Sequence[Path]) -> None:
        # The reader shares equal stacks, and a stack's id is much quicker to hash than its frames.
        stacks = {id(stack): stack for report in reports for _, stack, _ in report.sites}
        stacks |= {id(event.stack): event.stack for report in reports for event in report.events}
        self._symbols = Symbols((frame for each in stacks.values() for frame in each), folders)
        self._sites = {key: self._visible(stack) for key, stack in stacks.items()}

    def of_stack(self, stack: Stack) -> Site:
        return self._sites[id(stack)]

    def held(self, reports: Iterable[Report], device: int | None = None) -> dict[Site, Held]:
        by_stack: defaultdict[int, list[Held]] = defaultdict(list)
        for report in reports:
            for its_device, stack, held in report.sites:
                if device in (None, its_device):
                    by_stack[id(stack)].append(held)
        by_site: defaultdict[Site, list[Held]] = defaultdict(list)
        for key, parts in by_stack.items():
            by_site[self._sites[key]] += parts
        return {site: summed(parts, Held) for site, parts in by_site.items()}

    def notes(self, shown: Iterable[Site]) -> list[str]:
        """Why some of these places have no line."""
        modules = {place.module for site in shown for place in site if not place.line}
        return [note for module, note in self._symbols.notes.items() if module in modules]

    def _visible(self, stack: Stack) -> Site:
        places = [place for frame in stack for place in self._symbols.places[frame]]
        visible: list[Place] = []
        for place in places:
            if place.function.startswith("__libc_start_"):
                break
            visible.append(place)
            if _is_the_runtimes(place):
                visible.clear()  # So is all that it calls, named or not.
        while len(visible) > 1 and C_LIBRARY.fullmatch(os.path.basename(visible[-1].module)):
            visible.pop()  # It starts the program and its threads.
        return tuple(visible) if visible or not places else (ONLY_THE_RUNTIME,)


def _is_the_runtimes(place: Place) -> bool:
    return bool(
        RUNTIME_MODULE.fullmatch(os.path.basename(place.module))
        or RUNTIME_FUNCTION.fullmatch(place.function)
    )
