"""A green context's blocks belong to its primary context."""

import pytest

from driver import INVALID_VALUE, RELAXED
from harness import SETUPS, SIZES, exit_report, play
from test_pooling import assert_freed_block_stays_clear, overwrite_from


def its_blocks_outlive_it(cuda):
    green, context = cuda.new_green_context()
    cuda.call("cuCtxSetCurrent", context)
    pointers = [cuda.allocate(size) for size in SIZES]
    for pointer in pointers:
        cuda.write(pointer, b"kept")
    cuda.call("cuCtxSynchronize")
    cuda.call("cuCtxSetCurrent", cuda.primary)
    cuda.call("cuGreenCtxDestroy", green)
    for pointer in pointers:
        assert cuda.read(pointer, 4) == b"kept"
        assert cuda.attribute(pointer, "context") == cuda.primary
        cuda.free(pointer)


def a_free_waits_for_it_and_for_its_primary(cuda):
    _, context = cuda.new_green_context()
    for current, worker in (cuda.primary, context), (context, cuda.primary):
        cuda.call("cuCtxSetCurrent", current)
        for size in SIZES:
            assert_freed_block_stays_clear(cuda, size, overwrite_from(cuda, worker), cuda.free)


def its_capture_survives_a_free(cuda):
    pointer, (_, context) = cuda.allocate(1000), cuda.new_green_context()
    cuda.call("cuCtxSetCurrent", context)
    with cuda.capturing(cuda.new_stream(), RELAXED):
        cuda.free(pointer)


def it_may_hold_the_last_reference_to_its_primary(cuda):
    green, _ = cuda.new_green_context()
    pointer = cuda.allocate(1000)
    cuda.call("cuDevicePrimaryCtxRelease_v2", 0)
    cuda.write(pointer, b"live")
    cuda.call("cuGreenCtxDestroy", green)
    cuda.use_device(0)
    assert cuda.result("cuMemFree_v2", pointer) == INVALID_VALUE
    cuda.write(cuda.allocate(1000), b"anew")


@pytest.mark.any_driver
@pytest.mark.parametrize("setup", [name for name in SETUPS if name != "cuda11"])
@pytest.mark.parametrize(
    "program",
    [
        its_blocks_outlive_it,
        a_free_waits_for_it_and_for_its_primary,
        its_capture_survives_a_free,
        it_may_hold_the_last_reference_to_its_primary,
    ],
)
def test_a_green_context(program, setup, tmp_path):
    play(program, tmp_path, timeout=60, **SETUPS[setup])


def reuse_its_handle(cuda):
    green, context = cuda.new_green_context()
    cuda.call("cuCtxSetCurrent", context)
    cuda.allocate(1000)
    cuda.call("cuGreenCtxDestroy", green)
    assert cuda.make("cuCtxCreate_v2", 0, 1) == context
    assert cuda.attribute(cuda.allocate(2000), "context") == context


def test_its_handle_may_come_back_as_an_ordinary_context(tmp_path):
    play(reuse_its_handle, tmp_path, devices=2)
    assert [each["bytes_in_use"] for each in exit_report(tmp_path)["devices"]] == [1000, 2000]
