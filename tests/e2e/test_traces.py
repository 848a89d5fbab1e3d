"""Recorded workloads, replayed through the preloaded library. `-s` shows the figures."""

import json
import lzma
from statistics import geometric_mean

import pytest

from harness import PROGRAMS, ROOT, exit_report, run

TRACES = ROOT.parent / "shared" / "traces"


@pytest.mark.skipif(not TRACES.is_dir(), reason=f"the allocation traces are not in {TRACES}")
def test_no_blocks_overlap_and_few_requests_reach_the_driver(tmp_path):
    traces = sorted(TRACES.glob("*.csv.xz"))
    assert len(traces) >= 12
    shares, held = [], []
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
        print(f"{trace.name:34} {shares[-1]:6.2%} reach the driver, held / live {held[-1]:.2f}")
    print(f"geometric means: {geometric_mean(shares):.2%}, {geometric_mean(held):.2f}")
    assert geometric_mean(shares) <= 0.02
