"""A leak, fragmentation, a neighbour and sheer size each get their own explanation."""

import contextlib
import re

import pytest

from driver import OUT_OF_MEMORY
from harness import MiB, exit_report, play, reasons_in, reports, run, spillway
from solver import SOLVER, place
from test_sharing import unpooled_calls

WORDS = {
    "leak": "is a leak",
    "fragmentation": "is fragmentation",
    "neighbour": "neighbour has the room",
    "size": "at once and has room for",
}
IN_SHORT = WORDS | {
    "leak": "is leaking",
    "fragmentation": "fragmented",
    "neighbour": "something else",
}
CLOSE_GAPS = "SPILLWAY_POOL=mapped lets gaps go back, and SPILLWAY_POOL=exclusive"


def leak(cuda):
    cuda.allocate(100 * MiB)
    with contextlib.suppress(AssertionError):  # a refusal
        for _ in range(160):
            cuda.allocate(MiB)
            for size in 3 * MiB, 7 * MiB, 100:
                cuda.free(cuda.allocate(size))


def fragmentation(cuda):
    for pointer in [cuda.allocate(2 * MiB) for _ in range(100)][::2]:
        cuda.free(pointer)
    cuda.try_allocate(100 * MiB)


def neighbour(cuda):
    cuda.allocate(60 * MiB)
    cuda.simulator("simcuda_occupy")(0, 150)
    cuda.try_allocate(100 * MiB)


def size(cuda):
    """It has a little of each of the others, which is not why."""
    cuda.simulator("simcuda_occupy")(0, 8)
    cuda.allocate(150 * MiB)
    for _ in range(200):
        cuda.free(cuda.allocate(5 * MiB))
        cuda.allocate(1000)
    cuda.try_allocate(150 * MiB)


def load_more_than_fits(cuda):
    for _ in range(70):
        cuda.allocate(4 * MiB)


def first_shortage(folder):
    report = reports(folder)["r.1.json"]
    (event,) = report["events"]
    assert event["kind"] == report["reason"]
    return event


@pytest.mark.parametrize(("spill", "reason"), [("auto", "spill"), ("off", "oom")])
@pytest.mark.parametrize("program", [leak, fragmentation, neighbour, size])
def test_each_cause_is_told_from_the_others(program, spill, reason, tmp_path):
    done = play(program, tmp_path, mib=256, spill=spill, report="r.json")
    event = first_shortage(tmp_path)
    assert (event["kind"], event["cause"]) == (reason, program.__name__)
    assert "SPILLWAY_" in event["explanation"][2]
    lines, shown = done.stderr.splitlines(), spillway(tmp_path, "show", "r.1.json").stdout
    assert [cause for cause, words in WORDS.items() if words in shown] == [program.__name__]
    if reason == "oom":
        assert lines[1:4] == [f"spillway:   {line}" for line in event["explanation"]]
        return
    what, cost, next_step = (line.replace(f"{tmp_path}/", "") for line in lines)
    assert "spills to host memory" in what and "slower" in cost
    assert IN_SHORT[program.__name__] in next_step and next_step.endswith("spillway show r.1.json")
    assert max(map(len, [what, cost, next_step])) <= 110
    assert ("takes a spill for success" in shown) == (program is size)


@pytest.mark.parametrize(
    ("program", "figures"),
    [(fragmentation, (100, 100, 100, 0)), (neighbour, (100, 60, 0, 150))],
)
@pytest.mark.parametrize("spill", ["auto", "off"])
def test_the_figures_are_those_from_before_the_request(program, figures, spill, tmp_path):
    play(program, tmp_path, mib=256, spill=spill, report="r.json")
    asked, live, stranded, outside = (f"{each}.0 MiB" if each else "0 B" for each in figures)
    assert first_shortage(tmp_path)["explanation"][0] == (
        f"{asked} was asked for; {live} was live, 0 B cached, {stranded} stranded between slices "
        f"and {outside} held outside the pools"
    )


def pad_each_block(cuda):
    for _ in range(150):
        cuda.try_allocate(MiB + 1)


