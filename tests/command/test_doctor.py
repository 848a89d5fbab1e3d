"""`spillway doctor`: on sound machines, on one with no GPU, and on broken ones."""

import os
import re
import shutil

import pytest

from harness import BUILD, LIBRARY, PROGRAMS, TIERS, exit_report, finds_a_driver, run, spillway


def doctor(folder, *options, status=0, **variables):
    """Returns the findings by their labels, and the steps."""
    done = spillway(folder, "doctor", *options, status=status, **variables)
    findings, steps = done.stdout.split("\nNext:\n")
    assert done.stderr == ""
    return {line[:11].strip(): line[11:] for line in findings.splitlines()}, steps


@pytest.mark.any_driver
def test_a_sound_machine_is_ready_and_no_file_is_written(tmp_path):
    found, steps = doctor(tmp_path, trace="t.csv", report="out/", initial_pool_size="50%")
    assert found["Library"] == f"{LIBRARY} loads" and "SPILLWAY_TRACE=t.csv" in found["Settings"]
    assert found["Reports"] == f"go to {tmp_path}/out" and not os.listdir(tmp_path)
    assert found["Stacks"].startswith("can be recorded") and found["pinned"] == "works"
    assert found["spills"].startswith("go to") and "spillway run --" in steps


def test_it_lists_the_driver_and_each_device(tmp_path):
    found, _ = doctor(tmp_path, devices=2, mib=3072, features="no-mappings")
    assert found["Driver"] == f"{PROGRAMS}/sim/libcuda.so.1, for CUDA 13.0"
    assert found["Device 0"] == found["Device 1"] == "Simulated GPU, 3.0 GiB"
    assert found["pools"].startswith(
        "SPILLWAY_POOL=mapped doesn't work: the device doesn't support virtual"
    )


@pytest.mark.parametrize(
    ("features", "sam", "managed"),
    [
        ("sam,managed", "works", "works"),
        ("managed", "doesn't work: the device can't address pageable memory", "works"),
        ("", "doesn't work", "doesn't work: the device doesn't support concurrent managed access"),
        (
            "sam,managed,coherent",
            "is used only if SPILLWAY_SPILL names it: the GPU isn't a NUMA",
            "works",
        ),
        (
            "sam,sam-refuses-cuMemsetD16Async",
            "doesn't work: cuMemsetD16Async returned CUDA_",
            "doesn't",
        ),
        (
            "sam,managed,sam-drops-cuMemcpy2D_v2",
            "doesn't work: cuMemcpy2D produced the wrong",
            "works",
        ),
    ],
)
def test_it_says_why_a_tier_fails_and_names_the_one_that_a_run_takes(
    features, sam, managed, tmp_path
):
    found, _ = doctor(tmp_path, features=features)
    assert found["sam"].startswith(sam) and found["managed"].startswith(managed)
    run([PROGRAMS / "outgrow"], tmp_path, mib=64, features=features)
    tier = exit_report(tmp_path)["devices"][0]["spill_tier"]
    assert found["spills"].startswith(f"go to host memory ({tier})")


@pytest.mark.parametrize(
    ("options", "status", "why", "step"),
    [
        ({"features": "sam,integrated"}, 0, "nowhere to spill to", "Pools and reports still work"),
        ({"features": "managed", "spill": "sam"}, 1, "pageable memory", "Unset SPILLWAY_SPILL"),
        ({"spill_limit": "1M"}, 1, "SPILLWAY_SPILL_LIMIT, which is 1.0 MiB", "SPILL_LIMIT"),
        ({"spill": " Off"}, 0, "SPILLWAY_SPILL is off", "spillway run --"),
    ],
)
def test_it_says_why_nothing_can_spill(options, status, why, step, tmp_path):
    found, steps = doctor(tmp_path, status=status, **options)
    assert found["spills"].startswith("are refused: ") and why in found["spills"] and step in steps


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"device_limit": "4Q"}, "SPILLWAY_DEVICE_LIMIT='4Q' is not valid"),
        ({"report": "/dev/null/r.json"}, "Set SPILLWAY_REPORT to a folder"),
    ],
)
def test_a_bad_setting_is_a_fault_and_the_rest_is_still_checked(options, step, tmp_path):
    found, steps = doctor(tmp_path, status=1, **options)
    assert step in steps and "spillway run" not in steps and found["sam"] == "works"


def test_it_says_what_stacks_lack(tmp_path):
    (tmp_path / "libunwind.so.8").write_text("not a library")
    (tmp_path / "json.py").write_text("raise SystemExit('a module of the user')")
    found, steps = doctor(tmp_path, LD_LIBRARY_PATH=f".:{PROGRAMS}/sim", PATH=tmp_path)
    assert "but slowly, as libunwind can't be loaded" in found["Stacks"]
    assert "install libunwind" in steps and "install binutils" in steps


