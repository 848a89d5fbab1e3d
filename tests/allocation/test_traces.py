"""Recorded workloads, replayed through the preloaded library. They hold it to its counts.

The replays need the traces, and require the figures in PUBLISHED. The README and the manual are
compared with that table even where there are no traces.
"""

import functools
import json
import lzma
import re
from statistics import geometric_mean
from typing import NamedTuple

import pytest

from harness import BUILD, PROGRAMS, ROOT, MiB, exit_report, run, spillway, verdict_in
from spillway.readers.trace import read as read_trace

TRACES = ROOT.parent / "shared" / "traces"


class Figure(NamedTuple):
    """The geometric mean over the traces and the worst trace, as docs/performance.md has them."""

    row: str
    mean: str
    worst: str

    def __str__(self):
        return f"{self.mean} ({self.worst})"


HELD, SMALLEST = "Held / peak live", "Smallest device / peak live"
PUBLISHED = {
    "adaptive": {
        "held": Figure(HELD, "1.10", "1.32"),
        "smallest": Figure(SMALLEST, "1.020", "1.058"),
        "driver": Figure("Requests that reach the driver", "0.48%", "2.3%"),
        "tight": Figure(
            "The same on a device of 1.15 \N{MULTIPLICATION SIGN} peak live", "2.3%", "27%"
        ),
    },
    "mapped": {
        "held": Figure(HELD, "1.06", "1.16"),
        "smallest": Figure(SMALLEST, "1.007", "1.032"),
        "calling": Figure("Requests that make a driver call", "0.71%", "3.2%"),
    },
}


def rounded_like(text, value):
    """Writes `value` with as many decimals as `text` has, and as a percentage if that is one."""
    decimals = len(text.rstrip("%").partition(".")[2])
    return f"{value:.{decimals}{'%' if text.endswith('%') else 'f'}}"


def shortened(text, decimals):
    return f"{float(text.rstrip('%')):.{decimals}f}" + "%" * text.endswith("%")


README_CLAIM = (
    f"holds {PUBLISHED['adaptive']['held'].mean} times the live bytes, and sends "
    f"{shortened(PUBLISHED['adaptive']['driver'].mean, 1)} of requests to the driver"
)


def figures_of(pool):
    figures = "; ".join(f"{each.row}: {each}" for each in PUBLISHED[pool].values())
    return f"the figures of the {pool} pool in docs/performance.md [{figures}]"


def needs_traces(unchecked):
    reason = f"NOT CHECKED, as there are no traces in {TRACES}: {unchecked}"
    return pytest.mark.skipif(not any(TRACES.glob("*.csv.xz")), reason=reason)


def assert_as_published(pool, **values_by_trace):
    measured = {
        name: figure._replace(
            mean=rounded_like(figure.mean, geometric_mean(values_by_trace[name])),
            worst=rounded_like(figure.worst, max(values_by_trace[name])),
        )
        for name, figure in PUBLISHED[pool].items()
    }
    assert measured == PUBLISHED[pool], "update PUBLISHED, the README and docs/performance.md"


