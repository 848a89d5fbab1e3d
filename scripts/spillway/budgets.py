"""The hooks behind `pytest --spillway`, which hold each test to its budgets and list the worst."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from . import metering, program
from .library import parse_size
from .text import printable, size

# For each keyword of the marker, the field of `metering.Usage` that it limits, and its words.
BUDGETS = {
    "max_peak": ("peak", "peaked at {}"),
    "max_leaked": ("leaked", "left {} behind"),
    "max_spilled": ("spilled", "spilled {} to the host"),
}
LISTS = {"peak": "These tests peaked highest:", "leaked": "These tests left memory behind:"}
MOST_LISTED = 10

# A test's bytes, its id, and the lines that explain those bytes.
Entry = tuple[int, str, list[str]]


def budgets_of(item: pytest.Item) -> dict[str, int]:
    """A test's marker overrides its class's and its module's. A bad one raises ValueError."""
    budgets: dict[str, int] = {}
    for marker in reversed(list(item.iter_markers("spillway"))):
        if marker.args or not set(marker.kwargs) <= set(BUDGETS):
            raise ValueError(f"it takes only the keywords {', '.join(BUDGETS)}")
        for name, value in marker.kwargs.items():
            if value is None:
                budgets.pop(name, None)
            elif (count := parse_size(str(value), program.PROCESS)) is not None:
                budgets[name] = count
            else:
                raise ValueError(f'{name}={value!r} is neither bytes nor a size such as "512M"')
    return budgets


class Budgets:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._lists: dict[str, list[Entry]] = {field: [] for field in LISTS}
        self._is_shared: dict[str, bool] = {}  # for each fixture's name
        self._is_in_a_shared_fixture = False
        # The rest is about the test that is running.
        self._budgets: dict[str, int] = {}
        self._marker_fault = ""
        self._has_passed = self._is_measured = False
        self._shared_values: dict[str, Any] = {}

    def pytest_unconfigure(self) -> None:
        metering.allow_spills(True)

    @pytest.hookimpl(hookwrapper=True, specname="pytest_runtest_protocol")
    def pytest_measure_a_test(self, item: pytest.Item) -> Generator[None, Any, None]:
        try:
            self._budgets, self._marker_fault = budgets_of(item), ""
        except ValueError as error:
            self._budgets, self._marker_fault = {}, f"@pytest.mark.spillway is wrong: {error}."
        self._has_passed, self._is_measured = True, False
        metering.allow_spills(bool(self._budgets.get("max_spilled")))
        metering.restart()
        yield
        if not self._is_measured:
            self._measure(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        """A leak is known only after the teardown. So for a test with budgets, the reports are held
        back until then, and the test fails where it would otherwise pass and then have an error."""
        if not self._budgets:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        failures = self._measure(item)
        for report in reports:
            if failures and report.when == "call" and report.passed:
                report.outcome, report.longrepr = "failed", "\n".join(map(printable, failures))
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        if self._marker_fault:
            pytest.fail(self._marker_fault, pytrace=False)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, None]:
        """A fixture that several tests share counts for none of them."""
        is_shared = self._is_shared[fixturedef.argname] = fixturedef.scope != "function"
        if not is_shared or self._is_in_a_shared_fixture:
            yield
            return
        self._is_in_a_shared_fixture = True
        with metering.paused():
            yield
        self._is_in_a_shared_fixture = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        """What the last test leaves in a shared fixture must outlive that fixture to be seen."""
        values = getattr(item, "funcargs", None) or {}
        self._shared_values = {name: values[name] for name in values if self._is_shared.get(name)}

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, None]:
        self._has_passed &= call.excinfo is None
        yield

    def _measure(self, item: pytest.Item) -> list[str]:
        """Returns the lines about each budget that the test has exceeded."""
        self._is_measured = True
        usage, fixtures = metering.read(), self._shared_values
        self._shared_values = {}
        if not self._has_passed:  # pytest keeps the traceback, and with it the test's variables.
            usage.leaked = 0

        @functools.cache
        def explain(field: str) -> list[str]:
            return usage.explain_leak(fixtures) if field == "leaked" else usage.explain_peak()

        failures = []
        for name, most in self._budgets.items():
            field, words = BUDGETS[name]
            if (held := getattr(usage, field)) > most:
                failures.append(f"The test {words.format(size(held))}, and {name} is {size(most)}.")
                failures += (f"  {line}" for line in explain(field))
        for field in LISTS:
            self._consider(field, getattr(usage, field), item.nodeid, explain)
        if usage.spilled:
            metering.release_cached_host_memory()
        return failures

    def _consider(
        self, field: str, held: int, test: str, explain: Callable[[str], list[str]]
    ) -> None:
        """Only a test that makes the list is explained, as a search for holders takes time."""
        entries = self._lists[field]
        if held > (entries[-1][0] if len(entries) == MOST_LISTED else 0):
            self._merge(field, [(held, test, explain(field))])

    def _merge(self, field: str, more: list[Entry]) -> None:
        entries = sorted([*self._lists[field], *more], key=lambda entry: (-entry[0], entry[1]))
        self._lists[field] = entries[:MOST_LISTED]

    def pytest_sessionfinish(self) -> None:
        """Under xdist, each worker sends its lists to the controller."""
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output["spillway"] = self._lists

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        for field, entries in getattr(node, "workeroutput", {}).pop("spillway", {}).items():
            self._merge(field, entries)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("GPU memory")
        if not self._lists["peak"]:
            terminalreporter.line("No test allocated GPU memory.")
            return
        for field, title in LISTS.items():
            terminalreporter.line(title if self._lists[field] else "No test left memory behind.")
            for held, test, lines in self._lists[field]:
                terminalreporter.line(printable(f"{size(held):>11}  {test}"))
                for line in lines:
                    terminalreporter.line(printable(f"{'':>15}{line}"))
