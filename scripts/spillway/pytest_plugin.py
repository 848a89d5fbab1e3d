"""The pytest plugin. pytest imports it in every run, so it does nothing without `--spillway`."""

from __future__ import annotations

import pytest

from .enabling import NotEnabled, switch_on

# The meter needs stacks, both for lines and to tell PyTorch's cache from other memory.
SETTINGS = {"stacks": 32}

# Placement by order keeps one test that spills from changing how later tests' memory is served.
DEFAULTS = {"report": "off", "placement": "order"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("spillway").addoption(
        "--spillway",
        action="store_true",
        help="Measure each test's GPU memory, list the tests that peak highest or leave memory "
        "behind, and enforce the budgets of @pytest.mark.spillway.",
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may put something on the GPU as it is imported, so Spillway comes first."""
    if early_config.known_args_namespace.spillway:
        _switch_on()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "spillway(max_peak=None, max_leaked=None, max_spilled=None): Under --spillway, fail the "
        'test if its GPU memory exceeds one of these sizes, such as "512M".',
    )
    if config.getoption("spillway"):
        from .budgets import Budgets

        _switch_on()
        config.pluginmanager.register(Budgets(config))


def _switch_on() -> None:
    from . import metering

    try:
        switch_on(SETTINGS, DEFAULTS)
    except NotEnabled as why:
        raise pytest.UsageError(f"--spillway: {why}") from None
    metering.restart()  # The library meters only the devices that are first used after this.
    metering.allow_spills(False)
