"""Tensors, their lines and PyTorch's own snapshots, under the real wheel."""

import gzip
import json
import pickle
import re

import pytest

from harness import BUILD, ROOT, MiB, exit_report, run, spillway
from page import expect, frame, hover, opened, plot_of
from test_pytorch import job

SCRIPT = ROOT / "tests/pytorch/leak_jobs.py"
(LINE,) = (at for at, text in enumerate(SCRIPT.read_text().splitlines(), 1) if "site:" in text)
LOGITS = f"train at {SCRIPT}:{LINE}"


def run_loop(folder, kind, **options):
    done = job(folder, kind, script=SCRIPT.name, mib=4096, report="r.json", **options)
    assert done.stderr == ""
    return json.loads(done.stdout)


def tensors_in(folder, file):
    shown = json.loads(spillway(folder, "show", "--json", file).stdout)
    return shown["processes"][0]["devices"][0]["tensors"]


def assert_figures_are_pytorchs(folder, figures):
    for name, its_own in figures.items():
        ours = json.loads((folder / f"{name}.json").read_text())["devices"][0]["tensors"]
        assert ours["bytes_in_use"] == its_own["allocated"]
        assert ours["bytes_reserved"] == its_own["reserved"]
        if not ours["expandable_segments"]:
            assert ours["bytes_fragmented"] == its_own["fragmented"]
        parts = (ours[f"bytes_{part}"] for part in ("in_use", "cached", "fragmented"))
        assert sum(parts) == its_own["reserved"]
        assert (ours["bytes_cached"] == 0) == (name == "emptied")

        snapshot = tensors_in(folder, f"{name}.pickle")
        assert snapshot["bytes_in_use"] == its_own["allocated"]
        assert snapshot["bytes_in_use_peak"] == its_own["peak"]
        assert ours["bytes_in_use_peak"] == its_own["peak"] or name == "wrapped"


def first_site_in(text):
    return re.search(r"Call site.*\n.*?  (\S+ at .*)", text)[1]


@pytest.mark.clients
@pytest.mark.parametrize("allocator", ["backend:native", "expandable_segments:True"])
def test_a_loop_that_keeps_its_logits_is_a_leak_at_their_line(allocator, browser, tmp_path):
    figures = run_loop(tmp_path, "leak", stacks=32, PYTORCH_CUDA_ALLOC_CONF=allocator)
    assert_figures_are_pytorchs(tmp_path, figures)
    for file in "early.json", "r.json":
        shown = spillway(tmp_path, "show", file).stdout
        assert first_site_in(shown) == LOGITS and "(the backward pass)" in shown
        assert re.search(rf"This is a leak: tensors .*\n.*{LOGITS}.*\n  logits = model", shown)
        assert "never freed" not in shown and "site-packages" not in shown
    for kind in "json", "pickle":
        grown = spillway(tmp_path, "diff", f"early.{kind}", f"late.{kind}").stdout
        assert re.search(rf"The most growth, (9\d|100)\.\d MiB, is from {LOGITS}", grown)
    by_range = spillway(tmp_path, "show", "r.json", "--by=range", "--top=99").stdout
    assert re.search(r"\[forward\]\n +in \[step 7\]", by_range) and "[step #]" in by_range
    assert LOGITS in spillway(tmp_path, "check", "r.json", status=1).stdout

    for file in "late.json", "late.pickle":
        assert LOGITS in spillway(tmp_path, "export", file, "--format=folded").stdout
        trace = json.loads(spillway(tmp_path, "export", file, "--format=perfetto").stdout)
        (peak,) = (each for each in trace["traceEvents"] if "peak of tensors" in each["name"])
        assert peak["args"]["bytes"] == figures["late"]["peak"]
        with opened(browser, tmp_path, file) as page:
            label = hover(page, "tensors", frame(page, "tensors", f"leak_jobs.py:{LINE}"))
            expect(label).to_contain_text(f"leak_jobs.py:{LINE}")
    with opened(browser, tmp_path, "r.json") as page:
        expect(hover(page, "timeline", plot_of(page, "timeline"))).to_contain_text("tensors")
        expect(page.locator("#grown")).to_contain_text("[forward]")
        expect(page.locator("#pinned")).to_contain_text("train")
        expect(page.locator("#peak")).to_be_hidden()  # It would show only PyTorch's cache.
        expect(page.locator("#grown")).not_to_contain_text("linear.py")
        page.check("#libraries")
        expect(page.locator("#grown")).to_contain_text("linear.py")
    replayed = json.loads(spillway(tmp_path, "replay", "--json", "late.pickle").stdout)
    assert replayed["bytes_in_use_peak"] == figures["late"]["peak"]
    assert "history starts after" in spillway(tmp_path, "show", "wrapped.pickle").stdout


