"""Jobs on one device, which a test tells when to allocate, to work and to rest."""

import contextlib
import json
import os
import sys
import threading
import time

from driver import device_report
from filling import content_of
from harness import MiB, command_for, spillway, started, wait_until
from spillway.readers import live

BLOCK = 16 * MiB
MARK = 4096  # So many bytes at the start of each block are written and checked.


class Worker:
    """The job itself. While it works, a thread sets its hot blocks a hundred times a second."""

    def __init__(self, cuda):
        self.cuda, self.blocks, self.hot, self.laps = cuda, [], [], 0
        self._is_working, self._lap = threading.Event(), threading.Lock()
        threading.Thread(target=self._work_for_ever, daemon=True).start()

    def _work_for_ever(self):
        self.cuda.call("cuCtxSetCurrent", self.cuda.primary)
        while self._is_working.wait():
            with self._lap:
                for block in self.hot:
                    self.cuda.call("cuMemsetD8_v2", block + MARK, 0, BLOCK - MARK)
                self.cuda.read(self.blocks[0], 1)
                self.laps += 1
            time.sleep(0.01)

    def allocate(self, mebibytes):
        for _ in range(mebibytes * MiB // BLOCK):
            block = self.cuda.allocate(BLOCK)
            self.cuda.write(block, content_of(len(self.blocks), MARK))
            self.blocks.append(block)

    def work(self, first_hot=0, hot=0):
        self.hot = self.blocks[first_hot : first_hot + hot]
        self._is_working.set()

    def rest(self):
        self._is_working.clear()
        with self._lap:
            pass

    def on_host(self, only_hot=False):
        """By the simulator, which also knows of the driver's evictions."""
        return sum(
            self.cuda.bytes_on_host(each, BLOCK) for each in (self.hot if only_hot else self.blocks)
        )

    def is_intact(self):
        return all(
            self.cuda.read(each, MARK) == content_of(at, MARK)
            for at, each in enumerate(self.blocks)
        )

    def report(self):
        return device_report()

    def moved(self):
        return self.report()["bytes_brought_back"] + self.report()["bytes_sent_back"]

    def evaluate(self, expression):
        return eval(expression, {"cuda": self.cuda, "job": self, "os": os, "MiB": MiB})


def serve(cuda):
    worker = Worker(cuda)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, name)(*arguments)), flush=True)
    worker.rest()


class Remote:
    """Calls the methods of a `Worker` in another process."""

    def __init__(self, process):
        self.process, self.pid = process, process.pid

    def __getattr__(self, name):
        def call(*arguments):
            print(json.dumps([name, *arguments]), file=self.process.stdin)
            return json.loads(self.process.stdout.readline())

        return call

    def end(self):
        self.process.stdin.close()
        assert self.process.wait() == 0


def live_device(pid):
    """What `spillway top` would show of a process's first device, or None."""
    return next((each.devices[0] for each in live.running([pid]) if each.devices), None)


def wait_until_idle(job):
    wait_until(lambda: (device := live_device(job.pid)) and device.busy is False)


def wait_for_laps(job, count):
    goal = job.evaluate("job.laps") + count
    wait_until(lambda: job.evaluate("job.laps") >= goal)


def held_by(job):
    return job.report()["bytes_reserved"]


@contextlib.contextmanager
def workers(folder, **usual):
    """Gives a function that starts a `Worker` with some MiB, and with further variables."""
    with contextlib.ExitStack() as running:

        def start(mebibytes=0, launcher=(), **variables):
            command = [*launcher, *command_for(serve)]
            process = running.enter_context(started(command, folder, **usual | variables))
            running.callback(process.kill)
            job = Remote(process)
            job.allocate(mebibytes)
            return job

        yield start


class PyTorchJob:
    """It answers each line of its input with one line."""

    def __init__(self, process):
        self.process, self.pid, self.answers = process, process.pid, []

    def step(self):
        print(file=self.process.stdin)
        self.answers.append(float(self.process.stdout.readline()))
        return self.answers[-1]

    def end(self):
        self.process.stdin.close()
        assert self.process.wait() == 0


def figures_now(job, folder):
    return json.loads(spillway(folder, "snapshot", "-o", "-", str(job.pid)).stdout)["devices"][0]


def take_a_turn(job, folder):
    def has_nothing_on_the_host():
        job.step()
        return figures_now(job, folder)["bytes_spilled"] == 0

    wait_until(has_nothing_on_the_host)
