"""Fixtures that several files share."""

import json
import shutil
import signal

import pytest

from harness import ON_INSTALLED_DRIVER, lacking, real_driver_path
from schema import faults_in

# Tests give the files that they spoil on purpose this name.
SPOILT = "bad.json"

# `nohup` and a shell's `&` ignore these, and the tests' programs would inherit that. A handler that
# does nothing isn't inherited.
for number in signal.SIGHUP, signal.SIGINT:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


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
    return real_driver_path(tmp_path)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("google-chrome") or lacking("no Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
