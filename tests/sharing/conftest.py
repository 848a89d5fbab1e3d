import pytest

from sharers import workers


@pytest.fixture
def card(tmp_path):
    """The variables that put a process on this test's own device of 512 MiB."""
    return {"mib": 512, "SIMCUDA_NODE": tmp_path / "node"}


@pytest.fixture
def start(card, tmp_path):
    """Starts a job on that device, under SPILLWAY_SHARE=on unless it is told otherwise."""
    with workers(tmp_path, share="on", report="%p.json", **card) as start_one:
        yield start_one
