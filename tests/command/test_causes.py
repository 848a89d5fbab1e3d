"""A leak, fragmentation, a neighbour and sheer size each get their own verdict."""

import contextlib
import re

import pytest

import spillway as spillway_calls
from driver import OUT_OF_MEMORY
from harness import MiB, exit_report, play, reasons_in, reports, run, spillway, verdict_in
from judging import causes_named_in
from solver import SOLVER, place
from test_sharing import unpooled_calls

CLOSE_GAPS = "SPILLWAY_POOL=mapped returns the gaps to the driver, and SPILLWAY_POOL=exclusive"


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
    assert event["kind"] == reason
    for report in "r.1.json", "r.json":
        assert verdict_in(tmp_path, report)["cause"] == program.__name__
        assert causes_named_in(spillway(tmp_path, "show", report).stdout) == [program.__name__]

    # The library states facts, and says where to look.
    first, second, next_step = done.stderr.replace(f"{tmp_path}/", "").splitlines()
    assert causes_named_in(done.stderr) == [] and next_step.endswith("spillway show r.1.json")
    if reason == "oom":
        assert [second] == [f"spillway:   {line}" for line in event["explanation"]]
    else:
        assert "spills to host memory" in first and "slower" in second
        assert max(map(len, [first, second, next_step])) <= 110


@pytest.mark.parametrize(
    ("program", "figures"),
    [(fragmentation, (100, 100, 100, 0)), (neighbour, (100, 60, 0, 150))],
)
@pytest.mark.parametrize("spill", ["auto", "off"])
def test_the_figures_are_those_from_before_the_request(program, figures, spill, tmp_path):
    play(program, tmp_path, mib=256, spill=spill, report="r.json")
    asked, live, stranded, outside = (f"{each}.0 MiB" if each else "0 B" for each in figures)
    assert first_shortage(tmp_path)["explanation"][0] == (
        f"{asked} was asked for; {live} was live, 0 B cached, {stranded} stranded "
        "between live blocks "
        f"and {outside} held outside the pools"
    )


def pad_each_block(cuda):
    for _ in range(150):
        cuda.try_allocate(MiB + 1)


def keep_the_first_and_outgrow(cuda):
    cuda.allocate(4 * MiB)
    cuda.allocate(210 * MiB)


def hold_200_mib(cuda):
    cuda.try_allocate(200 * MiB)


@pytest.mark.parametrize(
    ("program", "before", "advice", "after"),
    [
        (fragmentation, {}, CLOSE_GAPS, {"pool": "mapped"}),
        (fragmentation, {}, CLOSE_GAPS, {"pool": "exclusive"}),
        (pad_each_block, {"pool": "exclusive"}, "Set SPILLWAY_POOL=adaptive", {}),
        (pad_each_block, {"mode": "dedicated"}, "Blocks share pages only in auto mode", {}),
        (
            keep_the_first_and_outgrow,
            {"initial_pool_size": "200M"},
            "Set a smaller SPILLWAY_INITIAL",
            {"initial_pool_size": "20M"},
        ),
        (hold_200_mib, {"device_limit": "128M"}, "Raise SPILLWAY_DEVICE_LIMIT", {}),
        (hold_200_mib, {"headroom": "100M"}, "Lower SPILLWAY_HEADROOM", {"headroom": "50M"}),
    ],
)
def test_the_setting_that_it_names_does_help(program, before, advice, after, tmp_path):
    play(program, tmp_path, mib=256, report="r.json", **before)
    given = verdict_in(tmp_path)["advice"]
    assert given.startswith(advice) and "but" not in given
    assert play(program, tmp_path, mib=256, report="off", **after).stderr == ""


def mix_lasting_and_passing_blocks(cuda, keeps_them_apart):
    passing = []
    for _ in range(200):
        with spillway_calls.persistent() if keeps_them_apart else contextlib.nullcontext():
            cuda.allocate(1000)
        passing.append(cuda.allocate(MiB))
    for each in passing:
        cuda.free(each)
    cuda.free(cuda.allocate(150 * MiB))


def test_a_persistent_window_helps_where_it_is_advised(tmp_path):
    options = {"mib": 256, "pool": "mapped", "report": "r.json"}
    play(mix_lasting_and_passing_blocks, tmp_path, False, **options)
    assert verdict_in(tmp_path)["advice"].startswith("Keep long-lived blocks apart")
    assert play(mix_lasting_and_passing_blocks, tmp_path, True, **options).stderr == ""


def fragment_with_awkward_sizes(cuda):
    for pointer in [cuda.allocate(5 * MiB // 2) for _ in range(90)][::2]:
        cuda.free(pointer)
    cuda.try_allocate(120 * MiB)


def test_a_setting_that_may_not_be_enough_is_named_with_its_price(tmp_path):
    play(fragment_with_awkward_sizes, tmp_path, mib=256, report="r.json")
    assert "whole pages may waste about 45.0 MiB" in verdict_in(tmp_path)["advice"]
    assert "spills" in play(fragment_with_awkward_sizes, tmp_path, mib=256, pool="exclusive").stderr


def test_a_program_that_never_frees_is_told_that_it_may_leak(tmp_path):
    play(load_more_than_fits, tmp_path, mib=256, report="r.json")
    verdict = verdict_in(tmp_path, "r.1.json")
    assert (verdict["cause"], verdict["missing"]) == ("unknown", "the end of the run")
    shown = spillway(tmp_path, "show", "r.1.json").stdout
    assert "This may be a leak" in shown and "Let it run twice as long" in shown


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
    assert event["bytes"] > 0 and "cuMemCreate" in event["message"]
    assert verdict_in(tmp_path)["cause"] == "neighbour"


def be_refused_often(cuda):
    for extra in range(200):
        cuda.try_allocate(2**40 + extra)


def test_the_events_are_bounded_and_keep_the_first_and_the_last(tmp_path):
    play(be_refused_often, tmp_path, spill="off", report="r.json")
    report = exit_report(tmp_path)
    assert [event["bytes"] - 2**40 for event in report["events"]] == [0, 1, 2, *range(139, 200)]
    assert report["events_dropped"] == 136 and reasons_in(tmp_path) == ["exit", *["oom"] * 3]
    assert "Further requests were refused" in spillway(tmp_path, "show", "r.json").stdout