@pytest.mark.clients
@pytest.mark.parametrize("stacks", [0, 32])
def test_the_same_loop_without_the_leak_is_not_called_one(stacks, tmp_path):
    assert_figures_are_pytorchs(tmp_path, run_loop(tmp_path, "tidy", stacks=stacks))
    for file in "early.json", "r.json":
        shown = spillway(tmp_path, "show", file).stdout
        assert (
            "No growth: tensors" in shown and "a leak" not in shown and "never freed" not in shown
        )
    assert exit_report(tmp_path)["devices"][0]["bytes_leaked"] > 200 * MiB  # the cache, as released
    spillway(tmp_path, "check", "r.json")


@pytest.mark.clients
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_a_job_that_frees_every_tensor_passes_without_stacks(allocator, tmp_path):
    job(tmp_path, "free_every_tensor", report="r.json", PYTORCH_CUDA_ALLOC_CONF=allocator)
    assert spillway(tmp_path, "check", "r.json").stdout.startswith("Passed")
    shown = spillway(tmp_path, "show", "r.json").stdout
    assert (
        "leak" not in shown.replace("leaked", "").replace("isn't a leak", "")
        and "twice as long" not in shown
    )


@pytest.mark.parametrize("stacks", [0, 4])
def test_ten_million_events_take_no_memory(stacks, tmp_path):
    done = run([BUILD / "bench/tensor_events", "10000000"], tmp_path, stacks=stacks)
    assert json.loads(done.stdout)["host_bytes"] < MiB
    tensors = exit_report(tmp_path)["devices"][0]["tensors"]
    assert tensors["requests"] > 5_000_000 and tensors["bytes_in_use"] == 64 * MiB


class RunsACommand:
    def __reduce__(self):
        return open, ("ran", "w")


def snapshot_of(**changes):
    block = {"size": 512, "state": "active_allocated", "frames": []} | changes
    return pickle.dumps({"segments": [{"address": 0, "total_size": 2 * MiB, "blocks": [block]}]})


REPEATED = {"address": 0, "total_size": 0, "blocks": [{"size": 0, "state": ""}] * 30_000}
DAMAGED = {
    "holds only data": pickle.dumps({"segments": [RunsACommand()]}),
    "truncated": snapshot_of()[:-9],
    "it lacks 'segments'": pickle.dumps({"weights": 1}),
    "out of range": snapshot_of(size=-1),
    "damaged": snapshot_of(frames=[{"filename": "a.py", "line": 1, "name": 5}]),
    "repeats the same data": pickle.dumps([REPEATED] * 30_000),
    "out of order": b"\x80\x02Nr\xff\xff\xff\x7f.",  # It asks for a table of 32 GiB.
}


@pytest.mark.parametrize("fault", [*DAMAGED, "256 MiB"])
def test_a_damaged_or_oversized_snapshot_gets_one_line(fault, tmp_path):
    oversized = gzip.compress(b"\x80" * 16 * MiB, 1) * 17 if fault not in DAMAGED else None
    (tmp_path / "s.pickle").write_bytes(oversized or DAMAGED[fault])
    for command in "show", "replay":
        (line,) = spillway(tmp_path, command, "s.pickle", status=2).stderr.splitlines()
        assert line.startswith("spillway: s.pickle: ") and fault in line
    assert not (tmp_path / "ran").exists()


def test_a_snapshot_without_a_history_has_what_is_live(tmp_path):
    (tmp_path / "s.gz").write_bytes(gzip.compress(snapshot_of()))
    tensors = tensors_in(tmp_path, "s.gz")
    assert (tensors["bytes_in_use"], tensors["bytes_fragmented"]) == (512, 2 * MiB - 512)
