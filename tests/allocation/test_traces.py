"""Recorded workloads, replayed through the preloaded library. They hold it to its counts."""

import functools
import json
import lzma
from statistics import geometric_mean

import pytest

from harness import BUILD, PROGRAMS, ROOT, MiB, exit_report, run, spillway, verdict_in
from spillway.readers.trace import read as read_trace

TRACES = ROOT.parent / "shared" / "traces"
pytestmark = pytest.mark.skipif(
    not TRACES.is_dir(), reason=f"the allocation traces are not in {TRACES}"
)


@functools.cache
def answers_for(trace):
    return json.loads(spillway(TRACES, "replay", "--json", trace).stdout)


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


def test_mapped_pools_need_little_more_than_is_live_and_seldom_call_the_driver(tmp_path):
    smallest = []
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
    assert geometric_mean(smallest) <= 1.02 and max(smallest) <= 1.05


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
