"""A neighbour that is killed, stopped, out of reach or wrong holds nobody up."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from harness import MiB, command_without_cuda, started, wait_until
from sharers import held_by, wait_for_laps
from test_yielding import DEVICE, HEADROOM, NEARLY


def slot_name(uuid, slot):
    return f"spillway-share-1-{os.getuid()}-{uuid}-{slot}"


def slots_of(uuid):
    return Path("/proc/net/unix").read_text().count(slot_name(uuid, ""))


def test_a_killed_neighbour_leaves_its_room_and_nothing_else(start, tmp_path):
    victim, survivor = start(384), start(384)
    uuid = survivor.report()["uuid"]
    victim.work(), survivor.work()
    wait_until(lambda: survivor.on_host() >= 128 * MiB)
    assert slots_of(uuid) == 2
    victim.process.kill()
    wait_until(lambda: survivor.on_host() == 0)
    survivor.process.kill()
    wait_until(lambda: slots_of(uuid) == 0)
    assert {path.suffix for path in tmp_path.iterdir() if path.name != "node"} <= {".json"}


def test_a_forked_child_does_not_keep_its_parents_slot(start):
    parent = start(16)
    uuid = parent.report()["uuid"]
    child = parent.evaluate("os.fork() or __import__('signal').pause()")
    try:
        parent.process.kill()
        wait_until(lambda: slots_of(uuid) == 0)
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("is_known_first", [False, True])
def test_a_stopped_neighbour_keeps_its_memory_until_it_goes_on(is_known_first, start):
    stopped = start(384)
    busy = start(16) if is_known_first else None
    stopped.process.send_signal(signal.SIGSTOP)
    busy = busy or start(16)
    busy.allocate(368)
    busy.work()
    wait_for_laps(busy, 150)
    assert busy.on_host() >= 256 * MiB and busy.is_intact()
    stopped.process.send_signal(signal.SIGCONT)
    wait_until(lambda: busy.on_host() == 0)
    assert stopped.is_intact()


def in_a_container():
    launcher = ["unshare", "--net"]
    if subprocess.run([*launcher, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user can't make a network namespace")
    return {"launcher": launcher}


@pytest.mark.parametrize(
    "options",
    [lambda: {"preload": False}, lambda: {"share": "off"}, in_a_container],
    ids=["without Spillway", "not sharing", "in a container"],
)
def test_the_sharing_jobs_divide_what_a_stranger_leaves(options, start):
    stranger = start(256, **options())
    jobs = [start(192), start(192)]
    for job in jobs:
        job.work()
    wait_until(lambda: all(job.on_host() > 0 for job in jobs))
    wait_until(lambda: abs(held_by(jobs[0]) - held_by(jobs[1])) <= NEARLY)
    assert stranger.is_intact()
    stranger.end()
    wait_until(lambda: all(job.on_host() == 0 for job in jobs))


@pytest.mark.parametrize("options", [{}, {"share": "off", "placement": "use"}, {"share": "off"}])
def test_a_strangers_exit_is_seen_behind_movable_memory(options, start):
    stranger = start(160, preload=False)
    job = start(448, **options)
    job.work()
    assert job.on_host() >= 96 * MiB
    wait_for_laps(job, 120)
    stranger.end()
    wait_until(lambda: job.on_host() == 0)


def figures(slot=9, held=0, fixed=0, wanted=0, leftovers=0, unshared=0, busy=0, waiting=0):
    return struct.pack("8Q", slot, held, fixed, wanted, leftovers, unshared, busy, waiting)


BAD_FIGURES = {
    "empty": b"",
    "short": figures(busy=1, wanted=DEVICE)[:-1],
    "long": figures(busy=1, wanted=DEVICE) + b"\0",
    "all ones": b"\xff" * 64,
    "no such slot": figures(slot=64, busy=1, wanted=DEVICE),
    "the job's own slot": figures(slot=0, busy=1, wanted=DEVICE),
    "more than the device": figures(busy=1, wanted=2 * DEVICE),
    "memory that the driver doesn't count": figures(held=DEVICE, fixed=DEVICE, wanted=DEVICE),
    "more fixed than held": figures(fixed=DEVICE, busy=1),
    "endless leftovers": figures(leftovers=2**64 - 1),
    "a false estimate": figures(held=2 * MiB, wanted=2 * MiB, unshared=DEVICE),
}


@contextlib.contextmanager
def false_neighbour(job):
    """Takes slot 9 of this test's device, and gives a function that sends to the job's slot."""
    uuid = job.report()["uuid"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as own:
        own.bind("\0" + slot_name(uuid, 9))
        yield lambda message: own.sendto(message, "\0" + slot_name(uuid, 0))


@pytest.mark.parametrize("name", BAD_FIGURES)
def test_bad_figures_harm_nobody(name, start):
    job = start(384)
    job.work()
    with false_neighbour(job) as send:
        for _ in range(5):
            send(BAD_FIGURES[name])
            wait_for_laps(job, 10)
        job.allocate(96)
    assert job.moved() == job.report()["bytes_spilled_peak"] == 0


def test_a_wish_that_has_gone_stale_no_longer_counts(start):
    job = start(384)
    job.work()
    with false_neighbour(job) as send:

        def has_yielded():
            send(figures(busy=1, wanted=DEVICE))
            return held_by(job) <= (DEVICE - HEADROOM) // 2

        wait_until(has_yielded)
        wait_until(lambda: job.on_host() == 0)


def send_as_another_user(uuid):
    os.setuid(65534)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as own:
        own.bind(f"\0spillway-share-1-0-{uuid}-9")
        own.sendto(figures(busy=1, waiting=1, wanted=DEVICE), f"\0spillway-share-1-0-{uuid}-0")
        print(flush=True)
        sys.stdin.read()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
def test_another_users_figures_are_ignored(start, tmp_path):
    job = start(384)
    job.work()
    command = command_without_cuda(send_as_another_user, job.report()["uuid"])
    with started(command, tmp_path, preload=False) as other:
        assert other.stdout.readline() == "\n"
        wait_for_laps(job, 50)
        other.stdin.close()
    assert job.moved() == 0
