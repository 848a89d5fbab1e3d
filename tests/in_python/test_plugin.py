"""`pytest --spillway`, with real PyTorch. docs/pytest.md has a session that test_docs.py runs."""

import re
import shutil
from xml.etree import ElementTree

import pytest

from harness import reports
from in_pytorch import IN_PYTHON, python

pytestmark = pytest.mark.clients


def run_tests(folder, file, *arguments, status=1, **options):
    """Returns the terminal's text, and each test's failure, which is empty if it passed."""
    shutil.copy(IN_PYTHON / file, folder)
    words = ["-m", "pytest", "-p", "spillway.pytest_plugin", "--junitxml=r.xml", *arguments]
    done = python(folder, *words, status=status, **options)
    cases = ElementTree.parse(folder / "r.xml").findall(".//testcase")
    assert not any(case.findall("error") for case in cases) and not reports(folder)
    return done.stdout, {case.get("name"): case.findtext("failure", "") for case in cases}


@pytest.mark.parametrize(
    ("workers", "allocator"),
    [(2, ""), (0, "expandable_segments:True"), (0, "backend:cudaMallocAsync")],
)
def test_a_leaking_test_and_a_greedy_one_fail_and_a_tidy_one_passes(workers, allocator, tmp_path):
    (tmp_path / "conftest.py").write_text("import torch; EARLY = torch.ones(9, device='cuda')")
    options = {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    shown, failures = run_tests(tmp_path, "test_model.py", "--spillway", f"-n{workers}", **options)
    assert failures["test_tidy"] == ""
    for part in "left 8.0 MiB behind", "test_model.py:23", "Holder: test_model.HISTORY kept 8.0":
        assert part in failures["test_leaking"]
    for part in "peaked at 68.0 MiB", "copies = batch(256).repeat(16, 1)":
        assert part in failures["test_greedy"]
    listed = re.findall(r"(?m)^ +([\d.]+) MiB  test_model.py::test_(\w+)$", shown)
    assert listed == [("68.0", "greedy"), ("16.0", "leaking"), ("8.0", "tidy"), ("8.0", "leaking")]


def test_under_the_preload_it_works_after_another_plugin_has_used_the_gpu(tmp_path):
    (tmp_path / "early.py").write_text("import torch; EARLY = torch.ones(9, device='cuda')")
    words = ["-m", "pytest", "-p", "early", "-p", "spillway.pytest_plugin", "--spillway"]
    assert "already has a CUDA context" in python(tmp_path, *words, status=4).stderr
    options = {"preload": True, "report": "off"}
    _, failures = run_tests(tmp_path, "test_model.py", "--spillway", "-p", "early", **options)
    assert failures["test_tidy"] == "" and "test_model.py:23" in failures["test_leaking"]
    assert "peaked at 68.0 MiB" in failures["test_greedy"]


def test_the_corner_cases(tmp_path):
    shown, failures = run_tests(tmp_path, "test_corners.py", "--spillway")
    assert len(failures) == 11
    for name, failure in failures.items():
        assert bool(failure) == name.startswith("test_fails"), f"{name}\n{failure}"
    for name, words in {
        "by_spilling": "to the host, and max_spilled is 1.0 MiB",
        "with_a_bad_size": "max_peak='a lot' is neither bytes nor a size",
        "with_a_bad_keyword": "takes only the keywords max_peak, max_leaked, max_spilled",
        "by_leaking_outside_pytorch": "left 1.0 MiB behind",
        "by_leaking_into_a_shared_fixture_as_the_last_test": "Holder: cache (a fixture) kept 5.0",
    }.items():
        assert words in failures[f"test_fails_{name}"]
    left_behind = shown.partition("These tests left memory behind:")[2].partition("\n=")[0]
    assert r'test_corners.KEPT["<b>\u001b[2J"]' in left_behind and "by_itself" not in left_behind


def test_the_setting_lets_every_test_spill(tmp_path):
    chosen = ["--spillway", "-k", "out_of_memory"]
    _, failures = run_tests(tmp_path, "test_corners.py", *chosen, spill="auto")
    assert ["DID NOT RAISE" in each for each in failures.values()] == [True, True]


def test_without_the_option_the_plugin_does_nothing(tmp_path):
    check = "def pytest_unconfigure(): assert 'libspillway' not in open('/proc/self/maps').read()"
    (tmp_path / "conftest.py").write_text(check)
    shown, failures = run_tests(tmp_path, "test_model.py", "--strict-markers", status=0)
    assert len(failures) == 3 and "GPU memory" not in shown
