"""Seeded random programs, after each step of which the granule maps must agree with the simulator,
and the limit and the headroom must hold."""

import collections
import contextlib
import ctypes
import json
import random
from ctypes import c_uint64

import pytest

from controls import CONTROLLED, granule_places, pass_time, set_limit
from driver import RELAXED, device_report
from harness import MiB, play

GRANULE = 2 * MiB
POOL_STEP = 32 * MiB
CAPACITY = 128 * MiB
HEADROOM = 8 * MiB
MOVING_CALLS = ["cuMemPrefetchAsync", "cuEventRecord", "cuEventCreate", "cuMemAdvise"]
UNKNOWN_ERROR = 999

Block = collections.namedtuple("Block", "address size mark family")


class Program:
    def __init__(self, cuda, seed):
        self.cuda, self.random = cuda, random.Random(seed)
        self.blocks = []
        self.limit = CAPACITY
        self.most_held = CAPACITY - HEADROOM
        self.tolerated = 0
        self.seen = collections.Counter()
        cuda.free(cuda.allocate(1))
        self.start_context()

    def start_context(self):
        self.cuda.free_bytes()  # Nothing moves in a context that Spillway hasn't seen in use.
        self.stream = self.cuda.new_stream()
        self.kernel = self.cuda.new_kernel(8)

    def held(self):
        """By the simulator."""
        return self.cuda.figure("used") + self.cuda.figure("migrated")

    def request(self):
        if sum(block.size for block in self.blocks) > 2 * CAPACITY:
            self.free()
        size = self.random.choice([700, 3 * MiB, 10 * MiB, 16 * MiB, 38 * MiB])
        family = self.random.choices(["plain", "async", "handle"], [6, 3, size % GRANULE == 0])[0]
        block = Block(self.allocate(family, size), size, self.random.randbytes(8), family)
        self.cuda.call("cuStreamSynchronize", self.stream)
        self.cuda.write(block.address + size - 8, block.mark)
        self.blocks.append(block)

    def allocate(self, family, size):
        if family == "plain":
            return self.cuda.allocate(size)
        if family == "async":
            # The program's own pool may grow by a step where Spillway expects it to use its cache.
            self.tolerated = POOL_STEP
            return self.cuda.make("cuMemAllocAsync", size, self.stream)
        handle = self.cuda.create(size)
        address = self.cuda.map_physical(handle, size)
        self.cuda.call("cuMemRelease", handle)
        return address

    def free(self):
        if not self.blocks:
            return
        block = self.blocks.pop(self.random.randrange(len(self.blocks)))
        assert self.cuda.read(block.address + block.size - 8, 8) == block.mark
        if block.family == "async":
            self.cuda.call("cuMemFreeAsync", block.address, self.stream)
        elif block.family == "handle":
            self.cuda.call("cuMemUnmap", block.address, block.size)
        else:
            self.cuda.free(block.address)

    def use_a_block(self):
        """Under `use`, that and the time that passes make it move."""
        if self.blocks:
            block = self.random.choice(self.blocks)
            pointer = c_uint64(block.address)
            parameters = (c_uint64 * 1)(ctypes.addressof(pointer))
            for _ in range(100):
                launch = self.kernel, *[1] * 6, 0, self.stream, parameters, None
                self.cuda.call("cuLaunchKernel", *launch)
        self.wait()

    def wait(self):
        pass_time(self.random.choice([0.001, 0.1, 0.3, 1.1]))

    def change_the_limit(self):
        self.limit = self.random.choice([20, 50, 64, 90, 128]) * MiB
        beyond = set_limit(self.limit)
        assert device_report()["bytes_allowed"] == self.limit
        self.cuda.call("cuCtxSynchronize")
        assert max(self.held() - self.limit, 0) <= beyond + GRANULE - 1
        return beyond

    def change_the_limit_and_meet_it(self):
        if self.change_the_limit() > 0:
            assert "device" not in granule_places().values()

    @contextlib.contextmanager
    def failing(self):
        call = self.random.choice(MOVING_CALLS)
        before = self.cuda.figure(call)
        self.cuda.fail(call, UNKNOWN_ERROR, times=self.random.choice([2, 1000]))
        yield
        self.cuda.fail(call, 0, times=0)
        self.seen["failed calls"] += self.cuda.figure(call) > before

    def fail_to_move(self):
        with self.failing():
            self.random.choice([self.change_the_limit, self.wait, self.wait])()

    def capture(self):
        with self.cuda.capturing(self.stream, RELAXED):
            before = self.cuda.figure("cuMemPrefetchAsync")
            pass_time(1.1)
            assert self.cuda.figure("cuMemPrefetchAsync") == before

    def reset(self):
        self.cuda.call("cuDevicePrimaryCtxReset_v2", 0)
        self.cuda.use_device(0)
        self.start_context()
        self.blocks = [block for block in self.blocks if block.family != "plain"]

    def check(self):
        places = granule_places()
        self.seen.update(set(places.values()))
        # What a move is carrying lies on either side until the driver has run it.
        self.cuda.call("cuCtxSynchronize")
        for address, place in places.items():
            on_host = self.cuda.bytes_on_host(address, GRANULE) > 0
            assert on_host == place.endswith("host"), f"{address:#x} should be {place}"
        in_segments = GRANULE * sum(place == "host" for place in places.values())
        handles = [block[:2] for block in self.blocks if block.family == "handle"]
        in_handles = sum(self.cuda.bytes_on_host(*each) for each in handles)
        assert device_report()["bytes_spilled"] == in_segments + in_handles

        # Memory that can't move may lie beyond a lowered limit, but nothing may be added to it.
        held = self.held()
        allowed = min(self.limit, CAPACITY - HEADROOM)
        assert held <= max(allowed + self.tolerated, self.most_held)
        self.most_held, self.tolerated = held, 0


STEPS = {
    Program.request: 10,
    Program.free: 6,
    Program.use_a_block: 5,
    Program.wait: 3,
    Program.change_the_limit_and_meet_it: 2,
    Program.fail_to_move: 3,
    Program.capture: 1,
    Program.reset: 0.3,
}


def take_random_steps(cuda, seed, count):
    program = Program(cuda, seed)
    for number, step in enumerate(
        program.random.choices(list(STEPS), list(STEPS.values()), k=count)
    ):
        print(number, step.__name__, flush=True)
        step(program)
        program.check()
    report = device_report()
    print(json.dumps({**program.seen, "brought back": report["bytes_brought_back"]}))


def run_program(folder, seed, count, placement, tier):
    options = {"mib": CAPACITY // MiB, "headroom": HEADROOM, "placement": placement, "spill": tier}
    done = play(take_random_steps, folder, seed, count, report="off", **options, **CONTROLLED)
    seen = json.loads(done.stdout.splitlines()[-1])
    assert all(seen.get(each) for each in ("device", "host", "failed calls", "brought back")), seen


@pytest.mark.parametrize("tier", ["managed", "sam"])
@pytest.mark.parametrize("placement", ["order", "auto", "use"])
def test_the_maps_agree_with_the_simulator_after_every_step(placement, tier, tmp_path):
    run_program(tmp_path, 1, 300, placement, tier)


@pytest.mark.long_runs
@pytest.mark.parametrize("seed", range(2, 6))
@pytest.mark.parametrize("tier", ["managed", "sam"])
@pytest.mark.parametrize("placement", ["order", "auto", "use"])
def test_they_agree_in_long_programs_too(placement, tier, seed, tmp_path):
    run_program(tmp_path, seed, 1200, placement, tier)
