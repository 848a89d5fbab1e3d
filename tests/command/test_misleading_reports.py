"""Inputs that other tools' users have met, and that must not get a wrong answer."""

import json
import os
import pickle
import signal
import sys

import pytest

import snapshots
from callers import CUPY, Caller
from driver import RESERVED
from harness import (
    SAMPLES,
    MiB,
    exit_report,
    play,
    run,
    spillway,
    verdict_in,
)
from snapshots import BASE, entry, frame, of_history
from solver import SOLVER


def spill_and_be_ended(cuda, ending):
    cuda.allocate(80 * MiB)
    cuda.allocate(890 * MiB)
    signal.raise_signal(ending)


def test_a_budget_that_a_killed_job_may_have_passed_is_not_called_kept(tmp_path):
    play(spill_and_be_ended, tmp_path, signal.SIGKILL.value, mib=64, status=-9, report="r.json")
    for budget in "--max-peak=100M", "--max-spilled=100M", "--max-leaked=1G":
        done = spillway(tmp_path, "check", "r.json", budget, status=2)
        assert done.stdout == "" and "before the process ended" in done.stderr
    spillway(tmp_path, "check", "r.json", "--max-peak=70M", status=1)
    run([SOLVER, "leak", "7"], tmp_path, report="whole.json")
    spillway(tmp_path, "check", "whole.json", "--baseline=r.1.json", status=2)


def test_the_name_that_was_asked_for_finds_the_report_of_a_signal(tmp_path):
    options = {"mib": 64, "report": "run.json"}
    play(spill_and_be_ended, tmp_path, signal.SIGTERM.value, status=-15, **options)
    done = spillway(tmp_path, "show", "run.json")
    assert done.stderr == "spillway: run.json was not written, so run.2.json is read instead\n"
    assert done.stdout == spillway(tmp_path, "show", "run.2.json").stdout
    assert "whole run: spillway show run.2.json" in spillway(tmp_path, "show", "run.1.json").stdout


def end_as_told(cuda):
    cuda.allocate(int(os.environ["SIZE"]) * MiB)
    if os.environ["SIZE"] != "1":
        signal.raise_signal(signal.SIGTERM)


def test_an_earlier_jobs_report_does_not_pass_for_one_that_a_signal_ended(tmp_path):
    play(end_as_told, tmp_path, report="run.json", SIZE=1)
    play(end_as_told, tmp_path, report="run.json", SIZE=50, status=-15)
    assert (
        "an earlier job"
        in spillway(tmp_path, "check", "run.json", "--max-peak=9M", status=1).stderr
    )
    play(end_as_told, tmp_path, report="run.json", SIZE=1)
    assert spillway(tmp_path, "check", "run.json", "--max-peak=9M").stderr == ""


def grow_a_cache(cuda):
    cupy = Caller(cuda, CUPY)
    for _ in range(64):
        cupy.refusals_of(2 * MiB)


@pytest.mark.parametrize("stacks", ["auto", 8])
def test_the_growth_of_a_cache_that_hides_its_arrays_cannot_be_judged(stacks, tmp_path):
    play(grow_a_cache, tmp_path, report="r.json", stacks=stacks)
    assert verdict_in(tmp_path)["cause"] == "unknown"
    assert "the cache of CuPy grew" in spillway(tmp_path, "check", "r.json", status=2).stderr
    spillway(tmp_path, "check", "r.json", "--max-leaked=200M")


def keep_a_cache_in_an_async_pool(cuda):
    pool, stream = cuda.new_pool(), cuda.new_stream()
    cuda.call(
        "cuMemFreeAsync", cuda.make("cuMemAllocFromPoolAsync", 400 * MiB, pool, stream), stream
    )
    cuda.call("cuStreamSynchronize", stream)
    cuda.allocate(MiB)
    assert cuda.pool_figure(pool, RESERVED) == 400 * MiB


def test_the_cache_of_the_programs_own_pool_is_no_neighbour(tmp_path):
    play(keep_a_cache_in_an_async_pool, tmp_path, report="r.json")
    (device,) = exit_report(tmp_path)["devices"]
    assert (device["bytes_outside"], device["bytes_native_cached"]) == (0, 400 * MiB)
    assert "another process" not in spillway(tmp_path, "show", "r.json").stdout


def rows_of(folder, snapshot):
    (folder / "s.pickle").write_bytes(pickle.dumps(snapshot))
    (process,) = json.loads(spillway(folder, "show", "--json", "s.pickle").stdout)["processes"]
    return {
        (each["frames"][0]["function"], each["frames"][0]["line"]): each["bytes_in_use"]
        for each in process["sites"]["tensors"]
    }


