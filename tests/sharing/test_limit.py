"""`spillway limit` changes the device limit of a running job."""

import ctypes
import os
import signal
import sys

import pytest

from driver import Cuda
from harness import MiB, command_without_cuda, spillway, started, verdict_in, wait_until
from sharers import live_device


def limit(job, size, folder, **options):
    return spillway(folder, "limit", str(job.pid), size, **options)


@pytest.mark.parametrize("options", [{}, {"share": "off", "placement": "use"}])
@pytest.mark.parametrize("is_busy", [False, True])
def test_movable_memory_follows_the_limit_down_and_up(options, is_busy, start, tmp_path, capfd):
    job = start(384, **options)
    if is_busy:
        job.work()
    assert limit(job, "25%", tmp_path).stdout == (
        "Device 0 has a limit of 128.0 MiB. The process holds 128.0 MiB there, "
        "and 256.0 MiB on the host.\n"
    )
    assert job.on_host() == 256 * MiB
    assert job.evaluate("cuda.make('cuDeviceTotalMem_v2', 0), cuda.free_bytes()") == [128 * MiB, 0]
    wait_until(lambda: (device := live_device(job.pid)) and device.bytes_limit == 128 * MiB)
    limit(job, " 0.25 GiB ", tmp_path)
    wait_until(lambda: job.on_host() == 128 * MiB)
    assert "has no limit" in limit(job, "None", tmp_path).stdout
    wait_until(lambda: job.on_host() == 0)
    assert job.is_intact() and job.report()["bytes_yielded_peak"] == 0
    job.end()
    (line,) = capfd.readouterr().err.splitlines()
    assert "is now 128.0 MiB, so 256.0 MiB has moved" in line
    assert verdict_in(tmp_path, f"{job.pid}.json")["bytes_available"] == 128 * MiB


def test_plain_memory_stays_and_new_requests_spill(start, tmp_path):
    job = start(384, share="off")
    said = limit(job, "128M", tmp_path).stdout
    assert "256.0 MiB beyond the limit couldn't move. It is ordinary device memory" in said
    job.allocate(32)
    assert job.on_host() == 32 * MiB and job.is_intact()


def test_it_moves_as_much_as_the_spill_limit_allows(start, tmp_path):
    job = start(spill_limit="70M")
    job.evaluate("cuda.allocate(384 * MiB)")
    said = limit(job, "128M", tmp_path).stdout
    assert "186.0 MiB beyond the limit couldn't move" in said and "SPILLWAY_SPILL_LIMIT" in said


def test_it_never_waits_for_the_jobs_kernels(start, tmp_path):
    job = start(384)
    job.evaluate("cuda.free(job.blocks.pop())")
    job.evaluate("setattr(job, 'flag', cuda.block_stream(cuda.new_stream()))")
    assert "holds 128.0 MiB there" in limit(job, "128M", tmp_path).stdout


def test_it_holds_for_a_device_that_the_job_uses_later(start, tmp_path):
    job = start(devices=2)
    assert "no device yet" in limit(job, "64M", tmp_path).stdout
    assert job.evaluate("cuda.make('cuDeviceTotalMem_v2', 1)") == 64 * MiB
    job.evaluate("cuda.use_device(1)")
    job.allocate(96)
    assert job.on_host() == 32 * MiB


def test_a_limit_below_the_share_leaves_the_rest_to_a_neighbour(start, tmp_path):
    limited, other = start(384), start(384)
    limited.work(), other.work()
    limit(limited, "64M", tmp_path)
    wait_until(lambda: other.on_host() == 0)


@pytest.mark.parametrize(
    "size", ["4Q", "-1", "-1G", "150%", "", "1G\n2G", "\x1b[2J", "9" * 99, "8\xa0G"]
)
def test_a_bad_size_gets_one_line_and_changes_nothing(size, start, tmp_path):
    job = start(16, device_limit="100M")
    (line,) = limit(job, size, tmp_path, status=2).stderr.splitlines()
    assert "isn't a size" in line and "\x1b" not in line
    assert job.report()["bytes_allowed"] == 100 * MiB


def test_a_process_that_is_not_under_spillway_gets_one_line(start, tmp_path):
    job = start(preload=False)
    (line,) = limit(job, "1G", tmp_path, status=2).stderr.splitlines()
    assert "isn't running under Spillway" in line
    job.end()
    (line,) = limit(job, "1G", tmp_path, status=2).stderr.splitlines()
    assert "there is no process" in line


def test_a_stopped_job_does_not_take_a_limit_that_was_said_to_have_failed(start, tmp_path):
    job = start(16)
    job.process.send_signal(signal.SIGSTOP)
    (line,) = limit(job, "0", tmp_path, status=2).stderr.splitlines()
    assert "is it stopped?" in line
    job.process.send_signal(signal.SIGCONT)
    spillway(tmp_path, "snapshot", str(job.pid))  # Requests are answered in their order.
    assert job.report()["bytes_allowed"] == 512 * MiB


def run_as_another_user():
    driver = ctypes.CDLL("libcuda.so.1")
    os.seteuid(65534)
    cuda = Cuda(driver)
    cuda.allocate(MiB)
    print(flush=True)
    sys.stdin.read()
    assert cuda.make("cuDeviceTotalMem_v2", 0) == 1024 * MiB


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
def test_another_users_job_gets_one_line_and_keeps_its_limit(tmp_path):
    with started(command_without_cuda(run_as_another_user), tmp_path, report="off") as process:
        process.stdout.readline()
        (line,) = limit(process, "0", tmp_path, status=2).stderr.splitlines()
        assert "another user" in line
        process.stdin.close()
        assert process.wait() == 0
