"""Fixtures that several files share."""

import json
import os

import pytest

from harness import DEPS, ON_INSTALLED_DRIVER, finds_a_driver, lacking
from schema import faults_in

# Tests give the files that they spoil on purpose this name.
SPOILT = "bad.json"


@pytest.fixture(autouse=True)
def every_report_keeps_to_the_schema(tmp_path):
    yield
    for path in [] if ON_INSTALLED_DRIVER else tmp_path.rglob("*.json"):
        if (
            path.name != SPOILT
            and path.is_file()
            and path.read_bytes().startswith(b'{\n "format":')
        ):
            assert faults_in(json.loads(path.read_bytes())) == [], path


@pytest.fixture
def driver_path(tmp_path):
    """An LD_LIBRARY_PATH under which libcuda.so.1 is NVIDIA's."""
    fetched = DEPS / "driver" / "cuda-compat"
    path = fetched if fetched.exists() else os.environ.get("LD_LIBRARY_PATH", "")
    if not finds_a_driver(path, tmp_path):
        lacking("NVIDIA's libcuda.so.1 is not installed, and conda could not fetch it")
    return path
