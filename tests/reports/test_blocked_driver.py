"""Reports, the live page and endings need no call to the driver, nor any thread that is in one."""

import json
import signal
import threading
import time

import pytest

from harness import PATIENCE, MiB, command_for, reports, spillway, started, wait_until
from test_placement import SIZE, on_host, outgrow, user_of

FOR_EVER = 3_600_000  # Milliseconds


def block_every_call(cuda, stuck_in):
    """When it prints, the device thread and one of the program's are stuck in the driver."""
    blocks = outgrow(cuda)
    use = user_of(cuda, blocks[-1], "plain")
    delay = cuda.simulator("simcuda_delay")
    delay(stuck_in.encode(), FOR_EVER)
    before = cuda.figure(stuck_in)
    while cuda.figure(stuck_in) == before:
        use()
        time.sleep(0.001)
    assert on_host(cuda, blocks[-1]) == SIZE

    delay(None, FOR_EVER)
    before = cuda.figure("calls")
    threading.Thread(target=cuda.free, args=[blocks[0]], daemon=True).start()
    wait_until(lambda: cuda.figure("calls") > before)
    print("blocked", flush=True)
    cuda.allocate(100 * MiB)


# Under `use` the launches lead to a move. Under `order` a sweep asks what it could promote.
@pytest.mark.parametrize(
    ("placement", "stuck_in"), [("use", "cuMemPrefetchAsync"), ("order", "cuMemGetInfo_v2")]
)
def test_snapshot_top_and_sigterm_work_while_every_call_is_blocked(placement, stuck_in, tmp_path):
    command = command_for(block_every_call, stuck_in)
    with started(command, tmp_path, mib=72, placement=placement, report="r.json") as job:
        assert job.stdout.readline() == "blocked\n"
        path = spillway(tmp_path, "snapshot", str(job.pid), timeout=PATIENCE).stdout.strip()
        (reported,) = json.loads((tmp_path / path).read_text())["devices"]
        assert reported["bytes_in_use"] == 6 * SIZE and reported["bytes_spilled"] > 0

        def live_bytes():
            top = spillway(tmp_path, "top", "--once", "--json", str(job.pid), timeout=PATIENCE)
            (process,) = json.loads(top.stdout)["processes"]
            return [device["bytes_in_use"] for device in process["devices"]]

        wait_until(lambda: live_bytes() == [6 * SIZE])
        job.terminate()
        assert job.wait(PATIENCE) == -signal.SIGTERM
    (last,) = (each for each in reports(tmp_path).values() if each["reason"] == "term")
    assert last["devices"][0]["bytes_in_use"] == 6 * SIZE
