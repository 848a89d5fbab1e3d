"""Persistent and dedicated blocks: by window, by rule and by setting. And the Python interface."""

import ctypes
import json
import shutil
from ctypes import byref, c_uint64

import pytest

import spillway
from callers import PYTORCH, Caller
from driver import OUT_OF_MEMORY, RELAXED, device_report, spillway_report
from figures import live
from harness import PAGE_SOURCES, PROGRAMS, MiB, exit_report, play, run, warnings_in
from harness import spillway as command


def pool_of(allocate):
    before = live(device_report()) if spillway_report()["devices"] else {}
    allocate()
    (name,) = (name for name, count in live(device_report()).items() if count != before.get(name))
    return name


def test_a_new_threads_first_allocation_honours_its_window(tmp_path):
    (stream,) = json.loads(run([PROGRAMS / "windows"], tmp_path).stdout)["streams"]
    assert stream["pools"]["persistent"]["usage"]["number_allocs"] == 1
    assert live(stream) == {"persistent": 1024, "small": 3000}
    others = [live(each) for each in exit_report(tmp_path)["streams"] if each["id"] != stream["id"]]
    assert others == [{"small": 2000}, {"small": 4000}]
    (path,) = tmp_path.glob("*.json")
    assert "persistent" in command(tmp_path, "show", path).stdout


def test_that_program_runs_without_the_preload(tmp_path):
    done = run([PROGRAMS / "windows"], tmp_path, preload=False)
    assert done.stdout == done.stderr == ""


def nest_windows(cuda, outside, automatic):
    def here():
        return pool_of(lambda: cuda.allocate(1000))

    def recurse(depth):
        with spillway.mode(depth % 3):
            if depth < 200:
                recurse(depth + 1)
            assert depth % 41 or here() == [automatic, "persistent", "dedicated"][depth % 3]

    recurse(0)
    with pytest.raises(KeyError), spillway.persistent():
        assert cuda.in_thread(here) == outside
        raise KeyError
    assert here() == outside
    assert spillway.dedicated()(here)() == "dedicated"
    with spillway.persistent(), cuda.capturing(cuda.new_stream(), RELAXED):
        assert here() == "persistent"


@pytest.mark.any_driver
@pytest.mark.parametrize(
    ("options", "outside", "automatic"),
    [
        ({}, "small", "small"),
        ({"mode": "dedicated"}, "dedicated", "small"),
        ({"mode": "persistent", "pool": "async"}, "persistent", "async"),
        ({"pool": "mapped"}, "mapped", "mapped"),
    ],
)
def test_windows_nest_and_override_the_setting(options, outside, automatic, tmp_path):
    assert play(nest_windows, tmp_path, outside, automatic, **options).stderr == ""


def misuse_windows(cuda):
    library = ctypes.CDLL(None)
    for _ in range(2):
        library.spillway_pop_mode()
        with spillway.persistent():
            library.spillway_push_mode(7)
            assert pool_of(lambda: cuda.allocate(1)) == "persistent"
            library.spillway_pop_mode()
            for _ in range(1500):
                spillway.push_mode("dedicated")
            assert pool_of(lambda: cuda.allocate(1)) == "dedicated"
            for _ in range(1500):
                spillway.pop_mode()
            assert pool_of(lambda: cuda.allocate(1)) == "persistent"
    with pytest.raises(ValueError, match="the modes are auto, persistent, dedicated"):
        spillway.push_mode("forever")
    assert pool_of(lambda: cuda.allocate(1)) == "small"


def test_each_misuse_costs_one_line_and_windows_still_pair_up(tmp_path):
    lines = play(misuse_windows, tmp_path).stderr.splitlines()
    words = [
        "has no open mode scope",
        "spillway_push_mode(7) changes nothing",
        "inside 1024 nested",
    ]
    assert len(lines) == 3 and all(word in line for word, line in zip(words, lines))


def use_a_huge_temporary(cuda, mode):
    if mode:
        with spillway.mode(mode):
            block = cuda.allocate(900 * MiB)
        if mode == "dedicated":
            cuda.free(block)
            assert cuda.figure("used") == 0
    cuda.allocate(3 * MiB)
    print(device_report()["pools"]["adaptive"]["usage"]["bytes_reserved"])


def test_a_dedicated_block_goes_back_and_neither_mode_changes_the_page_size(tmp_path):
    modes = [None, "persistent", "dedicated"]
    sizes = {play(use_a_huge_temporary, tmp_path, mode, mib=81920).stdout for mode in modes}
    assert sizes == {f"{30 * MiB}\n"}


