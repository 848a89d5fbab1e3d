"""Handles of `cuMemCreate` on the host, and split between the device and the host."""

import os
from ctypes import byref, c_int, c_uint64

import pytest

from callers import COMMUNICATION, PYTORCH, Caller
from driver import (
    FABRIC,
    INVALID_VALUE,
    NOT_SUPPORTED,
    ON_DEVICE,
    OUT_OF_MEMORY,
    POSIX_FD,
    ArrayShape,
    device_report,
)
from harness import MiB, exit_report, play, warnings_in

SIZE = 16 * MiB
NOT_PERMITTED = 800
PLACES = {"device": "1G", "split": "6M", "host": "0"}


def spilled():
    return device_report()["bytes_spilled"]


def assert_nothing_is_left(cuda):
    assert spilled() == device_report()["bytes_in_use"] == 0
    assert cuda.figure("used") == cuda.figure("allocations") == cuda.figure("handles") == 0


def use_a_handle_in_every_way(cuda, on_host):
    handle = cuda.create(SIZE, handle_types=POSIX_FD, rdma=True)
    assert spilled() == on_host
    first, second = (cuda.map_physical(handle, SIZE) for _ in range(2))
    content = os.urandom(SIZE)
    cuda.write(first, content)

    properties = (c_int * 8)()
    cuda.call("cuMemGetAllocationPropertiesFromHandle", properties, handle)
    assert properties[:4] == [1, POSIX_FD, ON_DEVICE, 0] and properties[6] == (not on_host) << 8
    for inside in second, second + SIZE - 1:
        assert cuda.address_range(inside) == (second, SIZE)
        names = "type", "device", "device_pointer", "managed", "start", "size"
        assert cuda.attributes(inside, *names) == [2, 0, inside, 0, second, SIZE]
        assert cuda.make("cuMemRetainAllocationHandle", inside) == handle
        cuda.call("cuMemRelease", handle)
    assert cuda.result("cuMemUnmap", first, 6 * MiB) == INVALID_VALUE
    assert cuda.result("cuMemMap", cuda.reserve(SIZE), 6 * MiB, 0, handle, 0) != 0

    cuda.call("cuMemRelease", handle)
    cuda.call("cuMemUnmap", first, SIZE)
    assert cuda.read(second, SIZE) == content
    again = cuda.make("cuMemRetainAllocationHandle", second + SIZE - 1)
    cuda.call("cuMemUnmap", second, SIZE)
    assert cuda.read(cuda.map_physical(again, SIZE, first), SIZE) == content
    assert spilled() == on_host
    cuda.call("cuMemUnmap", first, SIZE)
    cuda.call("cuMemRelease", again)
    assert_nothing_is_left(cuda)


@pytest.mark.parametrize(("place", "on_host"), list(zip(PLACES, [0, 10 * MiB, SIZE])))
def test_a_handle_works_the_same_wherever_it_lies(place, on_host, tmp_path):
    play(use_a_handle_in_every_way, tmp_path, on_host, device_limit=PLACES[place])


def export(cuda, expected):
    handle, descriptor = cuda.create(SIZE, handle_types=POSIX_FD), c_int()
    cuda.write(address := cuda.map_physical(handle, SIZE), b"shared")
    result = cuda.result("cuMemExportToShareableHandle", byref(descriptor), handle, POSIX_FD, 0)
    assert result == expected
    if result == 0:
        imported = cuda.make("cuMemImportFromShareableHandle", descriptor.value, POSIX_FD)
        cuda.call("cuMemUnmap", address, SIZE)
        cuda.call("cuMemRelease", handle)
        assert cuda.read(cuda.map_physical(imported, SIZE, address), 6) == b"shared"
        assert spilled() == SIZE
    else:
        cuda.call("cuMemUnmap", address, SIZE)
        cuda.call("cuMemRelease", handle)
        cuda.create(SIZE, handle_types=POSIX_FD)
        assert spilled() == SIZE  # A program that exports gets no more split handles.


@pytest.mark.parametrize(
    ("place", "features", "result", "words"),
    [
        ("host", "", 0, "spills to host memory (pinned)"),
        ("split", "", NOT_SUPPORTED, "can't take a handle that has partly spilled"),
        ("host", "no-host-export", INVALID_VALUE, "can't export a handle that has spilled"),
    ],
)
def test_an_export_works_or_says_why_not(place, features, result, words, tmp_path):
    done = play(export, tmp_path, result, device_limit=PLACES[place], features=features)
    assert words in warnings_in(done)[-1]


def be_refused(cuda):
    cuda.write(earlier := cuda.map_physical(cuda.create(4 * MiB), 4 * MiB), b"earlier")
    assert cuda.try_create(SIZE) == OUT_OF_MEMORY
    assert cuda.read(earlier, 7) == b"earlier"
    assert (cuda.figure("used"), cuda.figure("handles"), spilled()) == (4 * MiB, 1, 0)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"features": "no-host-handles"}, "doesn't support cuMemCreate in host memory"),
        ({"features": "host-handles-refused"}, "cuMemCreate returned CUDA_ERROR_NOT_SUPPORTED"),
        ({"features": "integrated"}, "nowhere to spill"),
        ({"spill": "off"}, "SPILLWAY_SPILL is off"),
        ({"spill_limit": "2M"}, "SPILLWAY_SPILL_LIMIT"),
    ],
)
def test_where_it_cannot_spill_one_line_says_why(options, why, tmp_path):
    (line,) = warnings_in(play(be_refused, tmp_path, mib=12, **options))
    assert "16.0 MiB by cuMemCreate can't spill" in line and why in line


