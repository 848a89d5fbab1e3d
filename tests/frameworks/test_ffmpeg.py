"""An unmodified FFmpeg holds 100 frames, 400 MiB as the driver rounds them, on the device."""

import pytest

from harness import exit_report, run

pytestmark = pytest.mark.clients

START = ["ffmpeg", "-nostdin", "-v", "error"]
INPUT = ["-f", "lavfi", "-i", "testsrc2=s=1280x720:r=25:d=4"]
OUTPUT = ["-f", "framemd5", "-"]
ON_HOST = [*START, *INPUT, "-vf", "format=yuv420p,reverse", *OUTPUT]
ON_DEVICE = [
    *START,
    *["-init_hw_device", "cuda=c:0", "-filter_hw_device", "c"],
    *INPUT,
    *["-vf", "format=yuv420p,hwupload,reverse,hwdownload,format=yuv420p"],
    *OUTPUT,
]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    checksums = run(ON_HOST, tmp_path_factory.mktemp("ffmpeg"), preload=False).stdout
    assert len([line for line in checksums.splitlines() if not line.startswith("#")]) == 100
    return checksums


def test_a_roomy_device_gives_the_same_frames_with_and_without_spillway(expected, tmp_path):
    assert run(ON_DEVICE, tmp_path, preload=False, mib=8192).stdout == expected
    done = run(ON_DEVICE, tmp_path, mib=8192)
    assert (done.stdout, done.stderr) == (expected, "")
    (device,) = exit_report(tmp_path)["devices"]
    assert device["requests"] >= 100 and device["driver_allocs"] <= 10
    assert device["bytes_spilled_peak"] == device["bytes_leaked"] == 0


def test_it_fails_alone_on_a_small_device(tmp_path):
    done = run(ON_DEVICE, tmp_path, status=None, preload=False, mib=64)
    assert done.returncode != 0 and "CUDA_ERROR_OUT_OF_MEMORY" in done.stderr


@pytest.mark.parametrize(
    ("features", "tier"), [("sam", "sam"), ("managed", "managed"), ("", "pinned")]
)
def test_it_finishes_on_that_device_under_spillway(features, tier, expected, tmp_path):
    assert run(ON_DEVICE, tmp_path, mib=64, features=features).stdout == expected
    (device,) = exit_report(tmp_path)["devices"]
    assert device["spill_tier"] == tier and device["bytes_spilled_peak"] > 2 * device["bytes_total"]
