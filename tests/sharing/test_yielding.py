"""Under SPILLWAY_SHARE=on, an idle job yields to a busy one, and busy jobs divide the device."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from controls import CONTROLLED, pass_time
from driver import device_report
from harness import MiB, play, spillway, verdict_in, wait_until, warnings_in
from sharers import held_by, live_device, wait_for_laps, wait_until_idle

DEVICE = 512 * MiB
HEADROOM = DEVICE // 20
NEARLY = DEVICE // 50


@pytest.mark.parametrize("tier", ["managed", "sam"])
def test_two_jobs_take_turns(tier, start):
    jobs = [start(384, spill=tier), start(384, spill=tier)]
    for busy, idle in (jobs, jobs[::-1], jobs):
        idle.rest()
        busy.work()
        wait_until(lambda busy=busy: busy.report()["bytes_spilled"] == 0)
        # An evicted page of the sam tier comes back only when it is used.
        wait_until(lambda busy=busy: tier == "sam" or busy.on_host() == 0)
        assert 256 * MiB <= idle.report()["bytes_spilled"] <= 256 * MiB + 2 * HEADROOM + NEARLY
    assert all(job.is_intact() for job in jobs)


def test_a_request_waits_for_an_idle_neighbour_and_never_spills(start):
    idle = start(384)
    wait_until_idle(idle)
    busy = start(384)
    assert busy.report()["bytes_spilled_peak"] == 0 and busy.on_host() == 0
    assert idle.report()["bytes_yielded"] == idle.on_host() >= 256 * MiB


def test_an_idle_job_keeps_its_memory_while_nobody_is_short(start):
    idle = start(384)
    wait_until_idle(idle)
    busy = start(112)
    busy.work()
    wait_for_laps(busy, 50)
    assert idle.moved() == busy.moved() == idle.on_host() == 0


def test_the_free_figure_counts_what_an_idle_neighbour_would_yield(start):
    wait_until_idle(start(384))
    job = start()
    free = job.evaluate("cuda.free_bytes()")
    assert DEVICE - HEADROOM - NEARLY <= free <= DEVICE - HEADROOM
    job.evaluate(f"cuda.allocate({free})")
    assert job.report()["bytes_spilled_peak"] == 0


@pytest.mark.parametrize(
    ("needs", "shares"), [((384, 384), (243, 243)), ((96, 384, 448), (96, 195, 195))]
)
def test_busy_jobs_settle_on_fair_shares_and_then_stay(needs, shares, start):
    jobs = []
    for need in needs:
        jobs.append(start(need))
        jobs[-1].work()

    def are_fair():
        return all(abs(held_by(job) - share * MiB) <= NEARLY for job, share in zip(jobs, shares))

    wait_until(are_fair)
    wait_for_laps(jobs[0], 100)
    before = sum(job.moved() for job in jobs)
    wait_for_laps(jobs[0], 200)
    assert sum(job.moved() for job in jobs) - before < DEVICE / 100 and are_fair()


def test_pages_that_were_evicted_as_two_jobs_took_the_same_room_come_back(start):
    jobs = [start(16), start(16)]
    for job in jobs:
        job.work()
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda job: job.allocate(368), jobs))
    jobs[0].rest()
    wait_until(lambda: jobs[1].on_host() == 0)


def test_a_busy_job_yields_its_coldest_memory(start):
    first = start(384)
    first.work(16, 8)
    second = start(384)
    second.work()
    wait_until(lambda: first.on_host() >= 128 * MiB and first.on_host(True) == 0)


def test_a_job_that_waits_for_a_long_kernel_is_busy(start):
    waiting, other = start(384), start(384)
    other.work()
    stream = waiting.evaluate("cuda.new_stream()")
    waiting.evaluate(f"setattr(job, 'flag', cuda.block_stream({stream}))")
    waiting.evaluate(f"cuda.call('cuMemsetD8Async', job.blocks[0], 0, 1, {stream})")
    wait_for_laps(other, 200)
    assert live_device(waiting.pid).busy and held_by(waiting) >= 243 * MiB - NEARLY
    waiting.evaluate("setattr(job.flag, 'value', 1)")
    wait_until(lambda: other.on_host() == 0)


def be_alone(cuda):
    block = cuda.allocate(500 * MiB)
    pass_time(60)
    assert cuda.bytes_on_host(block, 500 * MiB) == device_report()["bytes_spilled_peak"] == 0


def test_a_job_that_is_alone_never_yields(card, tmp_path):
    assert play(be_alone, tmp_path, share="on", **card, **CONTROLLED).stderr == ""


def test_devices_are_matched_by_their_uuids(start):
    """Each process calls its own device number 0."""
    on_first = start(384, devices=2, CUDA_VISIBLE_DEVICES="0,1")
    on_second = start(384, devices=2, CUDA_VISIBLE_DEVICES="1,0")
    busy = start(384, devices=2, CUDA_VISIBLE_DEVICES="1")
    busy.work()
    wait_until(lambda: busy.on_host() == 0)
    assert on_second.on_host() >= 256 * MiB and on_first.moved() == 0


def test_yielded_bytes_count_against_the_spill_limit(start):
    idle = start(384, spill_limit="100M")
    wait_until_idle(idle)
    busy = start(384)
    busy.work()
    wait_until(lambda: idle.on_host() >= 100 * MiB)
    wait_for_laps(busy, 100)
    assert idle.report()["bytes_spilled_peak"] == 100 * MiB and busy.on_host() >= 156 * MiB
    assert idle.on_host() <= 100 * MiB + NEARLY  # On a full device, the driver may evict a little.
    assert idle.is_intact() and busy.is_intact()


def test_stream_ordered_memory_yields_each_time(start):
    idle, busy = start(16), start(16)
    busy.work()
    for _ in range(2):
        block = idle.evaluate("cuda.make('cuMemAllocAsync', 368 * MiB, None)")
        busy.allocate(384 - len(busy.evaluate("job.blocks")) * 16)
        wait_until(lambda: idle.report()["bytes_spilled"] >= 240 * MiB and busy.on_host() == 0)
        assert idle.report()["bytes_native"] == 0
        idle.evaluate(f"cuda.call('cuMemFreeAsync', {block}, None), cuda.call('cuCtxSynchronize')")


def test_a_yield_shows_in_top_the_metrics_and_the_verdict(start, tmp_path, capfd):
    idle = start(384)
    wait_until_idle(idle)
    busy = start(384)
    busy.work()
    wait_until(lambda: live_device(idle.pid).bytes_yielded == idle.on_host() > 0)
    wait_until(lambda: (device := live_device(busy.pid)) and device.busy)
    head, *rows = spillway(
        tmp_path, "top", "--once", str(idle.pid), str(busy.pid)
    ).stdout.splitlines()
    assert "Yielded" in head and [row.split()[2] for row in rows] == ["idle", "busy"]
    metrics = spillway(tmp_path, "metrics").stdout.splitlines()

    def metric(name, job):
        (line,) = (
            each for each in metrics if each.startswith(name + "{") and f'pid="{job.pid}"' in each
        )
        return float(line.split()[-1])

    assert (metric("spillway_busy", idle), metric("spillway_busy", busy)) == (0, 1)
    assert metric("spillway_yielded_bytes", idle) >= 256 * MiB
    assert metric("spillway_yielded_bytes", busy) == 0
    idle.end()
    (line,) = capfd.readouterr().err.splitlines()
    assert "device 0 is shared" in line
    verdict = verdict_in(tmp_path, f"{idle.pid}.json")
    assert verdict["cause"] == "neighbour" and verdict["neighbours"][0]["pid"] == busy.pid
    assert (
        json.loads((tmp_path / f"{idle.pid}.json").read_text())["devices"][0]["bytes_yielded_peak"]
        >= 256 * MiB
    )


def allocate_a_little(cuda):
    cuda.allocate(16 * MiB)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"spill": "pinned"}, "gives only its cached memory"),
        ({"placement": "order"}, "SPILLWAY_PLACEMENT=use applies instead"),
        ({"pool": "mapped"}, "SPILLWAY_SHARE=on needs movable memory"),
    ],
)
def test_a_setting_that_stands_in_the_way_gets_one_line(options, said, tmp_path):
    (line,) = warnings_in(play(allocate_a_little, tmp_path, share="on", **options))
    assert said in line
