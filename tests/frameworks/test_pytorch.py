"""PyTorch's real CUDA wheel, on the stand-ins of tests/pytorch."""

import fcntl
import json
import os

import pytest

from harness import (
    DEPS,
    LIBRARY,
    PROGRAMS,
    ROOT,
    MiB,
    exit_report,
    reasons_in,
    run,
    warnings_in,
)
from in_pytorch import PYTHON, stand_ins_for

pytestmark = pytest.mark.clients

MODEL = DEPS / "distilgpt2"
ROOMY, SMALL = 4096, 160
OTHER_ALLOCATORS = {
    "expandable_segments:True": "cuMemCreate",
    "backend:cudaMallocAsync": "cuMemAllocAsync",
}


def job(folder, *arguments, script="jobs.py", **options):
    command = [PYTHON, ROOT / "tests/pytorch" / script, *arguments]
    return run(command, folder, timeout=600, **stand_ins_for(folder), **options)


@pytest.fixture
def output_alone(tmp_path, tmp_path_factory):
    """Of a job on a roomy device. Each runs once, whichever of pytest's workers asks first."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared

    def output(name, *arguments):
        with (shared / f"{name}.alone").open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if file.seek(0, os.SEEK_END) == 0:
                done = job(tmp_path, name, *arguments, mib=ROOMY, preload=False)
                json.dump([done.stdout, done.stderr], file)
            file.seek(0)
            return tuple(json.load(file))

    return output


def assert_it_is_rescued(folder, expected, *arguments):
    alone = job(folder, *arguments, mib=SMALL, preload=False, status=1)
    assert "torch.OutOfMemoryError" in alone.stderr
    done = job(folder, *arguments, mib=SMALL)
    (line,) = warnings_in(done)
    assert done.stdout == expected and "spills to host memory (managed)" in line
    assert reasons_in(folder) == ["exit", "spill"] and "leak" not in done.stderr
    (device,) = exit_report(folder)["devices"]
    assert device["bytes_in_use_peak"] >= 2 * SMALL * MiB
    assert 0 < device["refusals"] < 30


@pytest.mark.parametrize("name", ["train", "train_with_workers", "train_in_a_graph"])
def test_a_transformer_of_twice_its_device_trains_with_the_same_losses(
    name, output_alone, tmp_path
):
    # The workers deliver the very batches that the plain job has.
    expected, _ = output_alone(name.removesuffix("_with_workers"))
    first, second, third = map(float, expected.split())
    assert first > second > third > 0
    assert_it_is_rescued(tmp_path, expected, name)


@pytest.mark.parametrize(("allocator", "call"), OTHER_ALLOCATORS.items())
def test_it_trains_under_the_other_allocators_too(allocator, call, output_alone, tmp_path):
    options = {"mib": SMALL, "PYTORCH_CUDA_ALLOC_CONF": allocator}
    assert "OutOfMemoryError" in job(tmp_path, "train", preload=False, status=1, **options).stderr
    done = job(tmp_path, "train", **options)
    (line,) = warnings_in(done)
    assert done.stdout == output_alone("train")[0] and f"by {call} spills to" in line
    (device,) = exit_report(tmp_path)["devices"]
    assert device["bytes_in_use_peak"] >= 2 * SMALL * MiB
    assert SMALL * MiB <= device["calls"][call]["bytes_spilled_peak"] < 2 * SMALL * MiB
    assert device["refusals"] < 30


def test_a_language_model_of_twice_its_device_generates_the_same_text(output_alone, tmp_path):
    if not MODEL.exists():
        pytest.skip("distilgpt2 could not be downloaded from Hugging Face")
    expected, _ = output_alone("generate", MODEL)
    assert expected.startswith("The capital of France is the capital of")
    assert_it_is_rescued(tmp_path, expected, "generate", MODEL)


@pytest.mark.parametrize(
    ("allocator", "is_pooled"),
    [
        ("backend:native", True),
        ("expandable_segments:True", False),
        ("backend:cudaMallocAsync", False),
    ],
)
def test_on_a_roomy_device_no_allocator_can_tell(allocator, is_pooled, output_alone, tmp_path):
    options = {"mib": ROOMY, "PYTORCH_CUDA_ALLOC_CONF": allocator}
    expected = output_alone("train")
    if not is_pooled:
        alone = job(tmp_path, "train", preload=False, **options)
        assert alone.stdout == expected[0]
        expected = alone.stdout, alone.stderr
    done = job(tmp_path, "train", **options)
    assert (done.stdout, done.stderr) == expected
    (device,) = exit_report(tmp_path)["devices"]
    assert device["bytes_in_use_peak"] > 300 * MiB
    assert (device["bytes_reserved_peak"] > 0) == is_pooled


@pytest.mark.parametrize("allocator", ["backend:native", *OTHER_ALLOCATORS])
@pytest.mark.parametrize("device", [{"mib": 264}, {"mib": ROOMY, "device_limit": "264M"}])
def test_a_job_that_fits_once_its_cache_is_emptied_spills_nothing(device, allocator, tmp_path):
    done = job(tmp_path, "grow", "256", PYTORCH_CUDA_ALLOC_CONF=allocator, **device)
    assert done.stdout.endswith("256 1\n") and done.stderr == ""
    (device,) = exit_report(tmp_path)["devices"]
    assert device["bytes_spilled_peak"] == 0
    assert (device["refusals"] > 0) == (allocator != "backend:cudaMallocAsync")


def test_a_memory_fraction_is_of_the_oversubscribed_size(tmp_path):
    arguments = "keep_to_a_fraction", str(SMALL * 3 // 2)
    assert job(tmp_path, *arguments, mib=SMALL, oversubscribe="200%").stdout == "12\n"
    alone, under = (
        job(tmp_path, *arguments, mib=SMALL, status=1, preload=preload).stderr
        for preload in (False, True)
    )
    assert alone == under and "144.00 MiB allowed" in alone


def test_a_device_map_puts_it_all_on_an_oversubscribed_gpu(tmp_path):
    if not MODEL.exists():
        pytest.skip("distilgpt2 could not be downloaded from Hugging Face")
    runs = {"preload": False}, {}, {"oversubscribe": "200%"}
    places = [
        job(tmp_path, "load_with_a_device_map", MODEL, mib=208, **each).stdout for each in runs
    ]
    assert places[0] == places[1] and "cpu" in places[0] and places[2] == "0\n"


def test_a_search_for_the_batch_size_stays_honest_in_a_resident_window(tmp_path):
    alone = job(tmp_path, "find_the_batch_size", mib=SMALL, preload=False)
    done = job(tmp_path, "find_the_batch_size", "resident", mib=SMALL)
    assert (done.stdout, done.stderr) == (alone.stdout, alone.stderr)
    assert 16 < int(alone.stdout) < SMALL / 2


def test_a_private_pool_is_told_the_setting_that_lets_it_spill(tmp_path):
    lines = job(tmp_path, "use_a_private_pool", "300", mib=256, status=1).stderr.splitlines()
    assert "SPILLWAY_REFUSE_FIRST=off" in lines[0] and "torch.OutOfMemoryError" in lines[-1]
    done = job(tmp_path, "use_a_private_pool", "300", mib=256, refuse_first="off")
    assert done.stdout == "1\n" and "spills to" in done.stderr


def test_placed_by_use_it_trains_with_the_same_losses(output_alone, tmp_path):
    done = job(tmp_path, "train", mib=SMALL, placement="use")
    assert done.stdout == output_alone("train")[0] and len(warnings_in(done)) == 1


@pytest.mark.parametrize("name", ["outlast_a_private_pool", "outlast_a_graph"])
def test_its_cache_is_turned_over_beside_private_pools(name, tmp_path):
    done = job(tmp_path, name, mib=SMALL, log="info", refuse_first="off")
    assert done.stdout == "42\n" and 1 <= done.stderr.count("asked to empty its cache") <= 4


def test_its_cache_is_turned_over_beside_the_graphs_of_torch_compile(tmp_path):
    """One graph is for the forward pass, and one for the backward. Neither is recorded again."""
    done = job(tmp_path, "outlast_a_compiled_model", mib=SMALL, log="info", refuse_first="off")
    assert done.stdout == "2\n" and "asked to empty its cache" in done.stderr


def test_a_job_that_never_spills_keeps_its_cache(tmp_path):
    assert "empty its cache" not in job(tmp_path, "train", mib=ROOMY, log="info").stderr


def host_share(folder, name, mebibytes, placement, **variables):
    """The job's own figures, and those of its report."""
    options = {"mib": mebibytes, "placement": placement, "script": "use_jobs.py"}
    options |= variables
    done = job(folder, "measure", name, "7" if placement == "use" else "0", **options)
    (device,) = exit_report(folder)["devices"]
    figures = json.loads(done.stdout)
    error = abs(device["host_share_estimate"] - figures["share"])
    assert error <= max(figures["share"] / 3, 0.02)
    return figures, done.stderr


