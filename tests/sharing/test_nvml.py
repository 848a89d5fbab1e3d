"""NVML agrees with CUDA inside a process, and names the neighbours of one that runs short."""

import _ctypes
import ctypes
import json
import sys
from ctypes import byref, c_uint64, c_void_p

import pytest

from driver import Cuda
from harness import (
    PROGRAMS,
    MiB,
    command_without_cuda,
    play,
    run,
    spillway,
    started,
    verdict_in,
    wait_until,
)
from sharers import live_device

WITH_NVML = {"LD_LIBRARY_PATH": f"{PROGRAMS}/sim:{PROGRAMS}/sim-nvml"}
RESERVED = 16 * MiB


class Nvml:
    def __init__(self):
        self.library = ctypes.CDLL("libnvidia-ml.so.1")
        assert self.library.nvmlInit_v2() == 0

    def handle(self, index):
        handle = c_void_p()
        assert self.library.nvmlDeviceGetHandleByIndex_v2(index, byref(handle)) == 0
        return handle

    def memory(self, index=0):
        """The total and the free bytes, on which both versions of the call must agree."""
        old, new = (c_uint64 * 3)(), (c_uint64 * 5)(2 << 24 | 40)
        assert self.library.nvmlDeviceGetMemoryInfo(self.handle(index), old) == 0
        assert self.library.nvmlDeviceGetMemoryInfo_v2(self.handle(index), new) == 0
        assert old[0] == new[1] == old[1] + old[2] == sum(new[2:]) and old[1] == new[3]
        return old[0], old[1]


def by_cuda(cuda):
    total = c_uint64()
    free = cuda.make("cuMemGetInfo_v2", byref(total))
    return total.value, free


def agree_throughout(size):
    nvml = Nvml()
    before = nvml.memory()
    cuda = Cuda()
    assert before == by_cuda(cuda) == (size * MiB, size * MiB)
    for mebibytes in 40, 100, 300:
        cuda.allocate(mebibytes * MiB)
        cuda.free(cuda.allocate(30 * MiB))
        expected = by_cuda(cuda)
        cuda.call("cuCtxSetCurrent", None)
        assert nvml.memory() == expected
        cuda.call("cuCtxSetCurrent", cuda.primary)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"device_limit": "256M"}, 256),
        ({"device_limit": "25%"}, 256),
        ({"oversubscribe": "150%"}, 1536),
        ({"device_limit": "200M", "oversubscribe": "300%"}, 600),
        ({"share": "on"}, 1024),
    ],
)
def test_it_agrees_with_cuda_before_and_after_cuda_starts(options, size, tmp_path):
    run(command_without_cuda(agree_throughout, size), tmp_path, **options, **WITH_NVML)


def get_its_own_answers(cuda):
    nvml = Nvml()
    cuda.allocate(100 * MiB)
    assert nvml.memory() == (1024 * MiB + RESERVED, cuda.figure("free"))


def test_without_such_a_setting_its_answers_are_its_own(tmp_path):
    play(get_its_own_answers, tmp_path, **WITH_NVML)


def get_errors():
    nvml = Nvml()
    figures = (c_uint64 * 5)()
    assert nvml.library.nvmlDeviceGetMemoryInfo(nvml.handle(0), None) == 2
    assert nvml.library.nvmlDeviceGetMemoryInfo_v2(nvml.handle(0), figures) == 25
    assert not any(figures)


def test_its_errors_pass_through(tmp_path):
    run(command_without_cuda(get_errors), tmp_path, device_limit="256M", **WITH_NVML)


def load_it_in_each_way():
    """Ollama loads and unloads it for each question."""
    for _ in range(3):
        nvml = Nvml()
        assert nvml.memory()[0] == 256 * MiB
        _ctypes.dlclose(nvml.library._handle)
    assert ctypes.CDLL(str(PROGRAMS / "libasks_nvml.so")).total_mebibytes() == 256


def test_it_may_be_linked_or_loaded_again_and_again(tmp_path):
    run(command_without_cuda(load_it_in_each_way), tmp_path, device_limit="256M", **WITH_NVML)


def use_the_second_card(cuda):
    cuda.allocate(100 * MiB)
    nvml = Nvml()
    assert (nvml.memory(0)[1], nvml.memory(1)[1]) == (256 * MiB, 156 * MiB)


def test_its_devices_are_matched_by_their_uuids(tmp_path):
    options = {"devices": 2, "CUDA_VISIBLE_DEVICES": "1,0", "device_limit": "256M"}
    play(use_the_second_card, tmp_path, **options, **WITH_NVML)


def test_it_follows_a_limit_that_changes(start, tmp_path):
    job = start(96, share="off", **WITH_NVML)
    spillway(tmp_path, "limit", str(job.pid), "128M")
    assert job.evaluate("__import__('test_nvml').Nvml().memory()") == [128 * MiB, 32 * MiB]


HOLDER = """
import sys, driver
driver.Cuda().allocate(384 << 20)
print(flush=True)
sys.stdin.read()
"""


def run_short(cuda):
    cuda.try_allocate(256 * MiB)


@pytest.mark.parametrize("spill", ["auto", "off"])
@pytest.mark.parametrize("source", ["NVML", "the live page", "nothing"])
def test_the_verdict_names_the_neighbour(source, spill, card, tmp_path):
    script = "serve\x1b[2J.py"
    (tmp_path / script).write_text(HOLDER)
    command = [sys.executable, script, "--api-key", "hunter2"]
    with started(
        command, tmp_path, preload=source == "the live page", report="off", **card
    ) as holder:
        holder.stdout.readline()
        if source == "the live page":
            wait_until(lambda: (device := live_device(holder.pid)) and device.bytes_reserved)
        nvml = WITH_NVML if source == "NVML" else {}
        play(run_short, tmp_path, report="r.json", spill=spill, **card, **nvml)
        holder.stdin.close()
    verdict, said = verdict_in(tmp_path), spillway(tmp_path, "show", "r.json").stdout
    named = {"pid": holder.pid, "command": f"{sys.executable} {script}", "bytes": 384 * MiB}
    assert verdict["cause"] == "neighbour"
    assert verdict["neighbours"] == [named] * (source != "nothing")
    assert (f"process {holder.pid}" in " ".join(said.split())) == (source != "nothing")
    assert "\x1b" not in said and "hunter2" not in json.dumps((tmp_path / "r.json").read_text())