def meet_a_seam(cuda):
    alone = cuda.map_physical(cuda.create(SIZE), SIZE)
    assert spilled() == SIZE
    cuda.write(alone, bytes(SIZE))
    base = cuda.reserve(2 * SIZE)
    cuda.map_physical(cuda.create(4 * MiB), 4 * MiB, base)
    cuda.map_physical(cuda.create(SIZE), SIZE, base + 4 * MiB)
    cuda.call("cuMemUnmap", base, 4 * MiB + SIZE)


def test_a_driver_that_refuses_a_seam_gets_no_split(tmp_path):
    done = play(meet_a_seam, tmp_path, device_limit="6M", features="no-seams")
    assert "mapped next to a handle on the device" in warnings_in(done)[1]


def create_for(caller, size):
    return caller.result("cuMemCreate", size, caller.cuda.physical_memory(size)[1])


def run_of_handles(pytorch, count):
    """As PyTorch grows an expandable segment. False if it has been refused."""
    cuda, handles = pytorch.cuda, []
    while len(handles) < count and create_for(pytorch, 2 * MiB) == 0:
        handles.append(pytorch.answer.value)
    for handle in handles:
        if len(handles) == count:
            cuda.map_physical(handle, 2 * MiB)
        else:
            cuda.call("cuMemRelease", handle)
    return len(handles) == count


def retry_a_run(cuda, is_served):
    pytorch = Caller(cuda, PYTORCH)
    assert not run_of_handles(pytorch, 20)
    assert spilled() == 0
    assert run_of_handles(pytorch, 20) == is_served
    assert spilled() == 28 * MiB * is_served and device_report()["refusals"] == 2 - is_served


def test_pytorch_is_refused_once_for_a_whole_run(tmp_path):
    (line,) = warnings_in(play(retry_a_run, tmp_path, True, mib=12))
    assert "spills to" in line


def run_once(cuda):
    assert not run_of_handles(Caller(cuda, PYTORCH), 20)


def test_on_an_older_driver_pytorch_is_told_its_own_setting(tmp_path):
    (line,) = warnings_in(play(run_once, tmp_path, mib=12, features="no-host-handles"))
    assert "PYTORCH_CUDA_ALLOC_CONF" in line


def test_pytorch_gets_no_seam_that_the_driver_would_refuse(tmp_path):
    (line,) = warnings_in(play(retry_a_run, tmp_path, False, mib=12, features="managed,no-seams"))
    assert "beside device memory" in line and "expandable_segments" in line


def create_for_communication(cuda):
    assert create_for(Caller(cuda, COMMUNICATION[0]), SIZE) == OUT_OF_MEMORY


def test_a_communication_library_stays_resident(tmp_path):
    assert "communication library" in play(create_for_communication, tmp_path, mib=12).stderr


def create_wrongly(cuda):
    assert cuda.try_create(SIZE + 1) == cuda.try_create(0) == INVALID_VALUE
    assert cuda.try_create(SIZE, handle_types=FABRIC) == NOT_PERMITTED
    assert cuda.try_create(SIZE, device=7) != 0
    assert_nothing_is_left(cuda)


@pytest.mark.parametrize("place", PLACES)
def test_a_wrong_request_gets_the_drivers_error(place, tmp_path):
    assert play(create_wrongly, tmp_path, device_limit=PLACES[place]).stderr == ""


def create_without_a_context(cuda):
    cuda.call("cuCtxSetCurrent", 0)
    address = cuda.map_physical(cuda.create(SIZE), SIZE)
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    cuda.use_device(0)
    cuda.write(address + SIZE - 4, b"last")
    assert cuda.read(address + SIZE - 4, 4) == b"last" and spilled() == SIZE


def test_it_needs_no_context_and_outlives_them(tmp_path):
    play(create_without_a_context, tmp_path, mib=12)


def fill_the_device_exactly(cuda):
    cuda.free(cuda.allocate(100 * MiB))
    cuda.call(
        "cuMemFreeAsync",
        cuda.make("cuMemAllocFromPoolAsync", 20 * MiB, cuda.new_pool(), None),
        None,
    )
    cuda.call("cuCtxSynchronize")
    cuda.create(200 * MiB)
    cuda.create(200 * MiB)


def test_what_fits_once_the_caches_have_gone_stays_on_the_device(tmp_path):
    assert play(fill_the_device_exactly, tmp_path, mib=400).stderr == ""
    assert exit_report(tmp_path)["devices"][0]["bytes_spilled_peak"] == 0


def share_the_limit_with_arrays(cuda):
    shape = ArrayShape(1024, 1024, 0, 0x20, 1, 0)
    array = cuda.make("cuArray3DCreate_v2", byref(shape))
    assert cuda.result("cuArray3DCreate_v2", byref(c_uint64()), byref(shape)) == OUT_OF_MEMORY
    assert cuda.free_bytes() == 2 * MiB
    cuda.create(4 * MiB)
    assert spilled() == 2 * MiB
    cuda.call("cuArrayDestroy", array)
    assert cuda.free_bytes() == 4 * MiB


def test_arrays_count_against_the_limit(tmp_path):
    refusal, _ = warnings_in(play(share_the_limit_with_arrays, tmp_path, device_limit="6M"))
    assert "(textures and surfaces) have to stay on the device" in refusal
