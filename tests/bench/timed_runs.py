"""Runs one job on the simulator in modelled time. tests/sim/README.md describes the model.

    run_case(Case("pytorch", "frozen", outgrown_by=1.5), "use").settled_speed

The jobs run under the copy of the library whose clock the simulator moves, so nothing sleeps.
"""

from __future__ import annotations

import functools
import json
import random
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from measure import BUILD
from timed_jobs import ALLOCATORS, GROUPS
from use_traces import GRANULE

CONTROLLED_LIBRARY = BUILD / "tests/controlled/libspillway.so"
ROOMY_DEVICE = 16 << 30

# `run_case` takes these two beside the values of SPILLWAY_PLACEMENT. Neither uses Spillway.
MANAGED, BEST = "managed", "best"

# The best fixed choice may fill this much of the device.
USABLE_SHARE = 0.95

# The job `spike` evaluates in this step, counted from 0. Its training loop takes the given share
# of its device.
SPIKE_STEP, SHARE_BEFORE_SPIKE = 5, 0.7


class Card(NamedTuple):
    memory: int
    features: str


CARDS = {
    "rtx4090": Card(24 << 30, "sam,managed"),
    "h100": Card(80 << 30, "sam,managed"),
    "gh200": Card(96 << 30, "sam,managed,coherent,numa"),
}


class Pace(NamedTuple):
    """The time that the host spends before each step, in multiples of the roomy step's time."""

    fixed: float
    mean_of_noise: float  # The noise has an exponential distribution.


PACES = {"steady": Pace(0, 0), "noisy": Pace(0, 2), "host-bound": Pace(10, 0)}


class JobFailed(Exception):
    pass


class Case(NamedTuple):
    group: str
    job: str
    outgrown_by: float = 1.2
    card: str = "rtx4090"
    allocator: str = "native"  # Only PyTorch has a choice.
    pace: str = "steady"
    steps: int | None = None  # Each job has a number of its own by default.
    seed: int = 0  # For a noisy pace.
    variables: tuple[tuple[str, str], ...] = ()  # For every run but the roomy one.


class Step(NamedTuple):
    """A line of SIMCUDA_TIMING_LOG."""

    seconds: float
    host_seconds: float
    seconds_if_on_device: float
    seconds_if_on_host: float
    used: int
    used_on_host: int
    moved: int
    peak: int
    used_by_granule: dict[str, int]

    @property
    def roomy_seconds(self) -> float:
        return self.host_seconds + self.seconds_if_on_device

    @property
    def share_on_host(self) -> float:
        return self.used_on_host / max(1, self.used)