def test_with_no_driver_it_checks_the_rest_and_says_where_to_go(tmp_path):
    if finds_a_driver("", tmp_path):
        pytest.skip("this machine has a driver")
    found, steps = doctor(tmp_path, LD_LIBRARY_PATH="")
    assert found["Driver"].startswith("none") and found["Stacks"] == "can be recorded"
    assert "--gpus all" in steps and "spillway run" not in steps


@pytest.mark.clients
def test_nvidias_driver_with_no_visible_device_is_no_fault(driver_path, tmp_path):
    found, steps = doctor(tmp_path, LD_LIBRARY_PATH=driver_path, CUDA_VISIBLE_DEVICES="-1")
    assert re.search(r"libcuda\.so\.\d+\.\d+.*, for CUDA 1\d\.\d+$", found["Driver"])
    assert found["Devices"] == "none: cuInit returned CUDA_ERROR_NO_DEVICE"
    assert "CUDA_VISIBLE_DEVICES is '-1'" in steps


def driver_with(folder, call, body):
    """The simulator, but for one call."""
    source = f"int pause(void), raise(int); int {call}(int* first) {{ {body}; }}"
    shutil.copy(PROGRAMS / "sim/libcuda.so.1", folder / "librest.so")
    # Under its own name, the loader would take it for the library that needs it.
    rest = (folder / "librest.so").read_bytes().replace(b"libcuda.so.1\0", b"librest.so\0\0\0", 1)
    (folder / "librest.so").write_bytes(rest)
    link = ["-shared", "-fPIC", "-Wl,--no-as-needed,-soname,libcuda.so.1", "-L.", "-lrest"]
    run(["cc", "-x", "c", "-", *link, "-o", "libcuda.so.1"], folder, stdin=source.encode())
    return {"LD_LIBRARY_PATH": folder}


@pytest.mark.parametrize(
    ("call", "body", "label", "finding", "step"),
    [
        ("cuDriverGetVersion", "return 34", "Devices", "error 34", "toolkit's stub"),
        ("cuDriverGetVersion", "*first = 11020; return 0", "Driver", "CUDA 11.2", "11.8 or later"),
        ("cuInit", "return 803", "Devices", "cuInit returned error 803", "different versions"),
        ("cuInit", "return 999", "Devices", "cuInit returned error 999", "nvidia-smi"),
        ("cuInit", "return raise(11)", "Driver", "it crashed (Segmentation fault)", "nvidia-smi"),
        ("cuInit", "return pause()", "Driver", "no answer in 5 s", "nvidia-smi"),
        ("cuDevicePrimaryCtxRetain", "return 2", "", "CUDA_ERROR_OUT_OF_MEMORY", "device 0 faulty"),
        ("cuCtxGetCurrent", "return 0", "", "don't pass through Spillway", "LD_PRELOAD"),
    ],
)
def test_a_broken_driver_gets_a_finding_and_a_step(call, body, label, finding, step, tmp_path):
    options = ["--timeout=5"] * ("pause" in body)
    found, steps = doctor(tmp_path, *options, status=1, **driver_with(tmp_path, call, body))
    assert finding in found[label] and step in steps


def test_a_driver_that_loses_bytes_has_no_tier(tmp_path):
    found, steps = doctor(tmp_path, **driver_with(tmp_path, "cuMemcpyDtoH_v2", "return 0"))
    assert all("produced the wrong bytes" in found[label] for label in [*TIERS, "spills"])
    assert "Device 0 can't spill" in steps


@pytest.mark.parametrize("kept", [None, 0, 100_000], ids=["missing", "empty", "cut short"])
def test_a_library_that_does_not_load_is_named_and_the_driver_still_checked(kept, tmp_path):
    for part in "bin", "lib/python":
        shutil.copytree(BUILD / part, tmp_path / part)
    if kept is not None:
        (tmp_path / "lib" / LIBRARY.name).write_bytes(LIBRARY.read_bytes()[:kept])
    found, steps = doctor(tmp_path, status=1, command=tmp_path / "bin/spillway")
    assert re.match(rf"{tmp_path}/lib/libspillway.so doesn't load: \w", found["Library"])
    assert "Install Spillway again" in steps and "Device 0" in found and "sam" not in found


@pytest.mark.parametrize(
    ("features", "verdict"),
    [
        ("managed", "spills too"),
        ("host-handles-refused", "can't spill: cuMemCreate in host memory"),
    ],
)
def test_it_tries_to_spill_each_kind_of_allocation(features, verdict, tmp_path):
    said = spillway(tmp_path, "doctor", features=features).stdout
    assert "cuMemAllocAsync spills too" in said and f"cuMemCreate {verdict}" in said
