"""JAX, TensorFlow, ONNX Runtime, Numba and cuda.core, with default settings."""

import json
import re
import sys

import pytest

from harness import MiB, command_for, spillway, started
from stand_ins import JOBS, alone, most_spilled, need_frameworks, said_by_spillway, under_spillway

pytestmark = pytest.mark.frameworks

SMALL, ROOMY = 256, 2048  # MiB
ARRAY = 32 * MiB
COUNT = 10  # Of arrays, which is more than the small device holds.

# What each says when it runs out of memory alone.
FAILURES = {
    "jax": "RESOURCE_EXHAUSTED",
    "tensorflow": "ran out of memory",
    "onnx": "Failed to allocate memory",
    "numba": "CUDA_ERROR_OUT_OF_MEMORY",
    "cuda_core": "CUDA_ERROR_OUT_OF_MEMORY",
}


@pytest.fixture(autouse=True)
def installed():
    need_frameworks()


def job(name, *arguments):
    return ["python", JOBS / f"{name}_job.py", *map(str, arguments)]


@pytest.mark.parametrize("name", FAILURES)
def test_it_fails_alone_but_finishes_under_spillway_as_on_a_roomy_device(name, tmp_path):
    command = job(name, COUNT)
    expected = alone(ROOMY, command, tmp_path).stdout
    assert len(set(re.findall(r"\d{6,}", expected))) == (1 if name == "onnx" else COUNT)
    assert FAILURES[name] in alone(SMALL, command, tmp_path, status=1).stderr

    rescued = under_spillway(SMALL, command, tmp_path / "small")
    assert rescued.stdout == expected and "spills to" in said_by_spillway(rescued)[0]
    assert most_spilled(tmp_path / "small") >= COUNT * ARRAY - SMALL * MiB

    fitting = under_spillway(ROOMY, command, tmp_path / "roomy")
    assert fitting.stdout == expected and said_by_spillway(fitting) == []
    assert most_spilled(tmp_path / "roomy") == 0


@pytest.mark.parametrize("name", ["jax", "tensorflow"])
def test_the_advice_under_a_bare_preload_works_and_reports_name_the_arrays_line(name, tmp_path):
    command = job(name, COUNT)
    failed = alone(SMALL, command, tmp_path / "arena", status=1, preload=True)
    (line,) = said_by_spillway(failed)
    variable, value = re.search(r"set (\w+)=(\w+) ", line).groups()

    options = {variable: value, "stacks": 16, "report": "report.json"}
    alone(SMALL, command, tmp_path, preload=True, **options)
    assert json.loads((tmp_path / "report.json").read_text())["notes"] == []
    shown = spillway(tmp_path, "show", "report.json").stdout
    assert re.search(rf"320\.0 MiB .*{name}_job\.py:\d+\n +kept\.append\(", shown)


def test_jax_keeps_its_arena_where_a_wrapper_script_sizes_it(tmp_path):
    script = 'export XLA_CLIENT_MEM_FRACTION=.5; exec "$@"'
    done = under_spillway(SMALL, ["sh", "-c", script, "sh", *job("jax", 5)], tmp_path, status=1)
    (line,) = said_by_spillway(done)
    assert FAILURES["jax"] in done.stderr and "XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async" in line


def hold_half_of_the_device(cuda):
    cuda.allocate(ROOMY // 2 * MiB)
    print("held", flush=True)
    sys.stdin.read()


def test_jax_spills_nothing_beside_a_neighbour_that_leaves_it_enough(tmp_path):
    """At its start it asks for three quarters of the device, which it doesn't need."""
    node = {"SIMCUDA_NODE": tmp_path}
    neighbour = command_for(hold_half_of_the_device)
    with started(neighbour, tmp_path, preload=False, mib=ROOMY, **node) as process:
        assert process.stdout.readline() == "held\n"
        expected = alone(ROOMY, job("jax", 1), tmp_path, **node).stdout
        done = under_spillway(ROOMY, job("jax", 1), tmp_path, **node)
    assert done.stdout == expected and said_by_spillway(done) == []
    assert most_spilled(tmp_path) == 0


@pytest.mark.parametrize("option", ["growth", "virtual"])
def test_tensorflow_still_takes_its_memory_options(option, tmp_path):
    command = job("tensorflow", 4, option)
    expected = alone(ROOMY, command, tmp_path).stdout
    done = under_spillway(ROOMY, command, tmp_path)
    assert done.stdout == expected and said_by_spillway(done) == []


def test_numba_makes_its_deferred_frees_before_anything_spills(tmp_path):
    command = job("numba", 7, 50)  # There is room for one temporary.
    expected = alone(SMALL + 8, command, tmp_path).stdout
    done = under_spillway(SMALL + 8, command, tmp_path)
    assert (done.stdout, done.stderr) == (expected, "") and most_spilled(tmp_path) == 0

    under_spillway(SMALL + 8, command, tmp_path / "unrefused", refuse_first="off")
    assert most_spilled(tmp_path / "unrefused") > 0


def test_onnx_runtime_is_told_how_to_avoid_a_spill_that_it_would_not_have_needed(tmp_path):
    """Its arena doubles. Alone it is refused, and asks for less."""
    command, mib = job("onnx", COUNT), 448
    expected = alone(mib, command, tmp_path).stdout
    done = under_spillway(mib, command, tmp_path)
    assert done.stdout == expected and most_spilled(tmp_path) > 0
    assert any(
        "with a smaller size" in line and "SPILLWAY_SPILL=off" in line
        for line in said_by_spillway(done)
    )

    assert under_spillway(mib, command, tmp_path / "advised", spill="off").stdout == expected
    assert most_spilled(tmp_path / "advised") == 0