def hold_200_mib(cuda):
    cuda.try_allocate(200 * MiB)


@pytest.mark.parametrize(
    ("program", "before", "advice", "after"),
    [
        (fragmentation, {}, CLOSE_GAPS, {"pool": "mapped"}),
        (fragmentation, {}, CLOSE_GAPS, {"pool": "exclusive"}),
        (pad_each_block, {"pool": "exclusive"}, "SPILLWAY_POOL=adaptive", {}),
        (hold_200_mib, {"device_limit": "128M"}, "a higher SPILLWAY_DEVICE_LIMIT", {}),
        (hold_200_mib, {"headroom": "100M"}, "a smaller SPILLWAY_HEADROOM", {"headroom": "50M"}),
    ],
)
def test_the_setting_that_it_names_does_help(program, before, advice, after, tmp_path):
    play(program, tmp_path, mib=256, report="r.json", **before)
    assert first_shortage(tmp_path)["explanation"][2].startswith(advice)
    assert "but" not in first_shortage(tmp_path)["explanation"][2]
    assert play(program, tmp_path, mib=256, report="off", **after).stderr == ""


def fragment_with_awkward_sizes(cuda):
    for pointer in [cuda.allocate(5 * MiB // 2) for _ in range(90)][::2]:
        cuda.free(pointer)
    cuda.try_allocate(120 * MiB)


def test_a_setting_that_may_not_be_enough_is_named_with_its_price(tmp_path):
    play(fragment_with_awkward_sizes, tmp_path, mib=256, report="r.json")
    assert "their rounding may take about 45.0 MiB" in first_shortage(tmp_path)["explanation"][2]
    assert "spills" in play(fragment_with_awkward_sizes, tmp_path, mib=256, pool="exclusive").stderr


def test_a_program_that_never_frees_is_told_that_it_may_leak(tmp_path):
    play(load_more_than_fits, tmp_path, mib=256, report="r.json")
    event = first_shortage(tmp_path)
    assert event["cause"] == "size" and "loads its data or leaks" in event["explanation"][2]
    shown = spillway(tmp_path, "show", "r.1.json").stdout
    assert "This may be a leak" in shown and "Run it twice as long" in shown


def test_one_report_names_the_request_and_the_likely_leak(tmp_path):
    options = {"mib": 256, "spill": "off", "stacks": 16, "report": "r.json"}
    run([SOLVER, "leak", "9000"], tmp_path, status=1, **options)
    shown = spillway(tmp_path, "show", "r.1.json").stdout
    assert re.search(
        rf"The request came from .*({place('assemble_matrix')}|{place('precondition')})", shown
    )
    assert re.search(
        rf"This is a leak: .*\n  Most of that is from {place('record_residual')}", shown
    )


def fail_in_a_call_that_cannot_spill(cuda):
    cuda.simulator("simcuda_occupy")(0, 256)
    assert cuda.result("cuMemCreate", *unpooled_calls(cuda)["cuMemCreate"]) == OUT_OF_MEMORY


def test_a_call_that_no_pool_serves_gets_a_report_too(tmp_path):
    play(
        fail_in_a_call_that_cannot_spill,
        tmp_path,
        mib=256,
        features="no-host-handles",
        report="r.json",
    )
    event = first_shortage(tmp_path)
    assert (
        event["cause"] == "neighbour" and event["bytes"] > 0 and "cuMemCreate" in event["message"]
    )


def be_refused_often(cuda):
    for extra in range(200):
        cuda.try_allocate(2**40 + extra)


def test_the_events_are_bounded_and_keep_the_first_and_the_last(tmp_path):
    play(be_refused_often, tmp_path, spill="off", report="r.json")
    report = exit_report(tmp_path)
    assert [event["bytes"] - 2**40 for event in report["events"]] == [0, 1, 2, *range(139, 200)]
    assert report["events_dropped"] == 136 and reasons_in(tmp_path) == ["exit", *["oom"] * 3]
    assert "Further requests were refused" in spillway(tmp_path, "show", "r.json").stdout
