"""Blocks that are shared with other processes."""

import os
import signal
from ctypes import byref
from pathlib import Path

import pytest

from driver import INVALID_VALUE, NOT_SUPPORTED, IpcHandle
from harness import EXPORTABLE, SETUPS, TIERS, MiB, play
from test_simulator import importer


def import_all(cuda, blocks):
    opened = [cuda.open_handle(handle) for handle, _, _ in blocks]
    assert [cuda.open_handle(handle) for handle, _, _ in blocks] == opened
    assert len({cuda.attribute(base, "buffer_id") for base in opened}) == len(opened)
    for base in opened:
        cuda.call("cuIpcCloseMemHandle", base)
    for base, (_, size, content) in zip(opened, blocks):
        start, length = cuda.address_range(base + size - 1)
        assert start == base and length >= size
        assert cuda.read(base, len(content)) == content
        cuda.write(base + size - 4, b"back")
        cuda.call("cuCtxSynchronize")
        cuda.call("cuIpcCloseMemHandle", base)
    assert cuda.result("cuIpcCloseMemHandle", opened[0]) != 0


def export_neighbours(cuda, options):
    sizes = [1000, 1000, 5000, 3 * MiB, 3 * MiB, 20 * MiB]
    pointers, blocks = [cuda.allocate(size) for size in sizes], []
    for index, (pointer, size) in enumerate(zip(pointers, sizes)):
        content = f"block {index}".encode()
        cuda.write(pointer, content)
        # As NCCL and UCX do, the offset comes from the address range.
        assert cuda.address_range(pointer + 9)[0] == pointer
        blocks.append((cuda.export(pointer + 9), size, content))
        assert cuda.export(pointer) == blocks[-1][0]
    cuda.call("cuCtxSynchronize")
    play(import_all, Path.cwd(), blocks, **options)
    for pointer, size in zip(pointers, sizes):
        assert cuda.read(pointer + size - 4, 4) == b"back"


@pytest.mark.any_driver
@pytest.mark.parametrize("setup", EXPORTABLE)
def test_each_block_is_read_and_written_in_another_process(setup, tmp_path):
    options = {"preload": setup != "alone"}
    lines = play(export_neighbours, tmp_path, options, **SETUPS[setup]).stderr.splitlines()
    shares_pages = setup not in ("alone", "exclusive", "off", "persistent")
    assert ["needs Spillway too" in line for line in lines] == [True] * shares_pages


def import_a_slice(cuda, first, second):
    page, base = cuda.open_handle(first), cuda.open_handle(second)
    assert cuda.address_range(base + 5) == (base, 700)
    assert cuda.attributes(base + 5, "start", "size") == [base, 700]
    cuda.call("cuIpcCloseMemHandle", page)
    assert cuda.result("cuIpcCloseMemHandle", page) == INVALID_VALUE
    assert cuda.read(base, 4) == b"mine"
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    cuda.use_device(0)
    assert cuda.attributes(base, "size") == [0]


def export_two_slices(cuda):
    first, second = cuda.allocate(100), cuda.allocate(700)
    cuda.write(second, b"mine")
    cuda.call("cuCtxSynchronize")
    play(import_a_slice, Path.cwd(), cuda.export(first), cuda.export(second))


@pytest.mark.any_driver
def test_an_imported_slice_has_its_own_range_and_its_own_references(tmp_path):
    play(export_two_slices, tmp_path)


def fail_to_import(cuda, handle):
    assert cuda.try_open_handle(handle) != 0 and cuda.try_open_handle(handle) != 0


def export_to_a_stranger(cuda):
    """Its real handle would show the importer a small block's neighbours, so it gets none."""
    for pointer in cuda.allocate(100), cuda.allocate(100):
        play(fail_to_import, Path.cwd(), cuda.export(pointer), preload=False)

    handles = set()
    for content in b"one", b"two":
        pointer = cuda.allocate(3 * MiB)
        cuda.write(pointer, content)
        cuda.call("cuCtxSynchronize")
        handles.add(handle := cuda.export(pointer))
        play(importer, Path.cwd(), handle, content, preload=False)
        cuda.free(pointer)
    assert len(handles) == 2


@pytest.mark.any_driver
def test_an_importer_without_spillway_gets_the_right_bytes_or_an_error(tmp_path):
    play(export_to_a_stranger, tmp_path)


def export_twice(cuda):
    handles = []
    for content in b"one", b"two":
        pointer = cuda.allocate(100)
        cuda.write(pointer, content)
        cuda.call("cuCtxSynchronize")
        handles.append(cuda.export(pointer))
        play(importer, Path.cwd(), handles[-1], content, preload=False)
        cuda.free(pointer)
    assert handles[0] != handles[1]


@pytest.mark.any_driver
def test_exclusive_blocks_are_exported_each_with_a_new_handle(tmp_path):
    play(export_twice, tmp_path, pool="exclusive")


def assert_record_is_missing(handle, folder):
    (line,) = play(fail_to_import, folder, handle).stderr.splitlines()
    assert "cuIpcOpenMemHandle" in line and "SPILLWAY_POOL=exclusive" in line


def segments_of(pid):
    """The permissions of each segment of shared memory that the process made."""
    rows = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    return [int(row[2], 8) & 0o777 for row in rows if int(row[4]) == pid]


def withdraw_records(cuda):
    cuda.allocate(100)
    for end in [
        cuda.free,
        lambda pointer: cuda.call("cuMemFreeAsync", pointer, None),
        lambda _: cuda.call("cuDevicePrimaryCtxReset_v2", 0),
    ]:
        pointer = cuda.allocate(100)
        handle = cuda.export(pointer)
        end(pointer)
        cuda.use_device(0)
        cuda.export(cuda.allocate(100))  # It may take the record's place.
        assert_record_is_missing(handle, Path.cwd())


def test_the_handle_of_a_block_that_has_gone_opens_nothing(tmp_path):
    play(withdraw_records, tmp_path)


def export_many_and_die(cuda):
    pointers = [cuda.allocate(100) for _ in range(5000)]
    handles = [cuda.export(pointer) for pointer in pointers]
    assert len(set(handles)) == len(handles) and segments_of(os.getpid()) == [0o600] * 2
    cuda.write(pointers[-1], b"last")
    play(importer, Path.cwd(), handles[-1], b"last")
    for damaged in 0, 48, 56:  # in the mark, the slot and the key
        handle = bytearray(handles[-1])
        handle[damaged] ^= 0x55
        assert cuda.try_open_handle(bytes(handle)) == INVALID_VALUE
    print(os.getpid(), handles[-1].hex(), flush=True)
    signal.raise_signal(signal.SIGKILL)


def test_records_are_private_and_go_with_their_process(tmp_path):
    pid, handle = play(export_many_and_die, tmp_path, status=-signal.SIGKILL).stdout.split()
    assert segments_of(int(pid)) == []
    assert_record_is_missing(bytes.fromhex(handle), tmp_path)


def export_is_refused(cuda):
    for pointer in cuda.allocate(100), cuda.allocate(3 * MiB):
        assert cuda.result("cuIpcGetMemHandle", byref(IpcHandle()), pointer) == NOT_SUPPORTED


@pytest.mark.any_driver
@pytest.mark.parametrize("tier", TIERS)
def test_spilled_memory_is_refused_with_a_remedy(tier, tmp_path):
    lines = play(export_is_refused, tmp_path, **SETUPS[tier]).stderr.splitlines()
    (line,) = (line for line in lines if "cuIpcGetMemHandle" in line)
    assert "SPILLWAY_SPILL=off" in line
