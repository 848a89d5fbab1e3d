"""Call sites: what the library records, and the names that the command gives them."""

import ctypes
import json
import os
import re
import shutil
import subprocess

import pytest

from callers import PYTORCH, Caller
from driver import device_report
from figures import assert_sites_add_up
from harness import LIBRARY, PROGRAMS, MiB, exit_report, lacking, play, run, spillway, started
from solver import SOLVER, place
from test_sharing import unpooled_calls

RECORDING = {"stacks": 16, "report": "r.json"}


def folded(folder, *options, weight="leaked", **variables):
    done = spillway(
        folder, "export", "r.json", "--format=folded", f"--weight={weight}", *options, **variables
    )
    return done.stdout, done.stderr


def path_with(folder, tools):
    (folder / "tools").mkdir()
    for tool in tools:
        (folder / "tools" / tool).symlink_to(shutil.which(tool) or lacking(f"{tool} is missing"))
    return {"PATH": folder / "tools"}


@pytest.fixture(
    params=[[], pytest.param(["llvm-symbolizer"], marks=pytest.mark.clients)],
    ids=["binutils", "llvm"],
)
def symboliser(request, tmp_path):
    return path_with(tmp_path, ["addr2line", "c++filt", "nm", "readelf", *request.param])


def test_two_snapshots_and_diff_name_a_slow_leak_first(symboliser, tmp_path):
    with started([SOLVER, "leak", "0"], tmp_path, **RECORDING) as process:
        assert process.stdout.readline() == "waiting\n"
        paths = []
        for steps in 100, 40:
            print(steps, file=process.stdin)
            assert process.stdout.readline() == "waiting\n"
            paths.append(spillway(tmp_path, "snapshot", str(process.pid)).stdout.strip())
    assert paths == [str(tmp_path / "r.1.json"), str(tmp_path / "r.2.json")]

    lines = spillway(tmp_path, "diff", *paths, **symboliser).stdout.splitlines()
    leak = f"{place('record_residual')}, called from {place('solve')}"
    assert re.fullmatch(rf"The most growth, 1\.2 MiB, is from {leak}\.", lines[3])
    assert re.match(rf" +\+1\.2 MiB +\+1\.2 MiB +\+5 +\+5  {place('record_residual')}", lines[6])
    assert "device_array(MiB / 4);" in lines[7] and re.search(place("solve"), lines[8])
    # A busy site grew sixteen times as much, but only for the moment.
    assert re.match(r" +0 B +\+20\.0 MiB .*assemble_matrix", lines[10])


