"""Opens a file that may be compressed, and text that may be saved in one of Windows's encodings."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import json
import lzma
import sys
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from ..errors import CommandError


@contextlib.contextmanager
def open_unpacked(path: str) -> Iterator[io.BufferedReader]:
    """`-` is stdin. A file that turns out unreadable, at any point, gives a `CommandError`."""
    try:
        with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
            yield _unpacked(file, path)
    except OSError as error:
        raise CommandError(f"can't read {path}: {error.strerror or error}") from None
    except (EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
        raise CommandError(f"can't read {path}: it is damaged or cut short ({error})") from None
    except MemoryError:
        raise CommandError(f"can't read {path}: this host has too little memory for it") from None


def as_text(content: io.BufferedReader) -> io.TextIOWrapper:
    return io.TextIOWrapper(content, json.detect_encoding(content.peek(4)), errors="replace")


def _unpacked(file: Any, path: str) -> Any:
    """Goes by the first bytes, since names are often wrong."""
    start = file.peek(6)
    for magic, unpack in (b"\x1f\x8b", gzip.open), (b"\xfd7zXZ", lzma.open), (b"BZh", bz2.open):
        if start.startswith(magic):
            return unpack(file)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        raise CommandError(f"can't read {path}: unpack it with zstd first")
    if start.startswith(b"PK\x03\x04"):
        try:
            return _only_member(
                zipfile.ZipFile(file if file.seekable() else io.BytesIO(file.read())), path
            )
        except RuntimeError as error:  # It is encrypted, or packed in a way that Python lacks.
            raise CommandError(f"can't read {path}: unpack it first ({error})") from None
        except (ValueError, OverflowError) as error:  # A name isn't UTF-8, or an offset is wild.
            raise zipfile.BadZipFile(error) from None
    return file


def _only_member(archive: zipfile.ZipFile, path: str) -> Any:
    names = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in names if not name.startswith("__MACOSX/")]
    if {"[Content_Types].xml", "mimetype"} & set(names):
        raise CommandError(f"can't read {path}: it is a workbook; save it as CSV")
    if len(names) != 1:
        raise CommandError(
            f"can't read {path}: it holds {len(names)} files; unpack the one to read"
        )
    return archive.open(names[0])
