"""The host memory that Spillway reports and limits is what the driver really holds."""

import os
import random
import resource
from pathlib import Path

import pytest

from controls import CONTROLLED
from driver import OUT_OF_MEMORY, device_report, spillway_report
from harness import TIERS, MiB, play, spillway, wait_until


def held():
    return spillway_report()["host_memory"]["bytes_held"]


def allocate_and_free(cuda, seed):
    generator, live = random.Random(seed), []

    def handle(size):
        size += -size % (2 * MiB)
        made = cuda.create(size)
        return lambda: cuda.call("cuMemRelease", made)

    def plain(size):
        block = cuda.allocate(size)
        cuda.call("cuMemsetD8_v2", block, 1, size)
        return lambda: cuda.free(block)

    for _ in range(120):
        if len(live) > generator.randrange(4, 14):
            live.pop(generator.randrange(len(live)))()
        else:
            size = generator.choice([1000, 3 * MiB, generator.randrange(1, 40 * MiB)])
            live.append(generator.choice([plain, plain, handle])(size))
        cuda.call("cuCtxSynchronize")
        wait_until(lambda: held() == cuda.figure("host"))  # A sweep may be moving memory.
    assert spillway_report()["host_memory"]["bytes_held_peak"] > 32 * MiB
    for free in live:
        free()
    wait_until(lambda: held() == cuda.figure("host") == 0)


@pytest.mark.parametrize(
    "options", [*({"spill": tier} for tier in TIERS), {"placement": "use"}, {"features": "sam"}]
)
def test_the_report_agrees_with_the_driver_after_every_call(options, tmp_path):
    play(allocate_and_free, tmp_path, len(str(options)), device_limit="64M", **options)


def spill_and_come_back(cuda):
    on_the_device = cuda.allocate(128 * MiB)
    spilled = cuda.allocate(40 * MiB)
    # It is populated at once, so a host that is short refuses the request and fails no kernel.
    assert held() == cuda.figure("rss") == 40 * MiB
    cuda.free(on_the_device)
    assert device_report()["bytes_spilled"] == 0
    assert held() == cuda.figure("host") == 40 * MiB

    # Going back takes no more of the host, but 20 MiB that have never been there would.
    cuda.free(cuda.allocate(128 * MiB))
    assert cuda.try_allocate(148 * MiB) == OUT_OF_MEMORY
    assert cuda.figure("host") == 40 * MiB
    cuda.free(spilled)
    cuda.allocate(148 * MiB)
    assert held() == cuda.figure("host") == 20 * MiB


def test_managed_memory_counts_against_the_spill_limit_until_it_is_freed(tmp_path):
    done = play(spill_and_come_back, tmp_path, device_limit="128M", spill_limit="50M", **CONTROLLED)
    assert "40.0 MiB of host memory, and this one would exceed SPILLWAY_SPILL_LIMIT" in done.stderr


def spill_two_blocks_in_turn(cuda):
    for size in 128 * MiB, 88 * MiB:
        on_the_device = cuda.allocate(size)
        cuda.allocate(40 * MiB) if size == 128 * MiB else cuda.allocate(100 * MiB)
        cuda.free(on_the_device)
        wait_until(lambda: device_report()["bytes_spilled"] <= 12 * MiB)


def test_show_says_when_the_host_has_held_more_than_was_spilled(tmp_path):
    play(spill_two_blocks_in_turn, tmp_path, device_limit="128M", report="r.json")
    shown = " ".join(spillway(tmp_path, "show", "r.json").stdout.split())
    assert "Spills held up to 140.0 MiB of the host's memory" in shown


def spill_with_no_free_descriptor(cuda):
    cuda.allocate(100)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, hard))
    result = cuda.try_allocate(100 * MiB)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert result == OUT_OF_MEMORY and cuda.try_allocate(100 * MiB) == 0


def test_nothing_spills_while_the_hosts_limits_cannot_be_read(tmp_path):
    assert "no free file descriptor" in play(spill_with_no_free_descriptor, tmp_path, mib=64).stderr


def holds_a_lock_on_a_file():
    return any(
        "lock:" in each.read_text() for each in Path("/proc/self/fdinfo").iterdir() if each.exists()
    )


def fork_with_untouched_spills(cuda):
    cuda.allocate(100 * MiB)
    if os.fork() == 0:
        os._exit(holds_a_lock_on_a_file())
    assert os.wait()[1] == 0 and holds_a_lock_on_a_file()


def test_a_forked_child_would_not_keep_its_parents_claim_standing(tmp_path):
    play(fork_with_untouched_spills, tmp_path, mib=64, spill="sam")