def call_through(cuda, *libraries):
    """Each library calls the next, and the last one calls the driver."""
    outer, *inner = libraries
    if not inner:
        assert outer.refusals_of(1000) == 0
        return
    # The outer one passes on its other three arguments, and then a zero.
    call = inner[0].library.call_from_here
    answer = c_uint64()
    allocate = ctypes.cast(cuda.library.cuMemAlloc_v2, ctypes.c_void_p)
    assert outer.library.call_from_here(call, allocate, byref(answer), c_uint64(1000)) == 0


def follow_rules(cuda):
    cuda.allocate(1000)  # The libraries are loaded later, and cached memory could serve them.
    weights, scratch, plain, exempt = (
        Caller(cuda, name)
        for name in ("libweights.so.9", "work/libscratch.so", "libother.so", "libweights_tmp.so")
    )
    for libraries, expected in [
        ([weights], "persistent"),
        ([scratch], "dedicated"),
        ([plain], "small"),
        ([exempt], "small"),
        ([plain, weights], "persistent"),
        ([weights, plain], "persistent"),
        ([weights, scratch], "dedicated"),
        ([weights, exempt], "small"),
    ]:
        assert pool_of(lambda each=libraries: call_through(cuda, *each)) == expected
    assert pool_of(lambda: cuda.allocate(1000)) == "small"
    with spillway.mode("auto"):
        assert pool_of(lambda: weights.refusals_of(1000)) == "small"


def test_a_rule_sends_one_librarys_allocations_to_its_pool(tmp_path):
    rules = "auto:libweights_tmp*,persistent:libweights*,dedicated:*/work/*,resident:libtypo"
    assert play(follow_rules, tmp_path, rules=rules).stderr == ""
    (note,) = exit_report(tmp_path)["notes"]
    assert "'libtypo' of SPILLWAY_RULES" in note


@pytest.mark.parametrize(
    ("rules", "expected"),
    [("dedicated:win*", {"persistent", "dedicated"}), ("dedicated:lib*", {"persistent", "small"})],
)
def test_the_programs_own_calls_follow_only_its_own_rule(rules, expected, tmp_path):
    run([shutil.copy(PROGRAMS / "windows", tmp_path)], tmp_path, rules=rules)
    assert set(live(exit_report(tmp_path)["devices"][0])) == expected


def ask_for_too_much(cuda):
    mine = Caller(cuda, "libmine.so")
    assert mine.refusals_of(1020 * MiB) == 0  # out of the headroom
    assert mine.result("cuMemAlloc_v2", 100 * MiB) == OUT_OF_MEMORY
    assert pool_of(lambda: cuda.allocate(100 * MiB)) == "spill"


def test_a_resident_library_never_spills(tmp_path):
    refusal, _ = warnings_in(play(ask_for_too_much, tmp_path, rules="resident:libmine*"))
    assert "SPILLWAY_RULES makes resident" in refusal


def export_plain_blocks(cuda):
    cuda.free(cuda.allocate(3 * MiB))
    for name in "libnccl.so.2", "libmine.so":
        caller = Caller(cuda, name)
        assert caller.refusals_of(3 * MiB) == 0
        cuda.export(caller.answer.value)
    for mode in "persistent", "dedicated":
        with spillway.mode(mode):
            cuda.export(cuda.allocate(3 * MiB))


@pytest.mark.parametrize("pool", PAGE_SOURCES)
def test_resident_blocks_and_those_of_a_mode_can_always_be_exported(pool, tmp_path):
    assert play(export_plain_blocks, tmp_path, pool=pool, rules="resident:libmine*").stderr == ""


def free_as_pytorch(cuda):
    pytorch = Caller(cuda, PYTORCH)
    with spillway.persistent():
        assert pool_of(lambda: pytorch.refusals_of(20 * MiB)) == "persistent"
    cuda.free(pytorch.answer.value)
    assert cuda.figure("used") == 0


def test_a_frameworks_persistent_segment_still_goes_back_at_once(tmp_path):
    play(free_as_pytorch, tmp_path)


def use_the_python_interface(cuda, preloaded):
    with spillway.persistent():
        cuda.free(cuda.allocate(4 * MiB))
    for _ in range(300):  # The report outgrows the first buffer.
        cuda.make("cuMemAllocAsync", 1, cuda.new_stream())
    assert spillway.trim() == 4 * MiB * preloaded and spillway.pool_handle() is None
    if preloaded:
        assert [len(spillway.report(each)["streams"]) for each in ("process", "thread")] == [301, 1]
    else:
        assert spillway.report() is None


@pytest.mark.parametrize("preload", [True, False])
def test_the_python_interface_works_with_and_without_the_preload(preload, tmp_path):
    assert play(use_the_python_interface, tmp_path, preload, preload=preload).stderr == ""
