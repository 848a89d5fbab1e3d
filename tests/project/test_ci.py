"""CI leaves out only the work whose inputs have not changed."""

import shutil
import sys

import pytest

from harness import ROOT, lacking, run

CLEAN, FAULTY = "int *first = nullptr;\n", "int *first = 0;\n"
CONFIGURATION = "Checks: '-*,modernize-use-nullptr'\nWarningsAsErrors: '*'\nHeaderFilterRegex: .*\n"
SOURCE = '#include "a header.h"\n#ifdef FAULT\nint *second = 0;\n#endif\ntypedef int Number;\n'


def tidy(clone, *flags, status=0):
    program = (
        shutil.which("clang-tidy-22") or shutil.which("clang-tidy") or lacking("no clang-tidy")
    )
    command = [sys.executable, ROOT / "scripts/tidy.py", "--program", program, "a.cpp", "--"]
    return run([*command, *flags], clone, status, preload=False, HOME=clone.parent).stdout


@pytest.fixture
def clone(tmp_path):
    """The second copy of some code, whose first copy has passed."""
    (first := tmp_path / "first clone").mkdir()
    for name, text in {".clang-tidy": CONFIGURATION, "a header.h": CLEAN, "a.cpp": SOURCE}.items():
        (first / name).write_text(text)
    assert "1 passed, 0 unchanged" in tidy(first)
    return shutil.copytree(first, tmp_path / "second clone")


@pytest.mark.clients
def test_a_file_that_passed_in_another_clone_is_not_analysed_again(clone):
    shutil.rmtree(clone.parent / "first clone")
    assert "0 passed, 1 unchanged" in tidy(clone)
    assert "use nullptr" in tidy(clone, "-DFAULT", status=1)


@pytest.mark.clients
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.cpp", FAULTY),
        ("a header.h", FAULTY),
        (".clang-tidy", CONFIGURATION.replace("nullptr", "using")),
    ],
    ids=["source", "header", "configuration"],
)
def test_a_change_to_any_input_is_analysed_and_its_finding_stays(name, text, clone):
    (clone / name).write_text(text)
    for _ in range(2):
        assert "[modernize-use-" in tidy(clone, status=1)


def test_extras_run_for_what_has_changed_since_the_last_pass(tmp_path):
    def output_of(*command, **variables):
        return run(command, tmp_path, preload=False, HOME=tmp_path, **variables).stdout.split()

    def commit(name):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
        output_of("git", "add", name)
        output_of("git", "-c", "user.name=test", "-c", "user.email=a@localhost", "commit", "-mTest")
        return output_of("git", "rev-parse", "HEAD")[0]

    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    output_of("git", "init")
    first = commit("README.md")
    assert {"faults", "installing", "frameworks"} < set(output_of(".ci/extras"))
    output_of(".ci/extras", "--passed", first)
    commit("docs/page.md")
    assert output_of(".ci/extras") == []
    changed = commit("pools/new.cpp")
    commit("docs/other.md")
    assert output_of(".ci/extras") == ["long_runs", "faults", "sanitizers"]
    output_of(".ci/extras", "--passed", changed)
    assert output_of(".ci/extras") == []
    assert output_of(".ci/extras", CI_BASE=first) == ["long_runs", "faults", "sanitizers"]


def test_every_path_that_an_extra_watches_exists(tmp_path):
    """git takes a path that has moved for one that hasn't changed, so its extra would never run."""
    (git := tmp_path / "git").write_text('#!/bin/sh\nshift 4\nprintf "%s\\n" "$@"\n')
    git.chmod(0o755)
    variables = {"PATH": f"{tmp_path}:/usr/bin:/bin", "CI_BASE": "HEAD", "HOME": tmp_path}
    paths = run([ROOT / ".ci/extras"], tmp_path, preload=False, **variables).stdout.splitlines()
    assert "Makefile" in paths and [path for path in paths if not any(ROOT.glob(path))] == []
