"""Writes what a subcommand has made to a file, or to stdout."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import CommandError


def write_output(text: str, path: str, inputs: Sequence[str] = ()) -> None:
    """`-` is stdout. It never writes over one of the `inputs`."""
    content = text.encode(errors="backslashreplace")
    try:
        if path == "-":
            sys.stdout.buffer.write(content)
            sys.stdout.flush()
            return
        if os.path.exists(path) and any(
            os.path.exists(each) and os.path.samefile(each, path) for each in inputs
        ):
            raise CommandError(
                f"{path} is one of the input reports, so it won't be overwritten; name another "
                "file for -o"
            )
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content)
    except OSError as error:
        raise CommandError(f"can't write {path}: {error.strerror}") from None
