"""Each way to install, into a fresh place outside the checkout, and used from a third."""

import json
import os
import platform
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from harness import DEPS, PROGRAMS, ROOT, exit_report, run, wait_until
from in_pytorch import IN_PYTHON, variables_for
from server import serving
from spillway import __version__

# pip may take only what set-up has downloaded, and no toolkit is on the path.
OFFLINE = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": DEPS / "wheelhouse", "PATH": "/usr/bin:/bin"}


def shell(command, folder, **options):
    return run(command, folder, **{"preload": False, "timeout": 900} | OFFLINE | options)


def pip_install(source, folder, **options):
    """Returns the new environment's folder of commands."""
    shell([sys.executable, "-m", "venv", "--without-pip", "env"], folder)
    pip = [sys.executable, "-m", "pip", "--python", "env/bin/python"]
    shell([*pip, "install", "--no-compile", source], folder, HOME=folder, PYTHONPATH="", **options)
    return folder / "env" / "bin"


def assert_the_other_commands_work(say, work):
    say("spillway run --stacks 8 --report r.json --trace t.csv -- ./program")
    assert "smallest device" in say("spillway replay t.csv")
    assert "main" in say("spillway export r.json --format folded")
    assert "spilled on device 0" in say("spillway diff r.1.json r.json")
    assert "--max-spilled" in say("spillway check r.json --max-spilled 1M", status=1)
    prefix = Path(say("spillway --prefix").strip())
    assert "JobIsSpilling" in (prefix / "share/spillway/alerts.yml").read_text()
    with serving(work, "tidy", 8, report="off") as server:
        wait_until(lambda: "8.0 MiB" in say(f"spillway top --once {server.pid}", status=None))
        assert f'pid="{server.pid}"' in say("spillway metrics")
        say(f"spillway snapshot {server.pid} -o now.json")
    assert json.loads(say("spillway show --json now.json"))["processes"][0]["pid"] == server.pid


def assert_it_works(commands, folder):
    """As a user would: by its name alone, with nothing of the checkout's on any path."""
    work = folder / "work"
    work.mkdir()
    shutil.copy(PROGRAMS / "outgrow", work / "program")
    shutil.copy(PROGRAMS / "sim/libcuda.so.1", work)
    path = f"{commands}:{os.path.dirname(os.path.realpath(sys.executable))}:{OFFLINE['PATH']}"

    def say(line, status=0):
        variables = {"PATH": path, "PYTHONPATH": "", "LD_LIBRARY_PATH": work, "mib": 64}
        return shell(["sh", "-c", line], work, status=status, **variables).stdout

    assert say("spillway --version") == f"spillway {__version__}\n"
    prefix = say("spillway --prefix").strip()
    assert prefix.startswith(str(folder)) and f"{prefix}/lib/libspillway.so loads" in say(
        "spillway doctor"
    )
    ignored = "grep SigIgn /proc/self/status"
    assert say(f"trap '' PIPE; spillway run {ignored}") == say(f"trap '' PIPE; {ignored}")
    say("./program", status=1)
    assert "every byte read back" in say("spillway run --stacks 8 -- ./program")
    assert exit_report(work)["devices"][0]["bytes_spilled_peak"] > 0
    assert re.search(r"spilled to the host +0 B +\d+\.0 MiB", say("spillway show spillway-*.json"))
    assert "plotly.js v" in say("spillway html spillway-*.json -o -")

    assert_the_other_commands_work(say, work)

    shutil.copy(ROOT / "tests/clients/uses_header.c", work)
    assert say('cc -I"$(spillway --prefix)/include" uses_header.c -ldl && ./a.out') == "0 0 0\n"
    assert "Apache License" in say('cat "$(spillway --prefix)/share/spillway/LICENSE"')


def assert_it_works_from_inside_python(commands, folder):
    """The environment borrows PyTorch, IPython and pytest, but not Spillway."""
    (packages,) = commands.parent.glob("lib/python*/site-packages")
    (borrowed,) = (DEPS / "pytorch").glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(f"{borrowed}\n")
    options = variables_for(work := folder / "work") | {"PYTHONPATH": ""}

    def python(*words, **more):
        return shell([commands / "python", *words], work, **options | more).stdout

    shutil.copy(IN_PYTHON / "test_model.py", work)
    shown = python("-m", "pytest", "--spillway", "test_model.py", status=1)
    assert "2 failed, 1 passed" in shown and "Holder: test_model.HISTORY" in shown

    # The verdict's holder comes from the search that the library finds and runs by itself.
    model = "torch.nn.Linear(7168, 7168, device='cuda')"
    cells = ["%load_ext spillway", f"import torch; {model}", f"model = {model}", "%spillway"]
    outputs = json.loads(python(IN_PYTHON / "run_cells.py", stdin=json.dumps(cells).encode()))
    assert "Holder: Out[2] (the output of Cell In[2])" in outputs[-1]["text"]


@pytest.mark.installing
def test_a_wheel_needs_no_compiler_and_is_tagged_for_its_platform(tmp_path):
    shell(["make", "wheel", f"WHEELS={tmp_path}"], ROOT, PATH=os.environ["PATH"], PYTHONPATH="")
    (wheel,) = tmp_path.glob("*.whl")
    tag = re.fullmatch(
        rf"spillway-{__version__}-py3-none-manylinux_2_(\d+)_{platform.machine()}\.whl", wheel.name
    )
    library = zipfile.ZipFile(wheel).extract("spillway/lib/libspillway.so", tmp_path / "unpacked")
    needs = re.findall(r"@GLIBC_2\.(\d+)", shell(["nm", "-Du", library], tmp_path).stdout)
    assert int(tag[1]) == max(28, *map(int, needs))
    assert int(tag[1]) == 28 or not (DEPS / "glibc-2.28").exists()

    commands = pip_install(wheel, tmp_path, PATH=tmp_path)
    wheel.unlink()
    assert_it_works(commands, tmp_path)
    assert_it_works_from_inside_python(commands, tmp_path)
    assert shell([commands / "python", "-m", "spillway", "--prefix"], "/", PYTHONPATH="").stdout


