"""Folders, missing ranks, series from one process, and the shapes of `--json`."""

import json
import lzma
import re
import sys

import pytest

from harness import ROOT, SAMPLES, MiB, play, run, spillway, started
from solver import SOLVER, run_ranks


def test_a_folder_stands_for_its_reports_and_missing_ranks_are_named(tmp_path):
    files = run_ranks(tmp_path, [8] * 7, OMPI_COMM_WORLD_SIZE=99, WORLD_SIZE=10)
    (tmp_path / files.pop(2)).unlink()
    for name, content in {"notes.txt": "x", "package.json": "[]", "out.json": ""}.items():
        (tmp_path / name).write_text(content)
    shown = spillway(tmp_path, "show", ".", "--top=4").stdout
    assert shown == spillway(tmp_path, "show", *files, "--top=4").stdout
    assert "6 of 10 ranks" in shown and "There is no report of ranks 2, 7-9." in shown
    assert "and 2 more ranks" in shown
    job = json.loads(spillway(tmp_path, "show", ".", "--json").stdout)["job"]
    assert job["missing_ranks"] == [[2, 2], [7, 9]] and job["sites"]["device"][0]["requests"] == 6
    spillway(tmp_path, "html", ".", "-o", "page.html")
    assert "input reports" in spillway(tmp_path, "html", ".", "-o", files[0], status=2).stderr


def test_many_files_keep_their_order_and_their_faults_whichever_process_reads_them(tmp_path):
    report = json.loads((SAMPLES / "report-format-1-sites.json").read_text())
    for rank in range(100):
        report["process"] |= {"rank": rank, "pid": rank}
        (tmp_path / f"{rank:03}.json").write_text(json.dumps(report)[: 99 if rank == 90 else None])
    (tmp_path / "package.json").write_text("{}")
    done = spillway(tmp_path, "show", "--each", "--json", ".", status=2)
    assert re.fullmatch(r"spillway: ./090.json: not JSON.*\n", done.stderr)
    processes = json.loads(done.stdout)["processes"]
    assert [each["rank"] for each in processes] == [*range(90), *range(91, 100)]
    assert processes[0]["sites"] == processes[-1]["sites"] != {}


def test_a_series_from_one_process_is_a_trend(tmp_path):
    with started([SOLVER, "leak", "0"], tmp_path) as process:
        process.stdout.readline()
        for _ in range(11):
            for _ in range(2):  # At every second pause it holds the same busy blocks.
                print(140, file=process.stdin)
                process.stdout.readline()
            spillway(tmp_path, "snapshot", str(process.pid))
        shown = spillway(tmp_path, "show", ".", "--top=3").stdout
    assert re.findall(r"api after \S+ s +\S+ MiB +(\S+ \w+)", shown) == ["0 B", *["+43.8 MiB"] * 2]
    assert "and 8 more reports" in shown and shown.count("Device 0") == 1
    assert "This is a leak" in shown and "--stacks 32" in shown


def test_snapshot_asks_each_process_that_it_can(tmp_path):
    with started([SOLVER, "leak", "0"], tmp_path) as process:
        process.stdout.readline()
        done = spillway(tmp_path, "snapshot", "99999999", str(process.pid), status=2)
    assert done.stdout.endswith(f"{process.pid}.1.json\n") and "no process 99999999" in done.stderr


def allocate_in_many_threads(cuda):
    for _ in range(25):
        cuda.in_thread(lambda: cuda.allocate(1))


def test_a_long_list_is_cut_and_the_rest_counted(tmp_path):
    play(allocate_in_many_threads, tmp_path)
    shown = spillway(tmp_path, "show", ".").stdout
    assert shown.count("  thread ") == 10 and "and 15 more streams" in shown


@pytest.mark.parametrize(("piece", "limit"), [(b"{},", "objects"), (b"1.5,", "values")])
def test_a_small_file_that_unpacks_to_millions_of_things_gets_one_line(piece, limit, tmp_path):
    packed = lzma.compress(b"[", preset=0) + lzma.compress(piece * MiB, preset=0) * 60
    (tmp_path / "r.json.xz").write_bytes(packed)
    (line,) = spillway(tmp_path, "show", "r.json.xz", status=2).stderr.splitlines()
    assert "larger than a report can be" in line and limit in line


def keys_in(value):
    if isinstance(value, dict):
        return {*value, *(key for each in value.values() for key in keys_in(each))}
    return {key for each in value for key in keys_in(each)} if isinstance(value, list) else set()


def test_every_field_of_each_document_is_in_the_manual(tmp_path):
    manual = set(re.findall(r"`([\w]+)`", (ROOT / "docs/commands.md").read_text()))
    run([SOLVER, "leak", "4000"], tmp_path, mib=250, stacks=8, report="one/r.json")
    run_ranks(tmp_path, [8, 16])
    with started([SOLVER, "leak", "0"], tmp_path, report="off") as process:
        process.stdout.readline()
        for words in (
            ["show", "one"],
            ["show", "."],
            ["show", SAMPLES / "report-format-1-tensors.json"],
            ["diff", "r0.json", "r1.json"],
            ["check", "one"],
            ["replay", SAMPLES / "trace.csv"],
            ["doctor"],
            ["top", "--once"],
        ):
            output = spillway(tmp_path, *words, "--json", status=None).stdout
            assert output.isascii() and json.loads(output)["version"] == 1
            assert keys_in(json.loads(output)) - manual == set(), words


def test_a_launcher_that_only_started_cuda_is_no_rank(tmp_path):
    run_ranks(tmp_path, [8, 16])
    starts_cuda = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
    run([sys.executable, "-c", starts_cuda], tmp_path, report="launcher.json")
    assert (tmp_path / "launcher.json").exists()
    assert "2 ranks on 1 host" in spillway(tmp_path, "show", ".").stdout
