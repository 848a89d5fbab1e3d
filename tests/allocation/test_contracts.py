"""Runs each cell of the manual's table of calls and kinds of memory against the driver alone."""

import ctypes
import json
import re
from ctypes import byref, c_int, c_uint64, create_string_buffer

import pytest

from driver import ILLEGAL_ADDRESS, ON_DEVICE, POSIX_FD, IpcHandle, spillway_report
from harness import ROOT, MiB, play, warnings_in

SIZE = 4 * MiB
RESIDENT = 3


def read_table():
    page = (ROOT / "docs/compatibility.md").read_text()
    lines = re.search(r"^\| Memory \|.*?\n\n", page, re.M | re.S).group().strip().splitlines()
    (_, *calls), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {kind: dict(zip(calls, cells)) for kind, *cells in rows}


TABLE = read_table()
NO_ROOM = {"device_limit": 0}
SHORT = {"device_limit": "2M", "spill": "sam"}

# The settings that make each kind of memory the likeliest to serve, and the pool that reports name.
KINDS = {
    "A page of the pools": ({}, "adaptive"),
    "A gap in a page, on a full device": ({"mib": 1024, "spill": "off"}, "adaptive"),
    "The `mapped` pool": ({"pool": "mapped"}, "mapped"),
    "The `async` pool": ({"pool": "async"}, "async"),
    "Movable memory in the headroom": ({"mib": 1024}, "unpooled"),
    "Movable memory of `--placement use`": ({"placement": "use"}, "adaptive"),
    "The `managed` tier": (NO_ROOM | {"spill": "managed"}, "spill"),
    "The `managed` tier, before CUDA 13.0": (
        NO_ROOM | {"features": "managed,no-managed-pools"},
        "spill",
    ),
    "The `sam` tier": (NO_ROOM | {"spill": "sam"}, "spill"),
    "The `pinned` tier": (NO_ROOM | {"spill": "pinned"}, "spill"),
    "A handle on the host": (NO_ROOM, "host"),
    "A handle that is split": (SHORT, "split"),
}


class Block:
    """One request by the call that a column names. `pointer` is None if it was refused."""

    def __init__(self, cuda, call):
        self.cuda, self.pool, self.handle, answer = cuda, None, None, c_uint64()
        windows = ctypes.CDLL(None)
        is_resident = "resident" in call and hasattr(windows, "spillway_push_mode")
        if is_resident:
            windows.spillway_push_mode(RESIDENT)
        if "cuMemCreate" in call:
            properties = cuda.physical_memory(SIZE, handle_types=POSIX_FD)
            result = cuda.result("cuMemCreate", byref(answer), *properties)
            self.handle = answer.value
        elif "Async" in call:
            self.pool = cuda.new_pool(POSIX_FD if "export" in call else 0)
            result = cuda.result("cuMemAllocFromPoolAsync", byref(answer), SIZE, self.pool, None)
        else:
            result = cuda.result("cuMemAlloc_v2", byref(answer), SIZE)
        if is_resident:
            windows.spillway_pop_mode()
        self.pointer = None if result else answer.value
        if self.handle:
            self.pointer = cuda.map_physical(self.handle, SIZE)

    def is_reached_by_a_peer(self):
        """The grant comes after the request."""
        cuda = self.cuda
        if self.pool:
            cuda.call("cuMemPoolSetAccess", self.pool, (c_int * 3)(ON_DEVICE, 1, 3), 1)
        if self.handle:
            cuda.grant(self.pointer, SIZE, device=1)
        cuda.call("cuCtxSetCurrent", peer := cuda.make("cuCtxCreate_v2", 0, 1))
        if not self.pool and not self.handle:
            cuda.call("cuCtxEnablePeerAccess", cuda.primary, 0)
        result = cuda.try_launch_on(self.pointer) or cuda.result("cuCtxSynchronize")
        cuda.call("cuCtxDestroy_v2", peer)
        cuda.call("cuCtxSetCurrent", cuda.primary)
        return result == 0

    def is_exported(self):
        if self.handle:
            export = "cuMemExportToShareableHandle", byref(c_int()), self.handle, POSIX_FD, 0
            return self.cuda.result(*export) == 0
        return self.cuda.result("cuIpcGetMemHandle", byref(IpcHandle()), self.pointer) == 0

    def outlives_its_context(self):
        cuda, seen = self.cuda, create_string_buffer(4)
        cuda.write(self.pointer, b"mine")
        cuda.call("cuDevicePrimaryCtxReset_v2", 0)
        cuda.use_device(0)
        if cuda.result("cuMemGetAddressRange_v2", None, None, self.pointer) != 0:
            return False
        cuda.call("cuMemcpyDtoH_v2", seen, self.pointer, 4)
        assert seen.raw == b"mine"
        return True


