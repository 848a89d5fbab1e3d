"""Steers the copy of the library that has controls.cpp in it. A test runs its program with
`**CONTROLLED`, and no background work then happens until the program calls `pass_time`."""

import ctypes
from ctypes import c_int, c_size_t, c_uint64

from harness import PROGRAMS

CONTROLLED = {"LD_PRELOAD": PROGRAMS / "controlled" / "libspillway.so"}
PLACES = ["device", "host", "on the way to the device", "on the way to the host"]


def pass_time(seconds):
    """Returns once the device threads have done all that falls due in that time."""
    ctypes.CDLL(None).controls_advance(round(1000 * seconds))


def set_limit(size, device=0):
    """Returns how many bytes the process still holds beyond the limit."""
    call = ctypes.CDLL(None).controls_set_limit
    call.restype = c_size_t
    return call(device, c_size_t(size))


def granule_places(device=0):
    """Where the library's maps say that each movable granule lies, by its address."""
    places = {}

    @ctypes.CFUNCTYPE(None, c_uint64, c_int)
    def visit(address, place):
        places[address] = PLACES[place]

    ctypes.CDLL(None).controls_visit_granules(device, visit)
    return places
