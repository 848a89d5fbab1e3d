"""Pinned host memory is counted apart from the device's, with its sites."""

import ctypes
import re

from driver import spillway_report
from harness import MiB, exit_report, play, spillway


def pinned(field="bytes_in_use"):
    return spillway_report()["pinned"][field]


def pin_in_each_way(cuda):
    assert "pinned" not in spillway_report()
    buffer = ctypes.create_string_buffer(4 * MiB)
    blocks = [cuda.make("cuMemHostAlloc", MiB, 0), cuda.make("cuMemAllocHost_v2", 2 * MiB)]
    cuda.call("cuMemHostRegister_v2", buffer, 4 * MiB, 0)
    assert cuda.result("cuMemHostRegister_v2", buffer, MiB, 0) != 0
    assert cuda.result("cuMemHostUnregister", blocks[0]) != 0
    assert (pinned(), pinned("requests")) == (7 * MiB, 3)
    cuda.call("cuMemHostUnregister", buffer)
    cuda.call("cuMemFreeHost", blocks[0])
    assert (pinned(), pinned("bytes_in_use_peak")) == (2 * MiB, 7 * MiB)
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    assert (pinned(), pinned("bytes_leaked")) == (0, 2 * MiB)


def test_each_call_counts_and_what_a_context_takes_with_it_has_leaked(tmp_path):
    play(pin_in_each_way, tmp_path, report="r.json")
    shown = spillway(tmp_path, "show", "r.json").stdout
    assert "2.0 MiB of pinned host memory was never freed" in shown


def forget_a_staging_buffer(cuda):
    for _ in range(100):
        cuda.call("cuMemFreeHost", cuda.make("cuMemHostAlloc", 8 * MiB, 0))
        cuda.library.cuMemHostAlloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(MiB), 0)


def test_a_leak_of_it_is_named(tmp_path):
    play(forget_a_staging_buffer, tmp_path, stacks=8, report="r.json")
    shown = spillway(tmp_path, "show", "r.json").stdout
    assert re.search(r"Call site of pinned memory\n.* 100\.0 MiB .*forget_a_staging_buffer", shown)
    assert re.search(r"This is a leak: pinned host memory .*\n.* forget_a_staging_buffer at", shown)
    assert "pinned host memory leaked" in spillway(tmp_path, "check", "r.json", status=1).stdout


def spill(cuda):
    cuda.allocate(8 * MiB)


def test_what_spillway_pins_for_a_spill_is_not_the_programs(tmp_path):
    play(spill, tmp_path, spill="pinned", device_limit=0)
    report = exit_report(tmp_path)
    assert report["devices"][0]["bytes_spilled"] == 8 * MiB and "pinned" not in report
