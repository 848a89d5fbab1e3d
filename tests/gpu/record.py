"""A pytest plugin that appends each result to a file as it comes, one JSON object a line."""

from __future__ import annotations

import json
import os

import pytest


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    is_last_word = report.when == "call" or not report.passed
    if not is_last_word or "PYTEST_XDIST_WORKER" in os.environ:
        return
    result = {
        "stage": os.environ["GPU_CHECK_STAGE"],
        "name": report.nodeid.partition("::")[2],
        "outcome": report.outcome,
        "seconds": round(report.duration, 1),
    }
    if not report.passed:
        cause = report.longrepr
        crash = getattr(cause, "reprcrash", None)
        message = cause[2] if isinstance(cause, tuple) else crash.message if crash else cause
        result["message"] = str(message)[-2000:]
    result |= {name: json.loads(str(value)) for name, value in report.user_properties}
    with open(os.environ["GPU_CHECK_RESULTS"], "a") as file:
        print(json.dumps(result), file=file)
