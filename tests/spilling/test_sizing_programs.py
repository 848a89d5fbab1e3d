"""Programs that size themselves: by the device's total, or by running out of memory."""

import threading
from ctypes import byref, c_uint64

import pytest

import spillway
from callers import PYTORCH, Caller
from driver import OUT_OF_MEMORY, device_report
from harness import MiB, exit_report, play, reasons_in, wait_until, warnings_in


def sizes_told(cuda):
    total = c_uint64()
    free = cuda.make("cuMemGetInfo_v2", byref(total))
    assert cuda.make("cuDeviceTotalMem_v2", 0) == total.value
    return free // MiB, total.value // MiB


def print_the_sizes(cuda):
    print(*sizes_told(cuda))


@pytest.mark.parametrize(
    ("options", "told", "warning"),
    [
        ({"oversubscribe": "off"}, 100, None),
        ({"oversubscribe": "100%"}, 100, None),
        ({"oversubscribe": " 150 % "}, 150, None),
        ({"oversubscribe": "0.25g"}, 256, None),
        ({"oversubscribe": "200%", "device_limit": "40%"}, 80, None),
        (
            {"oversubscribe": "300%", "spill_limit": "50M"},
            150,
            "reduced from 300.0 MiB to 150.0 MiB",
        ),
        ({"oversubscribe": "300%", "spill": "off"}, 100, "nothing can spill"),
        ({"oversubscribe": "50%"}, 100, "is ignored"),
        ({"oversubscribe": "1.5"}, 100, "is not valid"),
    ],
)
def test_every_call_tells_the_same_size(options, told, warning, tmp_path):
    done = play(print_the_sizes, tmp_path, mib=100, **options)
    assert done.stdout == f"{told} {told}\n"
    assert [warning in line for line in warnings_in(done)] == [True] * bool(warning)


def take_all_that_is_free(cuda):
    takers = [cuda.allocate, cuda.create, lambda size: cuda.make("cuMemAllocAsync", size, None)]
    for step in range(10):
        assert sizes_told(cuda) == (200 - 20 * step, 200)
        takers[step % 3](20 * MiB)
    assert sizes_told(cuda) == (0, 200) and device_report()["bytes_total"] == 100 * MiB


def test_the_free_figure_falls_by_what_is_taken_and_all_of_it_can_be_had(tmp_path):
    play(take_all_that_is_free, tmp_path, mib=100, oversubscribe="200%")


def results_of_each_call(cuda, size):
    in_stream = cuda.result("cuMemAllocAsync", byref(c_uint64()), size, None)
    return {cuda.try_allocate(size), cuda.try_create(size), in_stream}


def probe_in_a_window(cuda):
    with spillway.resident():
        with spillway.persistent(), spillway.resident():
            assert results_of_each_call(cuda, 102 * MiB) == {OUT_OF_MEMORY}
        with spillway.mode("auto"):
            assert results_of_each_call(cuda, 102 * MiB) == {OUT_OF_MEMORY}
        cuda.free(cuda.allocate(100 * MiB))
    assert device_report()["bytes_spilled_peak"] == 0


def test_in_a_resident_window_what_does_not_fit_is_refused_in_silence(tmp_path):
    assert play(probe_in_a_window, tmp_path, mib=100).stderr == ""
    assert reasons_in(tmp_path) == ["exit"]


def allocate_around_a_window(cuda):
    pytorch = Caller(cuda, PYTORCH)

    def in_another_thread():
        return cuda.in_thread(
            lambda: (cuda.try_allocate(102 * MiB), pytorch.result("cuMemAlloc_v2", 102 * MiB))
        )

    with spillway.resident():
        assert in_another_thread() == (0, OUT_OF_MEMORY)
    assert results_of_each_call(cuda, 102 * MiB) == {0}
    left_open = threading.Thread(target=spillway.push_mode, args=[3])
    left_open.start()
    left_open.join()
    wait_until(lambda: cuda.in_thread(lambda: pytorch.result("cuMemAlloc_v2", 102 * MiB)) == 0)


def test_a_window_reaches_other_threads_only_for_pytorch_and_ends_with_its_own(tmp_path):
    done = play(allocate_around_a_window, tmp_path, mib=100, refuse_first="off")
    assert "spills to" in warnings_in(done)[0]


def take_it_all_in_pieces(cuda, call, pieces):
    for left in range(pieces, 0, -1):
        size = cuda.free_bytes() // left // (2 * MiB) * (2 * MiB)
        if call == "cuMemCreate":
            cuda.create(size)
        else:
            cuda.make(call, size, None)
    assert cuda.free_bytes() == 0


@pytest.mark.parametrize("pieces", [1, 7])
@pytest.mark.parametrize("call", ["cuMemAlloc_v2", "cuMemAllocAsync", "cuMemCreate"])
def test_all_can_be_had_though_the_size_was_cut_to_the_spill_limit(call, pieces, tmp_path):
    options = {"mib": 256, "oversubscribe": "300%", "spill_limit": "128M"}
    play(take_it_all_in_pieces, tmp_path, call, pieces, **options)
    assert exit_report(tmp_path)["devices"][0]["bytes_in_use"] == 384 * MiB
