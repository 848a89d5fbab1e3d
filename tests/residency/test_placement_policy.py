"""The choice of what spills, on recorded jobs. The policy runs alone, with no clock."""

import functools
from statistics import mean
from typing import NamedTuple

import pytest

from harness import PROGRAMS, run
from use_traces import MODELS, OTHERS, OUTGROWN_BY, OWN, UseTrace, traces_in

HEADROOM = 0.05
FOLDERS = {"own": OWN, "models": MODELS, "others": OTHERS}
at_each_pace = pytest.mark.parametrize("seconds", [3.5, 7, 60])


class Step(NamedTuple):
    used: float
    on_host: float
    moved: float
    estimate: float
    estimate_by_use: float

    @property
    def share(self):
        return self.on_host / self.used


def steps_of(trace, device, seconds_for_a_step, extents="pointers", placement="use"):
    launches = sum(line[0] == "k" for line in trace.last_step)
    arguments = int(device * (1 - HEADROOM)), seconds_for_a_step / launches, extents, placement
    command = [PROGRAMS / "placement_model", *map(str, arguments)]
    done = run(command, "/", stdin="\n".join(trace.lines).encode(), preload=False)
    return [Step(*map(float, line.split())) for line in done.stdout.splitlines()[1:]]


class Case(NamedTuple):
    job: UseTrace
    steps: list[Step]
    best: float

    @property
    def share(self):
        return self.steps[-1].share


@functools.cache
def jobs_in(folder):
    """Each job on each device, with the best share that a fixed choice gives there."""
    jobs = []
    for trace in traces_in(FOLDERS[folder]):
        for device in map(trace.device, OUTGROWN_BY):
            spilled = sum(trace.segments()[0].values()) - int(device * (1 - HEADROOM))
            jobs.append((trace, device, trace.best_share(spilled)))
    if not jobs:
        unchecked = "the choice of what spills on those jobs, which docs/placement.md has rows for"
        pytest.skip(f"NOT CHECKED, as there are no traces in {FOLDERS[folder]}: {unchecked}")
    return jobs


@functools.cache
def cases_of(folder, extents, placement, seconds):
    """A job's whole run takes so many seconds."""
    return [
        Case(job, steps_of(job, device, seconds / job.lines.count("s"), extents, placement), best)
        for job, device, best in jobs_in(folder)
    ]


@pytest.mark.long_runs
@pytest.mark.parametrize(("extents", "most"), [("pointers", 1.6), ("tensors", 1.25)])
@pytest.mark.parametrize("folder", FOLDERS)
@at_each_pace
def test_it_comes_close_to_the_best_fixed_choice(folder, extents, most, seconds):
    cases = cases_of(folder, extents, "use", seconds)
    assert mean(case.share for case in cases) <= most * mean(case.best for case in cases)
    for case, newest_first in zip(cases, cases_of(folder, extents, "order", seconds)):
        assert case.share <= newest_first.share + 0.01


@pytest.mark.long_runs
@pytest.mark.parametrize("placement", ["order", "use"])
@pytest.mark.parametrize("folder", FOLDERS)
@at_each_pace
def test_the_estimate_is_near_the_truth(folder, placement, seconds):
    for job, steps, _ in cases_of(folder, "tensors", placement, seconds):
        last = steps[-job.steps_that_stand_for_it :]
        truth = sum(step.on_host for step in last) / sum(step.used for step in last)
        assert steps[-1].estimate == pytest.approx(truth, rel=1 / 3, abs=0.02), job.name


@pytest.mark.parametrize("seconds_for_a_step", [0.02, 0.7, 30])
@pytest.mark.parametrize("trace", traces_in(OWN) + traces_in(MODELS), ids=lambda trace: trace.name)
def test_a_steady_job_settles_and_then_stays(trace, seconds_for_a_step):
    """The moves that follow from a step are made at the start of the next."""
    set_up = [line for line in trace.lines if line[0] == "a"]
    step = ["s", *(line for line in trace.last_step if line[0] == "k")]
    settled = max(3, round(2 / seconds_for_a_step)) + 1
    steady = UseTrace(trace.name, set_up + step * (settled + 8))
    device = trace.device(1.5)
    steps = steps_of(steady, device, seconds_for_a_step)
    assert max(each.moved for each in steps[settled:]) < device / 100
    assert sum(each.moved for each in steps[:settled]) > 0


@pytest.mark.parametrize("seconds_for_a_step", [0.02, 0.7, 30])
def test_placement_follows_the_hot_set_there_and_back(seconds_for_a_step):
    size, count = 20 << 20, 20
    settled = max(3, round(2 / seconds_for_a_step)) + 1

    def phase(first):
        launches = [f"k {first + at // 100}:0:{size}" for at in range(100 * count // 2)]
        return ["s", *launches] * 2 * settled

    set_up = [
        line for at in range(count) for line in (f"a {at} {size}", f"k {at}:0:{size} {at}:0:1")
    ]
    trace = UseTrace("", set_up + phase(0) + phase(count // 2) + phase(0) + phase(count // 2))
    steps = steps_of(trace, size * count * 0.6, seconds_for_a_step)
    for start in range(0, len(steps), 2 * settled):
        assert steps[start].share > 0.2 or start == 0
        assert [each.share for each in steps[start + settled : start + 2 * settled]] == [
            0
        ] * settled


@pytest.mark.parametrize("outgrown_by", OUTGROWN_BY)
def test_a_job_whose_steps_vary_is_not_chased_after_each(outgrown_by):
    trace = UseTrace.read(MODELS / "varying_llama.txt.xz")
    device = trace.device(outgrown_by)
    again = [line for line in trace.lines[trace.lines.index("s") :] if line[0] in "sk"]
    steps = steps_of(UseTrace(trace.name, trace.lines + again), device, 0.5)
    assert mean(each.moved for each in steps[-12:]) < device / 50