def repository_of_this_tree(folder):
    """With what has not been committed yet."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns("build", "dist", ".venv", ".git"))
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in ["init"], ["add", "."], [*author, "commit", "-m", "Test"]:
        shell(["git", *words], folder)
    return folder


@pytest.mark.installing
def test_pip_builds_it_from_a_git_url(tmp_path):
    repository = repository_of_this_tree(tmp_path / "source")
    commands = pip_install(f"git+{repository.as_uri()}", tmp_path, CXXFLAGS="-O0")
    shutil.rmtree(repository)
    assert_it_works(commands, tmp_path)
    assert_it_works_from_inside_python(commands, tmp_path)


@pytest.mark.installing
def test_the_readmes_commands_install_it_from_a_clone(tmp_path):
    clone = repository_of_this_tree(tmp_path / "clone")
    commands = re.search(r"(?s)```sh\n(.*?)```", (ROOT / "README.md").read_text())[1]
    done = shell(["sh", "-ec", commands], clone, HOME=tmp_path, PYTHONPATH="", CXXFLAGS="-O0")
    assert f"{clone}/.venv/" in done.stdout and "read back intact" in done.stdout


def make_install(*variables, **options):
    command = ["sh", "-c", 'umask 077; exec make install "$@"', "sh", *variables]
    return shell(command, ROOT, PATH=os.environ["PATH"], PYTHONPATH="", **options)


def test_make_installs_into_a_prefix_over_an_earlier_release(tmp_path):
    prefix = tmp_path / "user's tools"
    stale, foreign = prefix / "lib/python/spillway/gone.py", prefix / "lib/python/other.py"
    make_install("PREFIX=~/user's tools", HOME=tmp_path)
    assert all(path.stat().st_mode & 0o044 == 0o044 for path in [prefix, *prefix.rglob("*")])
    stale.touch()
    foreign.touch()
    with (prefix / "lib/libspillway.so").open("rb") as in_use:
        make_install(f"PREFIX={prefix}")
        assert os.fstat(in_use.fileno()).st_nlink == 0
    assert sorted(os.listdir(foreign.parent)) == ["other.py", "spillway"] and not stale.exists()
    assert_it_works(prefix / "bin", tmp_path)


def test_a_package_can_be_staged(tmp_path):
    make_install("PREFIX=/opt/spillway", f"DESTDIR={tmp_path}")
    assert sorted(os.listdir(tmp_path / "opt/spillway")) == ["bin", "include", "lib", "share"]


@pytest.mark.parametrize(("prefix", "words"), [("", "is empty"), ("/dev/null/x", "can't write")])
def test_a_bad_prefix_gets_a_line(prefix, words, tmp_path):
    staging = [f"DESTDIR={tmp_path}"] * (not prefix)
    assert words in make_install(f"PREFIX={prefix}", *staging, status=2).stderr


def compiler_that_runs(script, folder):
    compiler = folder / "compiler"
    compiler.write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o755)
    return compiler


def test_a_compiler_that_is_too_old_is_named_before_anything_is_built(tmp_path):
    old = compiler_that_runs('exec g++ "$@" -std=c++14', tmp_path)
    done = shell(["make", f"CXX={old}", f"BUILD={tmp_path}", f"DEPS={tmp_path}"], ROOT, status=2)
    assert f"{old} can't build Spillway, which needs g++ 11" in done.stderr and not done.stdout


def set_up_with(compiler_script, folder, **options):
    compiler = compiler_that_runs(compiler_script, folder)
    (folder / "cuda-include").symlink_to(DEPS / "cuda-include")
    return shell([ROOT / "scripts/setup", folder, "build"], folder, CXX=compiler, **options)


def test_set_up_hears_a_compiler_out(tmp_path):
    header = DEPS / "json-include/nlohmann/json.hpp"
    set_up_with(f"echo {header}; exec seq 100000", tmp_path, status=0)
    assert (tmp_path / "json-include/nlohmann/json.hpp").samefile(header)


def test_set_up_never_fails_in_silence(tmp_path):
    done = set_up_with("echo no header is listed here", tmp_path, status=1)
    assert "setup: this failed: header=" in done.stderr


def test_a_folder_is_fetched_again_only_when_its_packages_change(tmp_path):
    lists = ROOT / "scripts/requirements"
    packages = shell([lists / "list", lists / "pip/command.txt"], tmp_path).stdout
    (tmp_path / "venv").symlink_to(DEPS / "venv")
    stamp = tmp_path / "command/installed"
    stamp.parent.mkdir()
    set_up = [ROOT / "scripts/setup", tmp_path, "command"]

    stamp.write_text(packages)
    assert shell(set_up, tmp_path).stderr == ""

    # With nowhere to download from, the earlier folder stays.
    stamp.write_text("rich==1.0\n")
    said = shell(set_up, tmp_path, PIP_FIND_LINKS=tmp_path).stderr
    assert "downloading into command" in said and "that failed" in said
    assert stamp.read_text() == "rich==1.0\n"


@pytest.mark.parametrize("download", ["missing.hpp", "compiler"])
def test_without_the_systems_json_only_its_makers_release_will_do(download, tmp_path):
    no_header = 'case "$*" in *-include*) exit 2; esac'
    done = set_up_with(no_header, tmp_path, status=1, JSON_URL=(tmp_path / download).as_uri())
    assert "nlohmann-json3-dev" in done.stderr and not list(tmp_path.glob("json-include/*"))
