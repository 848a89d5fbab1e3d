"""When JAX and TensorFlow get their on-demand allocators, on imitations of any release.

tests/real_programs runs the frameworks themselves.
"""

import ctypes
import os
import shutil
import signal
import sys
import types

import pytest

import driver
from callers import Caller
from harness import PROGRAMS, MiB, command_without_cuda, run, spillway

VARIABLE = {"jax": "XLA_PYTHON_CLIENT_ALLOCATOR", "tensorflow": "TF_GPU_ALLOCATOR"}
ON_DEMAND = {"jax": "cuda_async", "tensorflow": "cuda_malloc_async"}
RECENT = {"jax": "0.10.2", "tensorflow": "2.22.1"}

each_framework = pytest.mark.parametrize("framework", VARIABLE)


def start_jax(release, checks_the_driver=True):
    """Takes the steps of JAX's plugin in its order. Gives the allocator, and a caller."""
    sys.modules["jaxlib"] = types.ModuleType("jaxlib")
    sys.modules["jaxlib"].__version__ = release
    Caller(None, "jax_cuda12_plugin/cuda_plugin_extension.so")
    if checks_the_driver:
        assert ctypes.PyDLL("libcuda.so.1").cuInit(0) == 0  # It keeps the GIL, as JAX does.
    allocator = os.getenv(VARIABLE["jax"])
    plugin = Caller(None, "jax_plugins/xla_cuda12/xla_cuda_plugin.so")
    plugin.cuda = driver.Cuda()
    return allocator, plugin


def start_tensorflow(release):
    os.environ["PRETENDED_RELEASE"] = release
    ctypes.CDLL(shutil.copy(PROGRAMS / "libtensorflow_version.so", "./libtensorflow_cc.so.2"))
    library = Caller(None, "libtensorflow_framework.so.2")
    library.cuda = driver.Cuda()
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    allocator = getenv(VARIABLE["tensorflow"].encode())
    return allocator and allocator.decode(), library


def job(framework, release, variables=(), ending="pass", allocates=True):
    os.environ.update(variables)
    allocator, library = globals()[f"start_{framework}"](release)
    print(allocator, flush=True)
    if allocates:
        assert library.result("cuMemAlloc_v2", 32 * MiB) == 0
    else:
        library.cuda.allocate(32 * MiB)
    exec(ending)


def start_jax_unchecked(release):
    return start_jax(release, checks_the_driver=False)


def command(framework, *arguments, release=None):
    return command_without_cuda(job, framework, release or RECENT[framework], *arguments)


def allocator_under(words, folder, *flags, **options):
    done = spillway(folder, "run", *flags, "--", *words, **options)
    assert done.stderr == ""
    return done.stdout.strip()


@pytest.mark.parametrize(
    ("framework", "release", "works"),
    [
        ("jax", "0.3.25", False),
        ("jax", "0.4.31", False),
        ("jax", "0.4.32.dev20240901", True),
        ("jax", "0.10.2", True),
        ("jax", "unknown", False),
        ("tensorflow", "2.5.0", False),
        ("tensorflow", "2.9.3", False),
        ("tensorflow", "2.17.1", False),
        ("tensorflow", "2.18.0-rc0", True),
        ("tensorflow", "3.0.0", True),
    ],
)
def test_only_a_release_in_which_it_works_gets_it(framework, release, works, tmp_path):
    allocator = allocator_under(command(framework, release=release), tmp_path)
    assert allocator == (ON_DEMAND[framework] if works else "None")


