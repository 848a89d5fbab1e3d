"""What `show`, `diff` and `export` make of reports."""

import json
import re

import pytest

from harness import SAMPLES, MiB, exit_report, play, run, spillway
from solver import SOLVER, place, run_ranks
from test_causes import fragmentation


def test_a_jobs_ranks_are_merged_and_the_outlier_is_named_with_its_site(tmp_path):
    files = run_ranks(tmp_path, [80, 88, 4000, 72, 80], mib=250)
    assert len(files) == 6  # The outlier has spilled, and that report doesn't count twice.
    shown = spillway(tmp_path, "show", *files).stdout
    assert "5 ranks on 1 host" in shown and shown.count("Pool ") == 1
    assert re.search(r"leaked +2\.2 MiB +2\.5 MiB +125\.0 MiB +135\.0 MiB", shown)
    assert re.search(rf"135\.0 MiB +540 +540 +{place('record_residual')}", shown)
    assert re.search(
        r"The outlier is rank 2 \(pid \d+ on .*\): 125\.0 MiB leaked, "
        r"where the others' median is 2\.5 MiB\.\n"
        rf"  122\.5 MiB of the difference is from .*{place('record_residual')}",
        shown,
    )
    assert "1 rank spilled. The first was rank 2" in shown and "Also above" not in shown
    assert spillway(tmp_path, "show", "--each", *files).stdout.count("Pool ") == 6


def test_ranks_that_are_alike_have_no_outlier(tmp_path):
    shown = spillway(tmp_path, "show", *run_ranks(tmp_path, [80, 88, 72])).stdout
    assert "No rank stands out" in shown and "outlier" not in shown


def test_reports_of_separate_runs_are_shown_in_turn_unless_they_are_to_be_merged(tmp_path):
    for name in "ab":
        run([SOLVER, "leak", "8"], tmp_path, report=f"{name}.json")
    each = [spillway(tmp_path, "show", f"{name}.json").stdout for name in "ab"]
    assert spillway(tmp_path, "show", "a.json", "b.json").stdout == "\n".join(each)
    assert "2 ranks" in spillway(tmp_path, "show", "--merge", "a.json", "b.json").stdout
    assert "1 rank " in spillway(tmp_path, "show", "--merge", "a.json").stdout


def test_a_sound_program_has_no_findings(tmp_path):
    run([SOLVER, "leak", "7"], tmp_path, report="r.json")
    (process,) = json.loads(spillway(tmp_path, "show", "r.json", "--json").stdout)["processes"]
    (finding,) = process["findings"]
    assert finding["text"].endswith("It fitted.") and process["verdict"]["advice"] is None


def crowd_the_device(cuda):
    cuda.simulator("simcuda_occupy")(0, 400)
    fragmentation(cuda)


def test_findings_come_before_the_device_is_short(tmp_path):
    play(crowd_the_device, tmp_path, report="r.json")
    shown = spillway(tmp_path, "show", "r.json").stdout
    assert exit_report(tmp_path)["events"] == []
    assert re.search(r"\n10\d\.0 MiB of the .* is stranded between 51 live blocks", shown)
    assert "400.0 MiB of device 0 is held outside the pools" in shown
    assert "200.0 MiB on device 0 was never freed.\n  Run it with `spillway run --stacks" in shown


def test_show_lists_as_many_sites_and_frames_as_it_is_asked_to(tmp_path):
    run_ranks(tmp_path, [80])
    shown = spillway(tmp_path, "show", "r0.json", "--top=2", "--frames=2").stdout
    assert shown.count("    from ") == 2 and "and 2 more sites" in shown
    assert "above 0" in spillway(tmp_path, "show", "r0.json", "--top=0", status=2).stderr


