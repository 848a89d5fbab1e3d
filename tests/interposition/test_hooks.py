"""Every route to the driver leads through Spillway, and nothing else changes."""

import functools
import re
import shutil
import sys

import pytest

from harness import DEPS, LIBRARY, PROGRAMS, VARIANTS, exit_report, lacking, run

ROUTES = ["symbol", "dlsym", "default", "next", "cuGetProcAddress"]
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
# With these, qemu faults on SVE's loads from the rest of the loader's last page. This CPU has none.
LARGE_PAGES = ["-p", "65536", "-cpu", "neoverse-n1"]


def python(code):
    return [sys.executable, "-c", f"import ctypes, os\n{code}"]


@functools.cache
def qemu_has_large_pages():
    command = [*QEMU, *LARGE_PAGES, "-E", "LD_SHOW_AUXV=1", VARIANTS / "aarch64/tests/outgrow"]
    return bool(re.search(r"AT_PAGESZ: +65536", run(command, "/", None, preload=False).stdout))


class Build:
    """The library and the test programs for one platform."""

    def __init__(self, name):
        root = LIBRARY.parents[1] if name == "native" else VARIANTS / name
        self.library = root / "lib" / LIBRARY.name
        self.programs = root / "tests"
        self.own_glibc = next((DEPS / name).glob("*/sysroot/lib64"), None)
        self.emulated = name == "aarch64"
        if not self.library.exists():
            lacking(f"no compiler for {name} is installed")
        if self.emulated and shutil.which(QEMU[0]) is None:
            lacking("qemu-user is not installed")

    def run(self, program, folder, preload=None, simulator="sim", **options):
        """`preload` is a list, which by default holds the library alone."""
        command = [self.programs / program[0], *program[1:]]
        preload = [self.library] if preload is None else preload
        loader = {
            "LD_PRELOAD": " ".join(map(str, preload)),
            "LD_LIBRARY_PATH": self.programs / simulator,
        }
        if self.own_glibc:
            command.insert(0, self.own_glibc / "ld-linux-x86-64.so.2")
            loader["LD_LIBRARY_PATH"] = f"{self.programs / simulator}:{self.own_glibc}"
        if not self.emulated:
            return run(command, folder, **loader, **options)
        variables = [word for name, value in loader.items() for word in ("-E", f"{name}={value}")]
        # With large pages qemu can't load a second preloaded library, whichever they are.
        pages = LARGE_PAGES if len(preload) <= 1 and qemu_has_large_pages() else []
        return run([*QEMU, *pages, *variables, *command], folder, preload=False, **options)


PLATFORMS = [pytest.param(name, marks=pytest.mark.platforms) for name in ("aarch64", "glibc-2.28")]


@pytest.fixture(params=["native", *PLATFORMS])
def build(request):
    return Build(request.param)


@pytest.mark.parametrize("simulator", ["sim", "sim-cuda11"])
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_is_pooled_and_counted_once(route, simulator, build, tmp_path):
    assert build.run(["routes", route], tmp_path, [], simulator).stdout == "100\n"
    done = build.run(["routes", route], tmp_path, simulator=simulator)
    assert (done.stdout, done.stderr) == ("1\n", "")
    assert exit_report(tmp_path)["devices"][0]["requests"] == 100


@pytest.mark.parametrize("route", ROUTES)
def test_a_local_plugin_is_hooked_too(route, build, tmp_path):
    assert build.run(["routes", route, build.programs / "libroutes.so"], tmp_path).stdout == "1\n"


def test_other_look_ups_answer_as_they_do_alone(build, tmp_path):
    chain = [build.programs / f"libnext_link{link}.so" for link in (1, 2)]
    alone = build.run(["look_ups"], tmp_path, chain, "sim-cuda11").stdout
    for line in [
        "no driver cuInit: missing, error",
        "driver cuMemAlloc_v2: found, no error",
        "process cuGetProcAddress_v2: missing, error",
        "process cudnnCreate: missing, error",
        "plugin cudnnCreate: found, no error",
        "plugin's next links_from_here: found, no error",
        "2 links",
    ]:
        assert line in alone.splitlines()
    assert build.run(["look_ups"], tmp_path, [build.library, *chain], "sim-cuda11").stdout == alone


@pytest.mark.parametrize("route", ["dlsym", "cuGetProcAddress"])
@pytest.mark.parametrize("order", [1, -1], ids=["before ours", "after ours"])
@pytest.mark.parametrize("search", ["next", "default"])
def test_another_dlsym_interposer_works_beside_ours(search, order, route, build, tmp_path):
    preload = [build.programs / f"libdlsym_from_{search}.so", build.library][::order]
    assert build.run(["routes", route], tmp_path, preload).stdout == "seen\n1\n"


