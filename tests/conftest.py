"""Fixtures that several folders share, and the line that ends every run by counting its tests."""

import json
import shutil
import signal

import pytest

from harness import ON_INSTALLED_DRIVER, lacking, real_driver_path
from schema import faults_in

# Tests give the files that they spoil on purpose this name.
SPOILT = "bad.json"

# The schema is checked after the tests of every subject, but not after those in these folders.
FOLDERS_WITHOUT_SCHEMA_CHECK = {"gpu", "real_programs", "unit", "verdicts"}

# `nohup` and a shell's `&` ignore these, and the tests' programs would inherit that. A handler that
# does nothing isn't inherited.
for number in signal.SIGHUP, signal.SIGINT:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def every_report_keeps_to_the_schema(request, tmp_path):
    yield
    if ON_INSTALLED_DRIVER or request.path.parent.name in FOLDERS_WITHOUT_SCHEMA_CHECK:
        return
    for path in tmp_path.rglob("*.json"):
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


def pytest_unconfigure(config):
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal is None or not terminal.stats:
        return
    count = {name: len(reports) for name, reports in terminal.stats.items()}
    failed = count.get("failed", 0) + count.get("error", 0)
    skipped = f", {count['skipped']} skipped" if "skipped" in count else ""
    terminal.write_line(f"{count.get('passed', 0)} passed, {failed} failed{skipped}")
