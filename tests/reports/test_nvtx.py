"""A C++ program with containers, templates and NVTX: tests/clients/weights.cpp."""

import json
import os
import re
from ctypes import CDLL, CFUNCTYPE, POINTER, addressof, c_char_p, c_int, c_uint, c_void_p, cast

import pytest

from driver import Cuda
from harness import PROGRAMS, MiB, command_without_cuda, exit_report, run, spillway
from solver import place

RECORDING = {"stacks": 32, "report": "r.json"}


def rows(folder, *options):
    shown = json.loads(spillway(folder, "show", "r.json", "--json", *options).stdout)
    return [
        ([frame["function"] for frame in site["frames"]], site["bytes_at_peak"])
        for site in shown["processes"][0]["sites"]["device"]
    ]


@pytest.mark.parametrize("program", ["weights", "weights-unoptimised"])
def test_the_first_row_is_the_users_function_and_one_line_is_one_row(program, tmp_path):
    run([PROGRAMS / program], tmp_path, **RECORDING)
    shown = spillway(tmp_path, "show", "r.json").stdout
    assert re.search(
        rf"Call site\n +60\.0 MiB .* 2  {place('load_weights', 'weights')}\n"
        r" +fields.push_back\(std::make_shared<Field>\(30 \* MiB\)\);.*\n"
        r" +from main at \S+ and 1 other caller\n +12\.0 MiB .* 2  .*add_halo",
        shown,
    )
    assert [size for _, size in rows(tmp_path)] == [60 * MiB, 12 * MiB, 1000]
    everything = rows(tmp_path, "--all-frames")
    assert len(everything) == 5 and everything[0][0][0].startswith("Field")


def test_memory_is_grouped_by_range_and_threads_and_streams_have_their_names(tmp_path):
    run([PROGRAMS / "weights"], tmp_path, **RECORDING)
    assert sorted(rows(tmp_path, "--by=range")) == [
        (["(outside any range)"], 1000),
        (["[Gewichte für <b>]", "[set-up]"], 30 * MiB),
        (["[mesh: halos]"], 12 * MiB),
        (["[set-up]"], 30 * MiB),
    ]
    names = [stream["name"] for stream in exit_report(tmp_path)["streams"]]
    assert names == ["solver \x1b[2J", "halo exchange"]
    assert r"(solver \x1b[2J)" in spillway(tmp_path, "show", "r.json").stdout

    folded = spillway(tmp_path, "export", "r.json", "--format=folded").stdout
    assert re.search(
        r"(?m)^\[set-up\];\[Gewichte für <b>\];main at [^;]*;load_weights[^;]*$", folded
    )
    trace = json.loads(spillway(tmp_path, "export", "r.json", "--format=perfetto").stdout)
    (peak,) = (each["args"] for each in trace["traceEvents"] if each["ph"] == "i")
    assert {"bytes": 12 * MiB, "range": "[mesh: halos]"} in peak["ranges"]


def test_a_trace_has_a_named_streams_handle_and_not_its_name(tmp_path):
    run([PROGRAMS / "weights"], tmp_path, trace="t.csv", **RECORDING)
    (row,) = (each for each in (tmp_path / "t.csv").read_text().splitlines() if ",1000," in each)
    assert re.fullmatch(r".*,1000,0x[1-9a-f][0-9a-f]+", row)


def test_a_tool_that_was_set_already_still_gets_its_events(tmp_path):
    tool = {"NVTX_INJECTION64_PATH": PROGRAMS / "libnvtx_tool.so"}
    assert run([PROGRAMS / "weights"], tmp_path, **tool, **RECORDING).stdout == "set-up\n"
    (note,) = exit_report(tmp_path)["notes"]
    assert "libnvtx_tool.so gets them" in note
    assert rows(tmp_path, "--by=range") == [(["(outside any range)"], 72 * MiB + 1000)]


def test_without_stacks_the_environment_is_left_alone(tmp_path):
    assert "NVTX" not in run(["env"], tmp_path).stdout
    assert "NVTX" in run(["env"], tmp_path, stacks=1).stdout


def fork_a_worker_from_inside_a_range():
    """This stands in for NVTX itself, which hands its tool a table of places for functions."""
    slots = (c_void_p * 32)()
    table = (c_void_p * 32)(*(addressof(slots) + 8 * each for each in range(32)))

    @CFUNCTYPE(c_int, c_int, POINTER(c_void_p), POINTER(c_uint))
    def function_table(module, places, last):
        places[0], last[0] = addressof(table), 31
        return module == 1

    callbacks = (c_void_p * 2)(16, cast(function_table, c_void_p))
    export_table = CFUNCTYPE(c_void_p, c_uint)(lambda _: addressof(callbacks))
    assert CDLL(None).InitializeInjectionNvtx2(export_table)
    push = CFUNCTYPE(c_int, c_char_p)(slots[9])
    push(b"parent")
    if os.fork() == 0:
        push(b"worker")
        Cuda().allocate(1000)
        os._exit(0)
    assert os.wait()[1] == 0


def test_a_worker_that_was_forked_before_cuda_started_has_its_ranges(tmp_path):
    run(command_without_cuda(fork_a_worker_from_inside_a_range), tmp_path, **RECORDING)
    assert rows(tmp_path, "--by=range") == [(["[worker]", "[parent]"], 1000)]
