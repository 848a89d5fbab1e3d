"""Call sites as the program's author knows them: by name, and without the frames of others."""

from __future__ import annotations

import argparse
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ..model.report import Held, Layer, Report, SiteTable, summed
from ..model.stacks import Stack, once_for_each_stack, python_frames_of
from ..text import counted
from . import folding, roles
from .symbols import Place, Symbols, python_place

# Innermost first. It is empty for the sites that a report has folded into one.
Site = tuple[Place, ...]
OTHER_SITES = "(other sites)"
ONLY_THE_RUNTIME = Place(
    "(the CUDA runtime: raise SPILLWAY_STACKS to see its caller)", "", is_label=True
)
NO_RANGE = Place("(outside any range)", "", is_label=True)


def add_naming_options(parser: argparse.ArgumentParser) -> None:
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
        help="Look in this folder first for the program and its libraries. You can repeat this "
        "option.",
    )
    parser.add_argument(
        "--all-frames",
        action="store_true",
        help="Keep the frames of libraries and wrappers, and give each stack its own row.",
    )


def name_of(site: Site) -> str:
    """The innermost place alone may be a helper that many sites share."""
    return ", called from ".join(map(str, site[:2])) or OTHER_SITES


def _stacks_in(report: Report) -> list[Stack]:
    stacks = [event.stack for event in report.events]
    for layer in report.layers():
        stacks += layer.sites.stacks
        stacks += (each.stack for each in layer.history.stacks)
    for device in report.devices:
        stacks += (stack for stack, _ in (device.traffic.sites if device.traffic else []))
    return stacks


def _line_of(site: Site) -> object:
    """One line may have several functions, such as those made from a template."""
    return (site[0].file, site[0].line) if site and site[0].line else site[:1]


class Sites:
    """Names the stacks of some reports, and groups them in one of four ways."""

    def __init__(self, reports: Sequence[Report], options: argparse.Namespace) -> None:
        # The reader shares equal stacks, and a stack's id is much quicker to hash than its frames.
        listed = [*itertools.chain.from_iterable(map(_stacks_in, reports))]
        stacks = dict(zip(map(id, listed), listed))
        self._keeps_all: bool = options.all_frames
        parts = {key: roles.llama_part_of(stack) for key, stack in stacks.items()}
        if not self._keeps_all:
            stacks = {key: folding.frames_to_name(stack) for key, stack in stacks.items()}
        frames = (frame for stack in stacks.values() for frame in stack)
        self._symbols = Symbols(frames, options.binaries)
        self._code = {key: self._code_of(stack) for key, stack in stacks.items()}
        self._ranges = {key: self._places(stack, of_ranges=True) for key, stack in stacks.items()}
        self._rows: dict[object, Site] = {}
        if not self._keeps_all:
            self._fold_shared_helpers()
            for key in filter(parts.get, parts):
                label = Place(f"(llama.cpp's {parts[key]})", "", is_label=True)
                self._code[key] = (label, *self._code[key])
            self._merge_lines()

    def by_stack(self, stack: Stack) -> Site:
        return self._code[id(stack)]

    def by_line(self, stack: Stack) -> Site:
        """The same for all stacks that start at one line, with the callers that they share."""
        site = self.by_stack(stack)
        return self._rows.get(_line_of(site), site)

    def at_model_call(self, stack: Stack) -> Site:
        """The part of its site from the outermost call of a model on. Empty if it is in none."""
        callers = {(frame.module, frame.offset) for frame in roles.model_call_of(stack)}
        return tuple(each for each in self.by_stack(stack) if (each.file, each.line) in callers)

    def beneath(self, stack: Stack) -> Site:
        """The Python frames of a library that runs the whole loop for one line of the user's."""
        frames = () if self._keeps_all else folding.library_frames_beneath(stack)
        return tuple(map(python_place, frames))

    def with_library_frames(self, stack: Stack) -> Site:
        """As `by_path`, with the Python frames of libraries too."""
        python = python_frames_of(stack)
        if self._keeps_all or not python:
            return self.by_path(stack)
        labels = [each for each in self.by_stack(stack) if each.is_label]
        return (*map(python_place, python), *labels, *self._ranges[id(stack)])

    def by_range(self, stack: Stack) -> Site:
        return self._ranges[id(stack)] or (NO_RANGE,)

    def by_path(self, stack: Stack) -> Site:
        """Its code, inside its ranges."""
        return self.by_stack(stack) + self._ranges[id(stack)]

    def held(
        self, layers: Iterable[Layer], by: Callable[[Stack], Site] | None = None
    ) -> dict[Site, Held]:
        """By line, unless `by` is another of the four."""
        site_of = once_for_each_stack(by or self.by_line)
        alike: defaultdict[tuple[int, ...], list[SiteTable]] = defaultdict(list)
        for layer in layers:  # A job's ranks often list the same stacks in the same order.
            alike[tuple(map(id, layer.sites.stacks))].append(layer.sites)
        by_site: defaultdict[Site, list[tuple[int, ...]]] = defaultdict(list)
        for table in map(SiteTable.sum_of, alike.values()):
            for stack, row in zip(table.stacks, table.rows()):
                by_site[site_of(stack)].append(row)
        return {site: summed(parts, Held) for site, parts in by_site.items()}

    def notes(self, shown: Iterable[Site]) -> list[str]:
        """Why some of these places have no line. That is no matter in somebody else's library."""
        modules = {
            place.module
            for site in shown
            if self._keeps_all or not (site and site[0].is_label)  # A label says all that matters.
            for place in site
            if not place.line and (self._keeps_all or folding.may_be_the_users(place.module))
        }
        return [note for module, note in self._symbols.notes.items() if module in modules]

    def _places(self, stack: Stack, of_ranges: bool) -> Site:
        frames = (frame for frame in stack if (frame.kind == "range") == of_ranges)
        return tuple(place for frame in frames for place in self._symbols.places[frame])

    def _code_of(self, stack: Stack) -> Site:
        places = self._places(stack, of_ranges=False)
        if self._keeps_all or not places:
            return places
        visible = folding.without_the_runtime(list(places))
        return tuple(folding.own_places(visible)) or (ONLY_THE_RUNTIME,)

    def _fold_shared_helpers(self) -> None:
        """A native function that allocates for three others is a wrapper, whatever its name."""
        callers: defaultdict[Place, set[object]] = defaultdict(set)
        for site in self._code.values():
            if len(site) > 1 and site[0].module:
                callers[site[0]].add(site[1].function or site[1])
        for key, site in self._code.items():
            if len(site) > 1 and len(callers.get(site[0], ())) >= 3:
                self._code[key] = site[1:]

    def _merge_lines(self) -> None:
        groups: defaultdict[object, set[Site]] = defaultdict(set)
        for site in self._code.values():
            groups[_line_of(site)].add(site)
        for line, sites in groups.items():
            row = list(min(sites)[:1])
            for places in zip(*(site[1:] for site in sites)):
                if len(callers := sorted(set(places))) > 1:
                    others = f"{callers[0]} and {counted(len(callers) - 1, 'other caller')}"
                    row.append(Place(others, "", is_label=True))
                    break
                row += callers
            self._rows[line] = tuple(row)
