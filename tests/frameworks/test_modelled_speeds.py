"""Real programs in the simulator's modelled time, which doesn't depend on this machine's speed.
`make speeds` runs every job, and these are a few of them."""

import pytest

from harness import lacking
from timed_jobs import ALLOCATORS, GROUPS
from timed_runs import BEST, Case, recovery, run_case

pytestmark = pytest.mark.clients


def runs_of(case, *placements):
    if not GROUPS[case.group].needs.exists():
        lacking(f"{GROUPS[case.group].title} is not installed")
    return [run_case(case, each) for each in placements]


def test_the_default_trains_much_faster_than_order_and_use_nears_the_best():
    case = Case("pytorch", "wide_layers", 1.5)
    order, auto, use, best = runs_of(case, "order", "auto", "use", BEST)
    assert auto.settled_speed > 1.7 * order.settled_speed
    assert use.settled_speed > 0.8 * best.settled_speed
    (device,) = auto.report["devices"]
    assert device["swaps"]["pace_after"] > device["swaps"]["pace_before"]
    assert "--placement use" not in auto.stderr  # It would gain next to nothing.


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_job_that_fits_again_soon_uses_nothing_on_the_host(allocator):
    (run,) = runs_of(Case("pytorch", "spike", allocator=allocator, steps=32), "auto")
    assert run.report["devices"][0]["bytes_spilled_peak"] > 0
    steps, seconds = recovery(run)
    assert steps <= 5 or seconds <= 5


@pytest.mark.parametrize(
    ("job", "outgrown_by", "pace"),
    [
        ("decode_512", 1.05, "steady"),
        ("decode_4096", 1.2, "steady"),
        ("prompt", 1.05, "steady"),
        ("prompt_then_decode", 1.2, "noisy"),
    ],
)
def test_no_guess_slows_llama_cpp(job, outgrown_by, pace):
    order, *others = runs_of(Case("llama", job, outgrown_by, pace=pace), "order", "auto", "use")
    for run in others:
        assert run.whole_speed > 0.9 * order.whole_speed
        assert "--placement use" not in run.stderr