@pytest.mark.parametrize("tier", ["sam", "managed", "pinned"])
def test_a_program_spills_and_reads_back(tier, build, tmp_path):
    build.run(["outgrow"], tmp_path, mib=64, spill=tier)
    (device,) = exit_report(tmp_path)["devices"]
    assert device["spill_tier"] == tier and device["bytes_spilled_peak"] > 0


@pytest.mark.platforms
def test_the_hosts_pages_may_be_large(tmp_path):
    build = Build("aarch64")
    if not qemu_has_large_pages():
        lacking("this qemu has only the host's page size")
    done = build.run(["routes", "symbol"], tmp_path, QEMU_SET_ENV="LD_SHOW_AUXV=1")
    assert re.search(r"AT_PAGESZ: +65536", done.stdout) and done.stdout.endswith("\n1\n")


@pytest.mark.platforms
def test_the_oldest_build_needs_nothing_newer_than_its_glibc(tmp_path):
    symbols = run(["nm", "-Du", Build("glibc-2.28").library], tmp_path, preload=False).stdout
    assert 2 < max(map(int, re.findall(r"@GLIBC_2\.(\d+)", symbols))) <= 28


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "echo one | cat; echo two >&2"],
        python("import ssl, sqlite3; print(hasattr(ctypes.CDLL(None), 'cuInit'))"),
        pytest.param(["gdb", "-q", "-batch", "-ex", "print 6 * 7"], marks=pytest.mark.clients),
    ],
    ids=["sh", "python", "gdb"],
)
def test_a_program_without_cuda_is_left_as_it_is(command, tmp_path):
    if shutil.which(command[0]) is None:
        lacking(f"{command[0]} is not installed")
    alone, done = run(command, tmp_path, preload=False), run(command, tmp_path)
    assert alone.stdout and (done.stdout, done.stderr) == (alone.stdout, alone.stderr)
    assert not list(tmp_path.iterdir())


def test_it_is_idle_until_cuda_is_used(tmp_path):
    wanted = "^(Threads|Sig(Cgt|Blk|Ign))|libspillway|libcuda"
    command = ["grep", "-hE", wanted, "/proc/self/status", "/proc/self/maps"]
    alone = run(command, tmp_path, preload=False)
    done = run(command, tmp_path, pool="nonsense")
    assert done.stdout.splitlines()[:4] == alone.stdout.splitlines()
    assert "libspillway" in done.stdout and "libcuda" not in done.stdout
    assert done.stderr == "" and not list(tmp_path.iterdir())


def test_a_machine_without_a_device_gets_no_report(tmp_path):
    code = "print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    assert run(python(code), tmp_path, devices=0).stdout == "100\n"
    assert not list(tmp_path.iterdir())


def test_the_library_needs_only_libc_and_exports_only_its_own_names(tmp_path):
    dynamic = run(["readelf", "-dVW", LIBRARY], tmp_path, preload=False).stdout
    needed = set(re.findall(r"NEEDED.*\[([a-z]+)", dynamic))
    assert "libc" in needed and needed <= {"libc", "libdl", "libpthread", "ld"}
    assert "GLIBC_PRIVATE" not in dynamic
    symbols = run(["nm", "-Dj", "--defined-only", LIBRARY], tmp_path, preload=False).stdout.split()
    # The driver's names have only hidden versions, with one @, to which nothing can bind.
    ours = r"cu\w+@SPILLWAY_|spillway_|dlsym@|GLIBC_|SPILLWAY_"
    assert {name for name in symbols if not re.match(ours, name)} == {
        *("sigaction", "signal", "__gmon_start__", "_exit", "_Exit", "quick_exit"),
        "InitializeInjectionNvtx2",
        *("execl", "execle", "execlp", "execv", "execve", "execvp", "execvpe", "fexecve"),
        "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE@@SPILLWAY_TENSORS",
    }


def test_a_program_that_uses_the_header_runs_without_the_preload(tmp_path):
    assert run([PROGRAMS / "uses_header"], tmp_path, preload=False).stdout == "0 0 0\n"


def test_the_header_reaches_the_library(tmp_path):
    cuda_user = f"{LIBRARY} {PROGRAMS}/liblate_free.so"
    done = run([PROGRAMS / "uses_header"], tmp_path, LD_PRELOAD=cuda_user)
    assert done.stdout.startswith("1 7 0\n")
