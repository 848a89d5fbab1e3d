"""Fills whole blocks with bytes that differ between blocks and along each, and checks them.

It copies a piece at a time, because a large new buffer costs more in page faults than its copy.
"""

import random
from typing import NamedTuple

PERIOD = 4099  # A prime, so that the bytes don't repeat from page to page.
PIECE = 256 * PERIOD


class Filled(NamedTuple):
    address: int
    size: int
    piece: bytes


def content_of(seed, size):
    return (random.Random(seed).randbytes(PERIOD) * (size // PERIOD + 1))[:size]


def fill(cuda, address, size):
    piece = content_of(address, min(size, PIECE))
    for offset in range(0, size, PIECE):
        cuda.write(address + offset, piece[: size - offset])
    return Filled(address, size, piece)


def assert_intact(cuda, *blocks):
    for address, size, piece in blocks:
        for offset in range(0, size, PIECE):
            expected = piece[: size - offset]
            assert cuda.read(address + offset, len(expected)) == expected
