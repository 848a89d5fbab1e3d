"""Whether a process may export decides its memory in the headroom, and which blocks share pages."""

import ctypes
import shutil
from ctypes import byref, c_uint64, c_void_p
from pathlib import Path

import pytest

from callers import COMMUNICATION, PYTORCH, Caller
from driver import OUT_OF_MEMORY, ArrayShape, device_report
from harness import PROGRAMS, MiB, play, reasons_in, warnings_in
from test_simulator import importer

EXPORT = "cuIpcGetMemHandle"
EVERY_CALL = ["cuInit", EXPORT, "cuSurfObjectGetResourceDesc"]


def look_up_from(cuda, library, names):
    caller = Caller(cuda, library).library
    for name in names:
        answer, version = byref(c_uint64()), c_void_p(12000)
        caller.call_from_here(cuda.library.cuGetProcAddress, name.encode(), answer, version)


def load_an_importing_library(name):
    ctypes.CDLL(shutil.copy(PROGRAMS / "libexporter.so", Path.cwd() / name))


EVIDENCE = {
    "none": lambda cuda: None,
    "the shared runtime looks up every call": lambda cuda: look_up_from(
        cuda, "libcudart.so.13", EVERY_CALL
    ),
    "the shared runtime imports it": lambda cuda: load_an_importing_library("libcudart.so.13"),
    "a static runtime": lambda cuda: look_up_from(cuda, "libother.so", EVERY_CALL),
    "an import": lambda cuda: load_an_importing_library("libother.so"),
    "cuGetProcAddress": lambda cuda: look_up_from(cuda, "libother.so", [EXPORT]),
    "dlsym": lambda cuda: getattr(cuda.library, EXPORT),
}

# Whether a small and a large request get movable memory in the headroom, and blocks share a page.
CANNOT_EXPORT, UNKNOWN, MAY_EXPORT = (True, True, True), (True, False, True), (False, False, False)


def observe(cuda, evidence):
    cuda.free(cuda.allocate(100))  # The evidence may come after the first request.
    EVIDENCE[evidence](cuda)

    def is_movable(size):
        filler = cuda.make("cuMemAllocAsync", 2048 * MiB - size - 4 * MiB, None)
        block = cuda.allocate(size)
        answer = bool(cuda.attribute(block, "managed"))
        assert cuda.bytes_on_host(block, size) == 0
        cuda.free(block)
        cuda.free(filler)
        return answer

    blocks = [cuda.allocate(3 * MiB) for _ in range(4)]
    share_pages = device_report()["pools"]["exclusive"]["pages"] == 0
    for block in blocks:
        cuda.free(block)
    ctypes.CDLL(None).spillway_trim()
    print((is_movable(4 * MiB), is_movable(400 * MiB), share_pages))


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        ("none", CANNOT_EXPORT),
        ("the shared runtime looks up every call", CANNOT_EXPORT),
        ("the shared runtime imports it", CANNOT_EXPORT),
        ("a static runtime", UNKNOWN),
        ("an import", MAY_EXPORT),
        ("cuGetProcAddress", MAY_EXPORT),
        ("dlsym", MAY_EXPORT),
    ],
)
def test_each_kind_of_process_gets_its_kind_of_memory(evidence, expected, tmp_path):
    done = play(observe, tmp_path, evidence, mib=2048)
    assert (done.stdout.strip(), done.stderr) == (str(expected), "")


def export_four_blocks(cuda):
    load_an_importing_library("libother.so")
    for number, block in enumerate([cuda.allocate(3 * MiB) for _ in range(4)]):
        cuda.write(block, b"block %d" % number)
        cuda.call("cuCtxSynchronize")
        play(importer, Path.cwd(), cuda.export(block), b"block %d" % number, preload=False)


def test_an_exporters_large_blocks_all_open_without_spillway(tmp_path):
    assert play(export_four_blocks, tmp_path).stderr == ""


def export_from_the_last_granules(cuda):
    load_an_importing_library("libother.so")
    pytorch = Caller(cuda, PYTORCH)
    assert pytorch.refusals_of(1018 * MiB) == 0
    cuda.export(large := pytorch.answer.value)
    cuda.export(cuda.allocate(2 * MiB))
    assert not cuda.attribute(large, "managed")


def test_an_exporter_can_export_what_it_gets_in_the_headroom(tmp_path):
    assert play(export_from_the_last_granules, tmp_path).stderr == ""


def fill_an_exporters_headroom_from_a_cache(cuda):
    load_an_importing_library("libother.so")
    pytorch = Caller(cuda, PYTORCH)
    for size in 1020 * MiB, 2 * MiB, 2 * MiB:
        assert pytorch.refusals_of(size) == 0
    cuda.make("cuModuleLoadData", b"image")


def test_a_frameworks_small_requests_leave_room_for_a_module(tmp_path):
    assert play(fill_an_exporters_headroom_from_a_cache, tmp_path).stderr == ""


def ask_for_what_cannot_spill(cuda, kind):
    block = cuda.allocate(1020 * MiB)
    cuda.write(block + 1020 * MiB - 4, b"kept")
    if kind == "array":
        cuda.make("cuArray3DCreate_v2", byref(ArrayShape(100 * MiB // 4, 0, 0, 0x20, 1, 0)))
    elif kind == "handle":
        cuda.create(100 * MiB)
    else:
        assert Caller(cuda, COMMUNICATION[0]).refusals_of(100 * MiB) == 0
    assert 96 * MiB <= cuda.bytes_on_host(block, 1020 * MiB) == device_report()["bytes_spilled"]
    assert cuda.read(block + 1020 * MiB - 4, 4) == b"kept"


@pytest.mark.parametrize("kind", ["array", "handle", "communication"])
def test_movable_memory_makes_way_for_a_request_that_cannot_spill(kind, tmp_path):
    features = "sam,managed,host-handles-refused"
    (line,) = warnings_in(play(ask_for_what_cannot_spill, tmp_path, kind, features=features))
    assert "of other memory spills to the host, to make room for a request for 100.0 MiB" in line
    assert reasons_in(tmp_path) == ["exit", "spill"]


def ask_for_more_than_the_device(cuda):
    block = cuda.allocate(1020 * MiB)
    shape = byref(ArrayShape(1100 * MiB // 4, 0, 0, 0x20, 1, 0))
    assert cuda.result("cuArray3DCreate_v2", byref(c_uint64()), shape) == OUT_OF_MEMORY
    assert cuda.bytes_on_host(block, 1020 * MiB) == 0


def test_nothing_moves_for_a_request_that_would_still_not_fit(tmp_path):
    play(ask_for_more_than_the_device, tmp_path)