def blocks_in(pool):
    pools = (device["pools"] for device in spillway_report()["devices"])
    return sum(each[pool]["usage"]["number_allocs"] for each in pools if pool in each)


def leave_gaps(cuda):
    """They take two thirds of 1 GiB."""
    for number, block in enumerate([cuda.allocate(SIZE) for _ in range(225)]):
        if number % 4 != 0:
            cuda.free(block)


def prepare(cuda, kind):
    if "gap" in kind:
        leave_gaps(cuda)
        cuda.create(cuda.figure("free"))
    if "headroom" in kind:
        cuda.create(1016 * MiB)


def observe(cuda, kind, call):
    if kind:
        prepare(cuda, kind)
    pool = KINDS[kind][1] if kind else None
    before = blocks_in(pool) if kind else 0
    block = Block(cuda, call)
    seen = {"served": False}
    if block.pointer:
        on_host = cuda.bytes_on_host(block.pointer, SIZE)
        if pool in ("host", "split"):
            seen["served"] = bool(block.handle) and on_host == (
                SIZE if pool == "host" else SIZE // 2
            )
        elif kind:
            is_movable = bool(cuda.attribute(block.pointer, "managed"))
            seen["served"] = blocks_in(pool) > before and (is_movable or "Movable" not in kind)
        seen["on host"] = on_host > 0
        seen["peers"] = block.is_reached_by_a_peer()
        seen["export"] = block.is_exported()
        seen["outlives"] = block.outlives_its_context()
    print(json.dumps(seen))


ALONE = {}


@pytest.mark.parametrize("call", next(iter(TABLE.values())))
@pytest.mark.parametrize("kind", TABLE)
def test_a_block_keeps_the_contract_of_its_call(kind, call, tmp_path):
    if call not in ALONE:
        ALONE[call] = json.loads(
            play(observe, tmp_path, None, call, devices=2, preload=False).stdout
        )
    done = play(observe, tmp_path, kind, call, devices=2, **KINDS[kind][0])
    seen, cell = json.loads(done.stdout), TABLE[kind][call]
    assert seen["served"] == (cell != "Never")
    if "resident" in call or "export" in call:
        assert not seen.get("on host")
    if not seen["served"]:
        return
    loss, line = {
        "Yes": ({}, None),
        "No export": ({"export": False}, "can't (export|take)"),
        "Ends with its context": ({"outlives": False}, "a context has ended"),
    }[cell]
    assert all(ALONE[call][what] for what in loss)
    assert seen == ALONE[call] | {"served": True, "on host": seen["on host"]} | loss
    assert line is None or any(re.search(line, each) for each in warnings_in(done))


def export_a_handle_that_only_gaps_keep_from_fitting(cuda):
    leave_gaps(cuda)
    handle = cuda.create(400 * MiB, handle_types=POSIX_FD)
    cuda.call("cuMemExportToShareableHandle", byref(c_int()), handle, POSIX_FD, 0)


def test_a_handle_that_would_have_fitted_alone_can_be_exported(tmp_path):
    done = play(export_a_handle_that_only_gaps_keep_from_fitting, tmp_path, mib=1024)
    assert "SPILLWAY_POOL=off would have avoided" in done.stderr


def allocate_after_a_fault(cuda, lasts):
    block = cuda.allocate(1000)
    cuda.allocate(1000)
    cuda.fail("cuCtxSynchronize_v2", ILLEGAL_ADDRESS)
    cuda.fail("cuMemAlloc_v2", ILLEGAL_ADDRESS, times=3 if lasts else 0)
    assert cuda.result("cuMemFree_v2", block) == ILLEGAL_ADDRESS
    assert [cuda.try_allocate(1000) for _ in range(4)] == [ILLEGAL_ADDRESS * lasts] * 3 + [0]


@pytest.mark.parametrize("lasts", [True, False], ids=["its own", "another context's"])
def test_a_fault_that_spillway_has_seen_shows_though_the_cache_has_a_block(lasts, tmp_path):
    play(allocate_after_a_fault, tmp_path, lasts)