@pytest.mark.parametrize("set_by", ["the user", "a wrapper script", "the program"])
@pytest.mark.parametrize(
    ("framework", "variable", "value", "allocator"),
    [
        ("jax", "XLA_PYTHON_CLIENT_ALLOCATOR", "bfc", "bfc"),
        ("jax", "XLA_PYTHON_CLIENT_MEM_FRACTION", ".5", "None"),
        ("jax", "XLA_PYTHON_CLIENT_PREALLOCATE", "false", "None"),
        ("jax", "TF_FORCE_GPU_ALLOW_GROWTH", "true", "cuda_async"),
        ("tensorflow", "TF_GPU_ALLOCATOR", "memory_guard", "memory_guard"),
        ("tensorflow", "TF_FORCE_GPU_ALLOW_GROWTH", "true", "None"),
        ("tensorflow", "XLA_CLIENT_MEM_FRACTION", ".5", "cuda_malloc_async"),
    ],
)
def test_a_frameworks_own_memory_variables_come_first(
    framework, variable, value, allocator, set_by, tmp_path
):
    words = command(framework, {variable: value} if set_by == "the program" else {})
    if set_by == "a wrapper script":
        words = ["sh", "-c", f'export {variable}={value}; "$@"', "sh", *words]
    options = {variable: value} if set_by == "the user" else {}
    assert allocator_under(words, tmp_path, **options) == allocator


@each_framework
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--framework-allocator", "keep"], {}),
        ([], {"framework_allocator": "keep"}),
        (["--oversubscribe", "200%"], {}),
        ([], {"features": "managed,no-pools"}),
    ],
    ids=["flag", "variable", "oversubscribed", "device without pools"],
)
def test_the_arena_is_kept(framework, flags, options, tmp_path):
    assert allocator_under(command(framework), tmp_path, *flags, **options) == "None"


def test_a_jax_that_has_read_its_variable_before_the_driver_started_is_told_the_way_out(tmp_path):
    words = command("jax_unchecked", release=RECENT["jax"])
    done = spillway(tmp_path, "run", "--", *words, features="managed,no-pools")
    assert done.stdout == "cuda_async\n"
    assert done.stderr.count("\n") == 1 and "SPILLWAY_FRAMEWORK_ALLOCATOR=keep" in done.stderr


@each_framework
def test_a_bare_preload_selects_it_only_on_request(framework, tmp_path):
    done = run(command(framework), tmp_path)
    assert (done.stdout, done.stderr) == ("None\n", "")
    done = run(command(framework), tmp_path, framework_allocator="auto")
    assert done.stdout == ON_DEMAND[framework] + "\n"


def test_another_program_gets_neither_variable(tmp_path):
    output = spillway(tmp_path, "run", "--", "env").stdout
    assert not any(variable in output for variable in VARIABLE.values())


@each_framework
@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(3)", 3), ("os._exit(3)", 3), ("os.abort()", -signal.SIGABRT)]
)
def test_a_failure_with_an_arena_gets_one_line(framework, ending, status, tmp_path):
    (line,) = run(command(framework, {}, ending), tmp_path, status=status).stderr.splitlines()
    assert f"set {VARIABLE[framework]}={ON_DEMAND[framework]} " in line


@pytest.mark.parametrize(("framework", "release"), [("jax", "0.4.20"), ("tensorflow", "2.5.0")])
def test_an_old_release_is_not_advised_an_allocator_that_fails(framework, release, tmp_path):
    words = command(framework, {}, "sys.exit(3)", release=release)
    (line,) = spillway(tmp_path, "run", "--", *words, status=3).stderr.splitlines()
    assert "SPILLWAY_OVERSUBSCRIBE" in line and VARIABLE[framework] not in line


@each_framework
def test_a_failure_without_an_arena_gets_no_line(framework, tmp_path):
    fails = "sys.exit(3)"
    selected = spillway(tmp_path, "run", "--", *command(framework, {}, fails), status=3)
    chosen = {VARIABLE[framework]: ON_DEMAND[framework]}
    by_the_user = run(command(framework, chosen, fails), tmp_path, status=3)
    only_imported = run(command(framework, {}, fails, False), tmp_path, status=3)
    in_a_child = run(command(framework, {}, "os.wait() if os.fork() else os._exit(3)"), tmp_path)
    for done in selected, by_the_user, only_imported, in_a_child:
        assert "spillway:" not in done.stderr