def test_under_order_the_newest_memory_is_hot(tmp_path):
    figures, _ = host_share(tmp_path, "accumulation", 546, "order")
    assert figures["share"] > 3 * figures["best"]


def test_with_its_tensors_the_coldest_memory_is_what_spills(tmp_path):
    figures, _ = host_share(tmp_path, "accumulation", 546, "use")
    assert figures["share"] <= 1.25 * figures["best"]


def test_a_tensor_that_spans_several_mappings_counts_in_full(tmp_path):
    expandable = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    figures, _ = host_share(tmp_path, "one_large_tensor", 200, "order", **expandable)
    (device,) = exit_report(tmp_path)["devices"]
    assert figures["share"] > 0.3
    assert device["host_share_estimate"] == pytest.approx(figures["share"], abs=0.02)


LAYERS = PROGRAMS / "libtorch_layers.so"


def test_nothing_spills_beside_the_cache_though_a_wrapper_repeats_the_request(tmp_path):
    done = job(tmp_path, "outgrow_the_cache", mib=1024, LD_PRELOAD=f"{LIBRARY} {LAYERS}")
    assert done.stderr == "" and exit_report(tmp_path)["devices"][0]["bytes_spilled_peak"] == 0


def test_a_pluggable_allocator_gets_what_it_was_told_of_as_it_never_asks_again(tmp_path):
    done = job(tmp_path, "fill_a_pool_of_a_plugin", LAYERS, mib=256, oversubscribe="200%")
    assert done.stdout == "9\n" and "spills to" in warnings_in(done)[0]
