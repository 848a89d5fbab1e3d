"""The initial pool, the release threshold, and the thread that returns long-idle pages."""

import threading

import pytest

from controls import CONTROLLED, pass_time
from driver import GLOBAL, device_report
from harness import PROGRAMS, MiB, play, wait_until

# Pages are old after 8 seconds.
WELL_PAST_OLD_AGE = 9.5


def reserved():
    """A report makes no call to the driver, and so is none of the program's."""
    return device_report()["bytes_reserved"]


def wait_until_reserved(count):
    for _ in range(round(10 * WELL_PAST_OLD_AGE)):
        if reserved() != count:
            pass_time(0.1)
    assert reserved() == count


def leave_an_idle_page(cuda):
    """Beside it stays a busy one, of 2 MiB."""
    kept = cuda.allocate(1000)
    cuda.write(kept, b"kept")
    cuda.free(cuda.allocate(40 * MiB))
    return kept


def make_no_further_call(cuda):
    kept = leave_an_idle_page(cuda)
    cuda.call("cuMemFreeAsync", cuda.allocate(50 * MiB), cuda.new_stream())
    assert reserved() >= 52 * MiB
    wait_until_reserved(2 * MiB)
    assert cuda.read(kept, 4) == b"kept"


def unload_a_model(cuda):
    """The other device's page is older, but most of that device's memory is still in use."""
    for device, freed in (1, 100 * MiB), (0, 600 * MiB):
        cuda.use_device(device)
        cuda.allocate(200 * MiB)
        cuda.free(cuda.allocate(freed))
    wait_until_reserved(200 * MiB)
    assert cuda.figure("used", 1) == 300 * MiB


def assert_it_stays(cuda):
    before = reserved()
    pass_time(WELL_PAST_OLD_AGE)
    assert reserved() == before > 2 * MiB and cuda.figure("cuMemFree_v2") == 0


def keep_the_device_busy(cuda, in_a_peer):
    leave_an_idle_page(cuda)
    if in_a_peer:
        cuda.use_device(1)
        cuda.call("cuCtxEnablePeerAccess", cuda.primary, 0)
    flag = cuda.block_stream(cuda.new_stream())
    assert_it_stays(cuda)
    flag.value = 1
    wait_until_reserved(2 * MiB)


def capture_all_the_while(cuda):
    leave_an_idle_page(cuda)
    with cuda.capturing(cuda.new_stream(), GLOBAL):
        assert_it_stays(cuda)
        assert cuda.figure("cuCtxRecordEvent") == 0
    wait_until_reserved(2 * MiB)


def free_once_more(cuda):
    kept = leave_an_idle_page(cuda)
    assert_it_stays(cuda)
    cuda.free(cuda.allocate(1000))
    assert reserved() == 2 * MiB
    assert cuda.read(kept, 4) == b"kept"


def keep_it(cuda):
    leave_an_idle_page(cuda)
    assert_it_stays(cuda)


def keep_the_initial_page(cuda):
    cuda.free(cuda.allocate(1000))
    assert_it_stays(cuda)


def reset_again_and_again(cuda):
    """Sweeps meet contexts that are ending, and handles that have come back."""
    cuda.free(cuda.allocate(1))
    sweeps = threading.Thread(target=pass_time, args=[3000])
    sweeps.start()
    while sweeps.is_alive():
        cuda.call("cuMemFreeAsync", cuda.allocate(3 * MiB), None)
        cuda.call("cuDevicePrimaryCtxReset_v2", 0)
        cuda.use_device(0)
    assert reserved() == cuda.figure("used") == 0


def test_sweeps_disturb_no_reset(tmp_path):
    assert (
        play(
            reset_again_and_again, tmp_path, report="off", release_threshold=0, **CONTROLLED
        ).stderr
        == ""
    )


def unload_everything(cuda):
    cuda.free(cuda.allocate(40 * MiB))
    wait_until(lambda: reserved() == 0)


def test_an_unused_cache_goes_back_by_the_real_clock_too(tmp_path):
    play(unload_everything, tmp_path)


@pytest.mark.parametrize(
    ("program", "arguments", "options"),
    [
        (make_no_further_call, [], {}),
        (make_no_further_call, [], {"free": "deferred"}),
        (unload_a_model, [], {"devices": 2}),
        (keep_the_device_busy, [False], {}),
        (keep_the_device_busy, [True], {"devices": 2}),
        (capture_all_the_while, [], {}),
        (free_once_more, [], {"LD_LIBRARY_PATH": PROGRAMS / "sim-cuda11"}),
        (keep_it, [], {"release_threshold": "100%"}),
        (keep_the_initial_page, [], {"initial_pool_size": "64M"}),
    ],
)
def test_long_idle_pages_go_back_when_that_takes_no_wait(program, arguments, options, tmp_path):
    assert play(program, tmp_path, *arguments, report="off", **options, **CONTROLLED).stderr == ""


def free_under_a_threshold(cuda, most):
    for pointer in [cuda.allocate(40 * MiB) for _ in range(5)]:
        cuda.free(pointer)
    assert most - 40 * MiB < device_report()["bytes_idle"] == reserved() <= most


@pytest.mark.any_driver
@pytest.mark.parametrize(("threshold", "most"), [("0", 0), ("100M", 100 * MiB)])
def test_a_threshold_caps_the_idle_bytes_at_each_free(threshold, most, tmp_path):
    play(free_under_a_threshold, tmp_path, most, release_threshold=threshold, pool="exclusive")


def outgrow_idle_pages(cuda, busy):
    cuda.free(cuda.allocate(100 * MiB))
    flag = cuda.block_stream(cuda.new_stream()) if busy else None
    cuda.allocate(200 * MiB)
    assert device_report()["bytes_reserved_peak"] == (300 if busy else 200) * MiB
    if flag is not None:
        flag.value = 1


@pytest.mark.any_driver
@pytest.mark.parametrize("busy", [False, True])
def test_idle_pages_make_way_for_a_new_one_only_on_an_idle_device(busy, tmp_path):
    play(outgrow_idle_pages, tmp_path, busy, timeout=30)


def live_in_the_initial_pool(cuda):
    cuda.allocate(1)
    assert reserved() == 256 * MiB
    pointers = [cuda.allocate(size) for size in (100, 3 * MiB, 700, 200 * MiB, 500_000)]
    assert [pointer % 65536 for pointer in pointers[1::2]] == [0, 0]
    assert device_report()["driver_allocs"] == 1


@pytest.mark.any_driver
def test_the_initial_pool_is_reserved_at_the_first_request_and_serves_every_size(tmp_path):
    assert play(live_in_the_initial_pool, tmp_path, initial_pool_size="256M").stderr == ""


def allocate_a_little(cuda, expected):
    cuda.allocate(1000)
    assert reserved() == expected


@pytest.mark.parametrize(
    ("options", "expected", "warning"),
    [
        ({"initial_pool_size": "25%"}, 256 * MiB, ""),
        ({"initial_pool_size": "2G", "device_limit": "100M"}, 100 * MiB, "has 1.9 GiB less room"),
        ({"initial_pool_size": "64M", "pool": "exclusive"}, 1024, "is ignored"),
    ],
)
def test_an_initial_size_that_cannot_be_had_is_explained(options, expected, warning, tmp_path):
    said = play(allocate_a_little, tmp_path, expected, **options).stderr
    assert warning in said and said.count("SPILLWAY_INITIAL_POOL_SIZE") == bool(warning)