def test_generated_code_gives_a_row_for_each_of_the_users_lines(tmp_path):
    torch = "/venv/lib/python3.12/site-packages/torch"
    history = []
    for at in range(60):
        folder = "/tmp/torchinductor_user" if at % 2 else "/scratch/cache"
        generated = frame("call", 100 + at, f"{folder}/ab/c{'ab2' * 17}.py")
        if at < 40:
            callers = [frame("run", 7, f"{torch}/_inductor/utils.py"), frame("step", 10 + at // 20)]
        else:
            callers = [frame("apply", 7, f"{torch}/autograd/function.py")]
        history.append(entry("alloc", BASE + at * 512, 512, [generated, *callers]))
    expected = [("step", 10), ("step", 11), ("(the backward pass)", None)]
    assert rows_of(
        tmp_path,
        of_history([entry("segment_alloc", BASE, 2 * MiB), *history])
        | {"segments": [{"address": BASE, "total_size": 2 * MiB, "blocks": []}]},
    ) == dict.fromkeys(expected, 20 * 512)


def test_the_frames_of_a_snapshot_from_pytorch_2_0_are_found(tmp_path):
    history = [{"addr": BASE, "real_size": 500, "frames": [frame("load", 5)]}]
    block = {"size": 512, "state": "active_allocated", "history": history}
    segment = {"device": 0, "address": BASE, "total_size": 2 * MiB, "blocks": [block]}
    assert rows_of(tmp_path, {"segments": [segment], "device_traces": [[]]}) == {("load", 5): 512}


def test_the_device_that_ran_out_is_the_one_that_is_replayed_and_judged(tmp_path):
    snapshot = snapshots.training(steps=3)
    snapshot["segments"][0]["device"] = 1
    actions = ["alloc", "free_requested", "free_completed"] * 99
    snapshot["device_traces"] = [
        [entry(each, BASE, 512) for each in actions],
        snapshot["device_traces"][0],
    ]
    (tmp_path / "s.pickle").write_bytes(pickle.dumps(snapshot))
    done = spillway(tmp_path, "replay", "--json", "s.pickle")
    assert json.loads(done.stdout)["bytes_in_use_peak"] == 10 * MiB
    assert "only device 1 (the one that ran out of memory)" in done.stderr
    assert verdict_in(tmp_path, "s.pickle")["device"] == 1


def test_rmms_other_files_are_read_or_named_for_what_they_are(tmp_path):
    trace = SAMPLES / "trace.csv"
    (tmp_path / "t.csv").write_text(trace.read_text().replace(",free,", ",deallocate,"))
    assert (
        spillway(tmp_path, "replay", "t.csv").stdout == spillway(tmp_path, "replay", trace).stdout
    )
    assert "it is a trace, and not a report" in spillway(tmp_path, "show", trace, status=2).stderr
    said = spillway(tmp_path, "replay", SAMPLES / "report-format-1.json", status=2).stderr
    assert "it is a report, and not a trace" in said
    for line in (
        "[ 12345][10:00:00:000001][info  ] ----- RMM LOG BEGIN [PTDS DISABLED] -----",
        "[trace][12345][10:00:00:000002] [A][stream 0x1][256B][0x7f0000000000]",
    ):
        (tmp_path / "rmm_log.txt").write_text(f"{line}\n")
        for command in "show", "replay":
            assert "RMM's debug log" in spillway(tmp_path, command, "rmm_log.txt", status=2).stderr


def test_a_process_that_has_renamed_itself_has_its_title(tmp_path):
    """It writes over its own arguments, as setproctitle does."""
    code = """if True:
        import ctypes, driver
        start, end = map(int, open("/proc/self/stat").read().rpartition(")")[2].split()[45:47])
        ctypes.memmove(start, b"VLLM::EngineCore".ljust(end - start, b"\\0"), end - start)
        driver.Cuda().allocate(1)
    """
    run([sys.executable, "-c", code], tmp_path, report="r.json")
    assert exit_report(tmp_path)["process"]["command"] == ["VLLM::EngineCore"]

    earlier = json.loads((SAMPLES / "report-format-1.json").read_text())
    earlier["process"]["command"] = ["ray::Worker", *[""] * 200, "(and 9 more)"]
    (tmp_path / "earlier.json").write_text(json.dumps(earlier))
    assert spillway(tmp_path, "show", "earlier.json").stdout.startswith("ray::Worker\n")