def _settled(steps: list[Step]) -> list[Step]:
    return steps[-max(1, len(steps) // 4) :]


def _speed(steps: list[Step]) -> float:
    return sum(each.roomy_seconds for each in steps) / sum(each.seconds for each in steps)


class Run(NamedTuple):
    """Speeds are modelled, and a roomy device has a speed of 1."""

    steps: list[Step]  # They leave out the job's set-up.
    settled_steps: list[Step]  # The last quarter.
    stderr: str = ""
    report: Any = None  # Spillway's report at exit.

    @property
    def settled_speed(self) -> float:
        return _speed(self.settled_steps)

    @property
    def whole_speed(self) -> float:
        return _speed(self.steps)

    @property
    def settled_share_on_host(self) -> float:
        steps = self.settled_steps
        return sum(each.used_on_host for each in steps) / sum(each.used for each in steps)


@functools.cache
def _with_fixed_addresses() -> list[str]:
    """The words to put before a command. Placement by use depends a little on where segments lie,
    so runs repeat better without random addresses. A container may not allow that."""
    words = [shutil.which("setarch") or "", "--addr-no-randomize"]
    works = words[0] and subprocess.run([*words, "true"], capture_output=True).returncode == 0
    return words if works else []


def _execute(case: Case, variables: dict[str, object], host_seconds: Sequence[float] = ()) -> Run:
    group = GROUPS[case.group]
    job = group.jobs[case.job]
    with tempfile.TemporaryDirectory() as folder:
        log, report = Path(folder, "steps.log"), Path(folder, "exit.json")
        environment: dict[str, object] = {
            "HOME": folder,
            "MALLOC_ARENA_MAX": 1,  # A thread's own arena would get its address in a race.
            "PYTHONHASHSEED": 0,
            "PYTHONPATH": BUILD / "lib/python",
            "PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[case.allocator],
            "SIMCUDA_FEATURES": CARDS[case.card].features,
            "SIMCUDA_TIMING": case.card,
            "SIMCUDA_TIMING_LOG": log,
            "SIMCUDA_TIMING_NO_SLEEP": 1,
            "SPILLWAY_REPORT": report,
        }
        environment |= group.variables | variables
        done = subprocess.run(
            [*_with_fixed_addresses(), *map(str, job.command(case.steps or job.steps))],
            input="".join(f"{each}\n" for each in host_seconds).encode(),
            env={name: str(value) for name, value in environment.items()},
            cwd=folder,
            capture_output=True,
            timeout=600,
        )
        stderr = done.stderr.decode(errors="replace")
        if done.returncode != 0:
            how = variables.get("SPILLWAY_PLACEMENT", "no Spillway")
            raise JobFailed(f"{case} with {how} gave status {done.returncode}:\n{stderr[-3000:]}")
        _, *steps = (Step(**json.loads(line)) for line in log.read_text().splitlines())
        figures = json.loads(report.read_text()) if report.exists() else None
    return Run(steps, _settled(steps), stderr, figures)


def roomy_case(case: Case) -> Case:
    """Leaves out all that makes no difference on a roomy device."""
    return Case(case.group, case.job, card=case.card, allocator=case.allocator, steps=case.steps)


@functools.cache
def _roomy_run(case: Case) -> Run:
    return _execute(case, {"SIMCUDA_MIB": ROOMY_DEVICE >> 20, "SIMCUDA_TIMING_LOG_GRANULES": 1})


def roomy_steps(case: Case) -> list[Step]:
    """The job alone on a roomy device, with unscaled times. It runs once in a process."""
    return _roomy_run(roomy_case(case)).steps


def device_bytes(case: Case) -> int:
    steps = roomy_steps(case)
    if case.job == "spike":
        size = steps[:SPIKE_STEP][-1].peak / SHARE_BEFORE_SPIKE
    else:
        size = steps[-1].peak / case.outgrown_by
    return int(size) // GRANULE * GRANULE


def _scale(case: Case) -> float:
    return CARDS[case.card].memory / device_bytes(case)


def _host_seconds(case: Case) -> list[float]:
    pace, noise, scale = PACES[case.pace], random.Random(case.seed), _scale(case)
    return [
        (pace.fixed + pace.mean_of_noise * noise.expovariate(1)) * step.seconds_if_on_device * scale
        for step in roomy_steps(case)
    ]


def _with_best_choice(steps: list[Step], device: int) -> list[Step]:
    """The steps as they would be if the granules that they use most stayed on the device."""
    uses: Counter[str] = Counter()
    for step in steps:
        uses.update(step.used_by_granule)
    on_host = [each for each, _ in uses.most_common()[int(device * USABLE_SHARE) // GRANULE :]]

    def placed(step: Step) -> Step:
        step = step._replace(used_on_host=sum(step.used_by_granule.get(at, 0) for at in on_host))
        delay = step.share_on_host * (step.seconds_if_on_host - step.seconds_if_on_device)
        return step._replace(seconds=step.roomy_seconds + delay)

    return list(map(placed, steps))


def _best_fixed(case: Case) -> Run:
    """The choice is made twice with hindsight: for the whole run, and for the settled steps."""
    scale, device = _scale(case), device_bytes(case)
    steps = [
        step._replace(
            host_seconds=host_seconds,
            seconds_if_on_device=step.seconds_if_on_device * scale,
            seconds_if_on_host=step.seconds_if_on_host * scale,
        )
        for step, host_seconds in zip(roomy_steps(case), _host_seconds(case))
    ]
    return Run(_with_best_choice(steps, device), _with_best_choice(_settled(steps), device))


def run_case(case: Case, placement: str) -> Run:
    """`placement` is a value of SPILLWAY_PLACEMENT, MANAGED or BEST."""
    if placement == BEST:
        return _best_fixed(case)
    variables: dict[str, object] = {
        "SIMCUDA_MIB": device_bytes(case) >> 20,
        "SIMCUDA_TIMING_SCALE": _scale(case),
    }
    if placement == MANAGED:
        variables["SIMCUDA_FEATURES"] = CARDS[case.card].features + ",all-managed"
        # PyTorch's other allocators don't call `cuMemAlloc`, so they would run out of memory.
        variables["PYTORCH_CUDA_ALLOC_CONF"] = ALLOCATORS["native"]
    else:
        preloaded = GROUPS[case.group].variables.get("LD_PRELOAD", "")
        variables["LD_PRELOAD"] = f"{CONTROLLED_LIBRARY} {preloaded}".strip()
        variables["SPILLWAY_PLACEMENT"] = placement
    return _execute(case, variables | dict(case.variables), _host_seconds(case))


class Recovery(NamedTuple):
    steps: int
    seconds: float


def recovery(spike: Run) -> Recovery | None:
    """What passes between the end of the spike and the first step from which on the job uses
    nothing on the host. None if the last step still does."""
    slow = spike.steps[SPIKE_STEP + 1 :]
    if not slow or slow[-1].used_on_host > 0:
        return None
    while slow and slow[-1].used_on_host == 0:
        slow.pop()
    return Recovery(len(slow), sum(each.seconds for each in slow))
