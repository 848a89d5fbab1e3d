"""Brings a report of an earlier release up to today's fields, before the reader looks at it.

Those releases judged each shortage as it happened, and wrote a verdict where there is now evidence.
Their causes and advice are dropped, so that one judge speaks for every report. Whatever is
malformed here is left as it is, for the reader to name.
"""

from __future__ import annotations

import contextlib
import re
from typing import Any

# The libraries of the frameworks that those releases knew. Today's reports list their own.
FRAMEWORK_MODULES = {
    "/libc10_cuda": "PyTorch",
    "/cupy/cuda/": "CuPy",
    "/libtensorflow_": "TensorFlow",
    "/xla_cuda_plugin": "JAX",
}

# Those releases kept no histories, so their figure for a steady rise is all the evidence of one.
STEADY_GROWTH = "bytes_grown_steadily"

SIZE = r"(\d{1,4}(?:\.\d)?) (B|[KMGT]iB)"
FIGURES_IN_WORDS = {
    "bytes_in_use": rf"{SIZE} was live",
    "bytes_spilled": rf"{SIZE} of it spilled",
    "bytes_cached": rf"{SIZE} cached",
    "bytes_stranded": rf"{SIZE} stranded",
    "bytes_outside": rf"{SIZE} (?:held|used) outside",
    "bytes_limit": rf"SPILLWAY_DEVICE_LIMIT {SIZE}",
    "bytes_headroom": rf"SPILLWAY_HEADROOM {SIZE}",
    "tensors": rf"{SIZE} of what was live held PyTorch",
}


def framework_of(module: str) -> str:
    return next((name for mark, name in FRAMEWORK_MODULES.items() if mark in module), "")


def migrate(report: dict[str, Any]) -> None:
    if "framework_modules" in report:  # It came with the evidence.
        return
    if report.get("ended_by") is None:  # The first release knew only one signal.
        endings = {"exit": "exit", "term": "SIGTERM"}
        report["ended_by"] = endings.get(str(report.get("reason")))
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        _trim_title(report["process"])
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        totals = {device["ordinal"]: device["bytes_total"] for device in report["devices"]}
        for event in report["events"]:
            _add_figures(event, totals.get(event["device"], 0))
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        tensors = [device.get("tensors") for device in report["devices"]]
        for layer in filter(None, [*report["devices"], *tensors, report.get("pinned")]):
            growth = layer.get("growth") or {}
            is_steady = growth.get("verdict") == "leak"
            layer[STEADY_GROWTH] = growth["bytes"] if is_steady else layer.get("bytes_risen")


def _trim_title(process: dict[str, Any]) -> None:
    """A program that had given itself a title got an empty word for each spare byte."""
    if not any(word.strip() for word in process["command"][1:-1]):
        last = "".join(process["command"][1:][-1:])
        if not last.strip() or re.fullmatch(r"\(and \d+ more\)", last):
            process["command"] = process["command"][:1]


def _add_figures(event: dict[str, Any], total: int) -> None:
    """They stood in the message and in the first line of the explanation, to a tenth of a unit."""
    event["explanation"] = event.get("explanation", [])[:1]
    text = " ".join([event["message"], *event["explanation"]])
    figures = {"bytes_limit": total}
    for name, pattern in FIGURES_IN_WORDS.items():
        if found := re.search(pattern, text):
            figures[name] = int(float(found[1]) * 1024 ** "BKMGT".index(found[2][0]))
    if "bytes_in_use" in figures:
        tensors = figures.pop("tensors", figures["bytes_in_use"])
        event["figures"] = figures | {
            "bytes_beside_tensors": max(figures["bytes_in_use"] - tensors, 0),
            "fits_without_pools": "it would have fitted" in text,
        }