def column_in_manual(heading, column):
    """The cells of one column, by row, in the first table under a heading."""
    page = (ROOT / "docs/performance.md").read_text()
    table = re.search(r"(?m)(^\|.*\n)+", page.split(f"# {heading}\n")[1])[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    return {row[0]: row[rows[0].index(column)] for row in rows[2:]}


def test_the_readme_gives_the_figures_that_the_replays_require():
    assert README_CLAIM in " ".join((ROOT / "README.md").read_text().split())


def test_the_manual_gives_the_figures_that_the_replays_require():
    held, smallest, driver, tight = PUBLISHED["adaptive"].values()
    rough = Figure(smallest.row, shortened(smallest.mean, 2), shortened(smallest.worst, 2))
    # The second table has the default pool's share of requests under another name.
    calling = driver._replace(row=PUBLISHED["mapped"]["calling"].row)
    columns = {
        ("Figures", "Spillway"): [held, rough, driver, tight],
        ("The other pools", "`adaptive`"): [held, smallest, calling],
        ("The other pools", "`mapped`"): PUBLISHED["mapped"].values(),
    }
    for place, figures in columns.items():
        cells = column_in_manual(*place)
        assert [cells[each.row] for each in figures] == [str(each) for each in figures], place


@functools.cache
def answers_for(trace):
    return json.loads(spillway(TRACES, "replay", "--json", trace).stdout)


@needs_traces(f"the README's '{README_CLAIM}', and {figures_of('adaptive')}")
def test_no_blocks_overlap_little_is_held_and_few_requests_reach_the_driver(tmp_path):
    traces = sorted(TRACES.glob("*.csv.xz"))
    assert len(traces) >= 12
    shares, held, smallest, shares_when_tight = [], [], [], []
    for trace in traces:
        rows = lzma.decompress(trace.read_bytes())
        done = run([PROGRAMS / "replay"], tmp_path, stdin=rows, mib=80 * 1024, report="r.json")
        seen = json.loads(done.stdout)
        (device,) = exit_report(tmp_path)["devices"]
        assert device["requests"] == seen["requests"] == rows.count(b",allocate,")
        assert device["driver_allocs"] == seen["driver_allocs"]
        assert device["bytes_in_use_peak"] == seen["peak_live"]
        assert device["bytes_reserved_peak"] == seen["peak_held"]
        assert device["bytes_spilled_peak"] == device["bytes_leaked"] == 0
        shares.append(seen["driver_allocs"] / seen["requests"])
        held.append(seen["peak_held"] / seen["peak_live"])

        adaptive = answers_for(trace)["policies"]["adaptive"]
        assert adaptive["bytes_reserved_peak"] == seen["peak_held"]
        smallest.append(adaptive["smallest_device"] / seen["peak_live"])
        for size in adaptive["smallest_device"], seen["peak_live"] * 115 // 100:
            run([PROGRAMS / "replay"], tmp_path, stdin=rows, mib=size // MiB, report="r.json")
            (device,) = exit_report(tmp_path)["devices"]
            assert device["pools"]["spill"]["pages_peak"] == 0
        shares_when_tight.append(device["driver_allocs"] / device["requests"])
    assert geometric_mean(shares) <= 0.008 and geometric_mean(shares_when_tight) <= 0.05
    assert geometric_mean(held) <= 1.12
    assert geometric_mean(smallest) <= 1.04 and max(smallest) <= 1.10
    assert_as_published(
        "adaptive", held=held, smallest=smallest, driver=shares, tight=shares_when_tight
    )


@needs_traces(figures_of("mapped"))
def test_mapped_pools_need_little_more_than_is_live_and_seldom_call_the_driver(tmp_path):
    smallest, held, calling = [], [], []
    for trace in sorted(TRACES.glob("*.csv.xz")):
        answers = answers_for(trace)
        mapped = answers["policies"]["mapped"]
        smallest.append(mapped["smallest_device"] / answers["bytes_in_use_peak"])
        rows, options = lzma.decompress(trace.read_bytes()), {"pool": "mapped", "report": "r.json"}
        run(
            [PROGRAMS / "replay"],
            tmp_path,
            stdin=rows,
            mib=mapped["smallest_device"] // MiB,
            **options,
        )
        assert exit_report(tmp_path)["devices"][0]["pools"]["spill"]["pages_peak"] == 0

        steps = read_trace(str(trace)).steps.tobytes()
        command = [BUILD / "gpu/contest", "driver", "once"]
        seen = json.loads(run(command, tmp_path, stdin=steps, mib=80 * 1024, **options).stdout)
        assert seen["peak_held"] == mapped["bytes_reserved_peak"]
        assert seen["driver_allocs"] == mapped["driver_allocs"]
        assert 0 < seen["calling_requests"] < 0.037 * answers["requests"], trace
        held.append(seen["peak_held"] / answers["bytes_in_use_peak"])
        calling.append(seen["calling_requests"] / answers["requests"])
    assert geometric_mean(smallest) <= 1.02 and max(smallest) <= 1.05
    assert_as_published("mapped", held=held, smallest=smallest, calling=calling)


@needs_traces("that the verdict gives no recorded job a fault that it lacks")
def test_no_recorded_job_is_given_a_fault_that_it_lacks(tmp_path):
    """A trace has no stacks, so what piles up in one may be a step's layers or a loop's results."""
    for trace in TRACES.glob("*.csv.xz"):
        rows = lzma.decompress(trace.read_bytes())
        done = run([PROGRAMS / "replay"], tmp_path, stdin=rows, mib=80 * 1024, report="r.json")
        peak, verdict = json.loads(done.stdout)["peak_live"], verdict_in(tmp_path)
        assert (verdict["cause"], verdict["bytes_needed"]) == ("none", peak), trace
        for percent in 50, 90:
            options = {"mib": peak * percent // 100 // MiB, "spill": "off", "report": "r.json"}
            run([PROGRAMS / "replay"], tmp_path, status=1, stdin=rows, **options)
            figures = exit_report(tmp_path)["events"][0]["figures"]
            right = ["fragmentation"] if figures["fits_without_pools"] else ["size", "unknown"]
            assert verdict_in(tmp_path)["cause"] in right, (trace, percent)