def diff_of_sites(folder, *pairs):
    """Each site has (requests, live blocks, live MiB, peak MiB) in the old and new reports."""
    report = json.loads((SAMPLES / "report-format-1-sites.json").read_text())
    model = report["sites"][0]
    for name, figures in zip(["old.json", "new.json"], zip(*pairs)):
        report["sites"] = [
            model
            | {"frames": [model["frames"][0] | {"symbol": f"site{number}", "offset": number}]}
            | {
                "requests": requests,
                "number_allocs": blocks,
                "bytes_in_use": live * MiB,
                "bytes_in_use_peak": peak * MiB,
            }
            for number, (requests, blocks, live, peak) in enumerate(figures)
            if requests
        ]
        (folder / name).write_text(json.dumps(report))
    return re.findall(
        r"(?m)^ +(\S+ \S*B) .*  site(\d)", spillway(folder, "diff", "old.json", "new.json").stdout
    )


def test_diff_puts_lasting_growth_before_what_busy_sites_happen_to_hold(tmp_path):
    assert diff_of_sites(
        tmp_path,
        [(900, 0, 0, 500), (1800, 1, 500, 500)],  # busy
        [(0, 0, 0, 0), (1000, 1, 250, 250)],  # busy, and new
        [(10, 10, 10, 10), (12, 12, 12, 12)],  # never frees
        [(900, 9, 9, 10), (1800, 18, 18, 19)],  # forgets one in a hundred
        [(5, 5, 50, 50), (5, 1, 10, 50)],  # shrinks
        [(1, 1, 70, 70), (1, 1, 70, 70)],  # stays
    ) == [("+8.0 MiB", "3"), ("+2.0 MiB", "2"), ("+256.0 KiB", "1"), ("0 B", "0"), ("0 B", "4")]


def test_diff_compares_two_runs_and_does_without_stacks(tmp_path):
    run_ranks(tmp_path, [80, 160])
    said = spillway(tmp_path, "diff", "r0.json", "r1.json").stdout
    assert re.search(rf"growth, 2\.5 MiB, is from .*{place('record_residual')}", said)
    assert "different processes" in said
    assert "No call site shows" in spillway(tmp_path, "diff", "r0.json", "r0.json").stdout

    run([SOLVER, "leak", "8"], tmp_path, report="bare.json")
    said = spillway(tmp_path, "diff", "bare.json", "r1.json").stdout
    assert "from 256.0 KiB to 5.0 MiB" in said and "--stacks" in said and "Call site" not in said
    assert re.search(r"small on device 0 +\+4\.8 MiB", said)


@pytest.mark.parametrize(
    ("weight", "field"),
    [
        ("peak", "bytes_in_use_peak"),
        ("live", "bytes_in_use"),
        ("leaked", "bytes_leaked"),
        ("requests", "requests"),
    ],
)
def test_folded_stacks_start_at_main_and_add_up(weight, field, tmp_path):
    run_ranks(tmp_path, [80])
    spillway(tmp_path, "export", "r0.json", "--format=folded", f"--weight={weight}", "-o", "stacks")
    lines = (tmp_path / "stacks").read_text().splitlines()
    assert all(re.fullmatch(r"main at .*solver\.cpp:\d+ \d+", line) for line in lines)
    assert (
        sum(int(line.split()[-1]) for line in lines) == exit_report(tmp_path)["devices"][0][field]
    )


def test_the_perfetto_trace_has_the_timeline_the_peak_and_the_events(tmp_path):
    run_ranks(tmp_path, [4000], mib=250)
    report = exit_report(tmp_path)
    events = json.loads(spillway(tmp_path, "export", "r0.json", "--format=perfetto").stdout)[
        "traceEvents"
    ]
    assert all(each["pid"] == report["process"]["pid"] and each["ts"] >= 0 for each in events)
    counters = [each for each in events if each["ph"] == "C"]
    for series, field in ("live", "in_use"), ("reserved", "reserved"), ("spilled", "spilled"):
        assert (
            max(each["args"][series] for each in counters)
            == report["devices"][0][f"bytes_{field}_peak"]
        )
    assert counters[-1]["ts"] == round(report["timeline"][-1]["seconds"] * 1e6)
    peak, spill = (each for each in events if each["ph"] == "i")
    assert sum(site["bytes"] for site in peak["args"]["sites"]) == peak["args"]["bytes"]
    assert (
        spill["name"] == "spill"
        and spill["args"]["explanation"][1:] == report["events"][0]["explanation"]
    )