def test_each_site_has_its_figures(tmp_path):
    assert run([SOLVER, "leak", "80"], tmp_path, **RECORDING).stderr == ""
    report = exit_report(tmp_path)
    assert_sites_add_up(report)
    fields = "requests", "number_allocs", "bytes_at_peak", "bytes_leaked"
    assert [tuple(site[field] for field in fields) for site in report["sites"]] == [
        (1, 0, 96 * MiB, 0),
        (80, 0, 26 * MiB, 0),
        (80, 0, 7 * MiB, 0),
        (10, 10, 2 * MiB, 10 * MiB // 4),
    ]
    build_id = re.search(r"Build ID: (\w+)", run(["readelf", "-n", SOLVER], tmp_path).stdout)[1]
    innermost = {
        (site["frames"][0]["module"], site["frames"][0]["build_id"]) for site in report["sites"]
    }
    assert innermost == {(str(SOLVER), build_id)} and report["notes"] == []


def test_an_offset_is_the_last_byte_of_its_call(tmp_path):
    """The return address itself may belong to the next line, or the next function."""
    run([SOLVER, "leak", "8"], tmp_path, **RECORDING)
    code = run(["objdump", "-d", "--no-show-raw-insn", SOLVER], tmp_path).stdout
    returns = {int(at, 16) for at in re.findall(r"\t(?:call|bl).*\n +(\w+):", code)}
    frames = [frame for site in exit_report(tmp_path)["sites"] for frame in site["frames"]]
    offsets = {frame["offset"] for frame in frames if frame["module"] == str(SOLVER)}
    assert offsets and {offset + 1 for offset in offsets} <= returns


def test_the_depth_is_kept_and_none_loads_no_unwinder(tmp_path):
    run([SOLVER, "tree", "6"], tmp_path, stacks=3, report="r.json")
    assert [len(site["frames"]) for site in exit_report(tmp_path)["sites"]] == [3] * 4
    done = run([SOLVER, "tree", "6"], tmp_path, LD_DEBUG="files", report="r.json")
    assert exit_report(tmp_path)["sites"] == [] and "libunwind" not in done.stderr
    assert "--stacks 32" in folded(tmp_path, status=2)[1]


def test_without_libunwind_the_stacks_are_the_same_and_it_says_so(tmp_path):
    run([SOLVER, "leak", "80"], tmp_path, **RECORDING)
    expected = exit_report(tmp_path)["sites"]
    (tmp_path / "libunwind.so.8").write_text("not a library")
    done = run(
        [SOLVER, "leak", "80"], tmp_path, LD_LIBRARY_PATH=f"{tmp_path}:{PROGRAMS}/sim", **RECORDING
    )
    (line,) = done.stderr.splitlines()
    assert "libunwind can't be loaded" in line and "backtrace" in line
    report = exit_report(tmp_path)
    assert report["sites"] == expected and "slower unwinder" in report["notes"][0]


def look_for_libunwind(cuda):
    cuda.allocate(1)
    with open("/proc/self/maps") as maps:
        assert "libunwind" in maps.read() and not hasattr(ctypes.CDLL(None), "unw_backtrace")


def test_libunwind_stays_out_of_the_programs_symbols(tmp_path):
    play(look_for_libunwind, tmp_path, stacks=4)


def test_more_stacks_than_there_is_room_for_still_add_up(tmp_path):
    run([SOLVER, "tree", "17"], tmp_path, stacks=20, report="r.json")
    report = exit_report(tmp_path)
    assert_sites_add_up(report)
    assert len(report["sites"]) == 1024
    assert (report["sites"][-1]["frames"], report["sites"][-1]["requests"]) == ([], 2**17 - 1023)
    assert f"(other sites) {2**17 - 1023}\n" in folded(tmp_path)[0]


def test_a_library_is_named_after_another_has_taken_its_place(tmp_path):
    for name in "first.so", "second.so":
        shutil.copy(PROGRAMS / "libcaller.so", tmp_path / name)
    done = run(
        [SOLVER, "plugins", "./first.so", "./second.so", "./first.so"], tmp_path, **RECORDING
    )
    assert len(set(done.stdout.split())) == 1, "they must be loaded at one address"
    sites = exit_report(tmp_path)["sites"]
    assert {site["frames"][0]["module"]: site["requests"] for site in sites} == {
        str(tmp_path / "first.so"): 2,
        str(tmp_path / "second.so"): 1,
    }
    assert {site["frames"][0]["symbol"] for site in sites} == {"call_from_here"}


def make_native_allocations(cuda):
    for name in "cuMemAllocAsync", "cuMemCreate", "cuArray3DCreate_v2":
        cuda.call(name, *unpooled_calls(cuda)[name])
    cuda.make("cuMemAllocManaged", 1000, 1)
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    assert device_report()["bytes_leaked"] > 1000


def test_native_allocations_have_sites_too(tmp_path):
    play(make_native_allocations, tmp_path, stacks=8)
    assert_sites_add_up(exit_report(tmp_path))


def allocate_as_pytorch(cuda):
    assert Caller(cuda, PYTORCH).refusals_of(MiB) == 0


def test_under_a_framework_the_report_says_that_sites_are_its_segments(tmp_path):
    play(allocate_as_pytorch, tmp_path, **RECORDING)
    (note,) = exit_report(tmp_path)["notes"]
    assert note.startswith("PyTorch") and "segment" in note
    assert note in spillway(tmp_path, "show", "r.json").stdout and note in folded(tmp_path)[1]


def strip(*options):
    return lambda program: subprocess.run(["strip", *options, program], check=True)


def rebuild(program):
    """Another program, with other functions at those addresses."""
    program.unlink()
    shutil.copy(PROGRAMS / "lifecycle", program)


@pytest.mark.parametrize(
    ("original", "spoil", "note", "functions"),
    [
        (
            "solver",
            strip("--strip-debug"),
            "has no line numbers",
            ["main", "solve", "record_residual"],
        ),
        ("solver", strip("--keep-symbol=main"), "is stripped", ["main"]),
        ("solver", strip(), "is stripped", []),
        ("solver", os.unlink, "is missing", []),
        ("solver", rebuild, "is not the build that ran", []),
        ("solver-without-id", rebuild, "is not the build that ran", []),
    ],
)
def test_a_changed_binary_gets_a_note_and_no_wrong_name(
    original, spoil, note, functions, symboliser, tmp_path
):
    program = tmp_path / "solver"
    shutil.copy(PROGRAMS / original, program)
    run([program, "leak", "8"], tmp_path, **RECORDING)
    assert re.search(place("record_residual"), folded(tmp_path, **symboliser)[0])
    (tmp_path / "kept").mkdir()
    shutil.copy2(program, tmp_path / "kept")

    spoil(program)
    stack, said = folded(tmp_path, **symboliser)
    assert re.fullmatch(r"(([\w() ]+ at )?solver\+0x\w+[; ]){3}262144\n", stack)
    assert re.findall(r"(\w+)(?:\([^)]*\))? at ", stack) == functions
    assert said.startswith(f"spillway: {program} {note}") and said.count("\n") == 1
    assert f"{program} {note}" in spillway(tmp_path, "show", "r.json", **symboliser).stdout
    assert re.search(place("record_residual"), folded(tmp_path, "--binaries=kept", **symboliser)[0])


def test_a_separate_debug_file_is_used(symboliser, tmp_path):
    shutil.copy(SOLVER, tmp_path)
    for options in (
        ["--only-keep-debug", "solver", "solver.debug"],
        ["-S", "--add-gnu-debuglink=solver.debug", "solver"],
    ):
        run(["objcopy", *options], tmp_path)
    run(["./solver", "leak", "8"], tmp_path, **RECORDING)
    assert re.search(place("record_residual"), folded(tmp_path, **symboliser)[0])


def test_without_binutils_there_is_a_note(tmp_path):
    run([SOLVER, "leak", "8"], tmp_path, **RECORDING)
    stack, said = folded(tmp_path, **path_with(tmp_path, []))
    assert "solver+0x" in stack and "binutils" in said


def frame_in(module, function, folder):
    """A frame just inside the first function whose name starts so."""
    symbols = run(["nm", "-S", module], folder, preload=False).stdout
    start = re.search(rf"(?m)^(\w+) \w+ [TtWw] {function}", symbols)[1]
    build_id = re.search(r"Build ID: (\w+)", run(["readelf", "-n", module], folder).stdout)[1]
    return {"module": str(module), "build_id": build_id, "offset": int(start, 16) + 1, "symbol": ""}


@pytest.mark.clients
def test_the_frames_of_spillway_and_of_nvidias_runtime_are_hidden(tmp_path):
    """The real runtime can't start on the simulator, so this stack is made from its symbols."""
    run([SOLVER, "leak", "8"], tmp_path, **RECORDING)
    report, static = exit_report(tmp_path), PROGRAMS / "real_runtime"
    own = frame_in(LIBRARY, "spillway_trim", tmp_path)
    inner, entry, main = (
        frame_in(static, name, tmp_path) for name in ("libcudart_static_", "cudaMalloc$", "main$")
    )
    shared = {"module": "/absent/libcudart.so.12.9.79", "build_id": "00", "offset": 1, "symbol": ""}
    wrapper = shared | {"module": "/absent/libmine.so", "symbol": "cudaMallocMesh"}
    stacks = [own, inner, entry, main], [shared, shared, wrapper, main], [inner], [own, inner, main]
    for site, frames in zip(report["sites"], stacks):
        site |= {"frames": frames, "requests": 1}
    (tmp_path / "r.json").write_text(json.dumps(report))
    assert re.sub(
        r" at [^;\n]*(?=;| \d+\n)", "", folded(tmp_path, weight="requests")[0]
    ).splitlines() == [
        "(the CUDA runtime: raise SPILLWAY_STACKS to see its caller) 1",
        "main 2",
        "main;cudaMallocMesh 1",
    ]
