"""Names frames with LLVM's symboliser or binutils, from the very build that ran or not at all."""

from __future__ import annotations

import bisect
import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..model.stacks import Frame
from ..progress import Progress

TOOLS = ["addr2line", "c++filt", "nm", "readelf"]
LABELS = {
    "backward": "(the backward pass)",
    "unrecorded": "(no stack: made before the device first ran short)",
    "no_python": "(no Python frames: the backward pass, or before the history began)",
}


class Place(NamedTuple):
    """A line of source or, failing that, an offset in a module. The function may be unknown."""

    function: str
    module: str
    file: str = ""
    line: int = 0
    offset: int = 0
    is_label: bool = False  # It has only a name, as a range does.
    text: str = ""  # the line's text, if `file` is a notebook's cell

    @property
    def where(self) -> str:
        if self.is_label:
            return ""
        if self.file:
            return f"{self.file}:{self.line}"
        return f"{os.path.basename(self.module) or 'generated code'}+{self.offset:#x}"

    def __str__(self) -> str:
        return " at ".join(filter(None, [self.function, self.where]))


def python_place(frame: Frame) -> Place:
    return Place(frame.symbol, "", frame.module, frame.offset, text=frame.text)


class Symbols:
    """A frame has several places where calls were inlined: the innermost comes first."""

    def __init__(self, frames: Iterable[Frame], folders: Sequence[Path] = ()) -> None:
        self.places: dict[Frame, list[Place]] = {}
        self.notes: dict[str, str] = {}  # for each module, why some of its places have no line
        self._folders = folders
        self._has_tools = all(map(shutil.which, TOOLS))
        by_build: defaultdict[tuple[str, ...], list[Frame]] = defaultdict(list)
        for frame in set(frames):
            if frame.kind == "native":
                by_build[frame.module, frame.build_id, frame.stamp].append(frame)
            elif frame.kind == "python":
                self.places[frame] = [python_place(frame)]
            else:
                label = LABELS.get(frame.kind, f"[{frame.symbol or frame.kind}]")
                self.places[frame] = [Place(label, "", is_label=True)]
        with Progress("naming call sites in binaries") as progress:
            for build in progress.over(sorted(by_build)):
                self._resolve(by_build[build])

    def _resolve(self, frames: list[Frame]) -> None:
        module = frames[0].module
        file = self._find(frames[0]) if module else None
        lines = _lines(file, module, {frame.offset for frame in frames}) if file else {}
        rest = [frame for frame in frames if frame.offset not in lines]
        # For want of debug information addr2line takes the nearest symbol, which may be another's.
        functions = _Functions(file if any(not frame.symbol for frame in rest) else None)
        names = [frame.symbol or functions.around(frame.offset) for frame in rest]
        self.places.update((each, lines[each.offset]) for each in frames if each.offset in lines)
        for frame, name in zip(rest, _demangled(names) if self._has_tools else names):
            self.places[frame] = [Place(name, module, offset=frame.offset)]
        if file and rest:
            lack = "has no line numbers" if all(names) else "is stripped"
            self.notes[module] = f"{module} {lack}; build it with -g, and don't strip it"

    def _find(self, frame: Frame) -> Path | None:
        """The folders come first, as the file that ran may be a stripped copy of theirs."""
        paths = [*(each / Path(frame.module).name for each in self._folders), Path(frame.module)]
        present = [path.absolute() for path in paths if os.path.isfile(path)]
        if not self._has_tools:
            why = "can't be read without binutils, which is not installed"
        elif not frame.build_id and not frame.stamp:
            why = "has no build id, and was replaced while the program ran"
        elif same := next((path for path in present if _is_the_build(path, frame)), None):
            return same
        elif present:
            why = "is not the build that ran; --binaries names a folder that holds that build"
        else:
            why = "is missing; --binaries names a folder that holds it"
        self.notes[frame.module] = f"{frame.module} {why}"
        return None


def _output(*command: str | Path, given: Iterable[str] = ()) -> str:
    """Nothing if it fails. No tool may turn to the network for debug information."""
    done = subprocess.run(
        command,
        input="".join(f"{line}\n" for line in given).encode(),
        env=os.environ | {"LC_ALL": "C", "DEBUGINFOD_URLS": ""},
        capture_output=True,
    )
    return done.stdout.decode(errors="replace") if done.returncode == 0 else ""


def _is_the_build(path: Path, frame: Frame) -> bool:
    if frame.build_id:
        return frame.build_id in re.findall(r"Build ID: (\w+)", _output("readelf", "-n", path))
    return frame.stamp == f"{path.stat().st_size}:{int(path.stat().st_mtime)}"


def _lines(file: Path, module: str, offsets: set[int]) -> dict[int, list[Place]]:
    """For the offsets that the debug information covers.

    An inlined function of internal linkage has no mangled name, and addr2line gives it that of the
    symbol around it. Asked again, it gives the right one, unless the two start at one address.
    """
    llvm = shutil.which("llvm-symbolizer")
    tool = [llvm, "--output-style=GNU"] if llvm else ["addr2line"]
    twice = (hex(offset) for offset in sorted(offsets) for _ in range(2))
    text = _output(*tool, "-a", "-C", "-f", "-i", "-e", file, given=twice)
    _, *pieces = re.split(r"(?m)^0x([0-9a-f]+)\n", text)
    lines = {}
    for address, answer in dict(zip(pieces[::2], pieces[1::2])).items():
        found = re.findall(r"(?m)^(.+)\n(.+):([1-9]\d*)(?: \(discriminator \d+\))?\n", answer)
        if not found or 2 * len(found) != answer.count("\n"):
            continue
        places = [
            Place(_tidy(name), module, os.path.normpath(source), int(line))
            for name, source, line in found
        ]
        if not llvm and len(places) > 1 and _are_alike(places[0].function, places[-1].function):
            places[0] = places[0]._replace(function="")
        lines[int(address, 16)] = places
    return lines


def _are_alike(full: str, maybe_bare: str) -> bool:
    """One name may lack the other's scope and parameters."""
    bare = re.escape(maybe_bare.partition("<")[0])
    return full == maybe_bare or (
        "(" not in maybe_bare.removesuffix("()") and bool(re.search(rf"\b{bare}[<(\[]", full))
    )


def _tidy(function: str) -> str:
    """Each symboliser has its own way to mark a function that the compiler has cloned."""
    return re.sub(r"\(anonymous namespace\)::| \[clone [^]]*\]| \(\.[\w.]+\)$|^\?\?$", "", function)


class _Functions:
    """A file's symbol table."""

    def __init__(self, file: Path | None) -> None:
        table = _output("nm", "-S", "--defined-only", file) if file else ""
        rows = re.findall(r"(?m)^([0-9a-f]+) ([0-9a-f]+) [TtWw] (.+)$", table)
        self._rows = sorted((int(start, 16), int(size, 16), name) for start, size, name in rows)

    def around(self, offset: int) -> str:
        above = bisect.bisect_left(self._rows, (offset + 1,))
        start, size, name = self._rows[above - 1] if above else (0, 0, "")
        return str(name) if offset < start + size else ""


def _demangled(names: list[str]) -> list[str]:
    mangled = [name for name in names if re.fullmatch(r"_Z[\w.$]+", name, re.ASCII)]
    plain = dict(zip(mangled, _output("c++filt", given=mangled).splitlines())) if mangled else {}
    return [_tidy(plain.get(name, name)) for name in names]
