"""Runs each Boost.Test case as a test of its own."""

import subprocess

import pytest

from harness import PROGRAMS, run


def cases():
    listing = subprocess.run([PROGRAMS / "unit", "--list_content"], capture_output=True, text=True)
    suite = None
    for line in listing.stderr.splitlines():
        if line.startswith(" "):
            yield f"{suite}/{line.strip(' *')}"
        else:
            suite = line.strip("*")


CASES = list(cases())
assert CASES, "the unit tests list no cases"


@pytest.mark.parametrize("case", CASES)
def test_unit(case, tmp_path):
    run([PROGRAMS / "unit", f"--run_test={case}"], tmp_path, preload=False)
