"""The simulator's log of overcommits, on which the rehearsal of `make gpu-check` relies."""

import pytest

from harness import MiB, play


def take(cuda, steps):
    """The device has 1024 MiB."""
    for what, mebibytes in steps:
        if what == "plain":
            cuda.try_allocate(mebibytes * MiB)
        elif what == "managed":
            managed = cuda.make("cuMemAllocManaged", mebibytes * MiB, 1)
        else:
            cuda.call("cuMemPrefetchAsync", managed, mebibytes * MiB, 0, None)
            cuda.call("cuCtxSynchronize")


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([("managed", 256), ("prefetch", 256), ("plain", 768)], set()),
        ([("plain", 2048)], set()),
        ([("managed", 600), ("managed", 600)], {"more managed memory than is free"}),
        ([("managed", 256), ("prefetch", 256), ("plain", 770)], {"an eviction"}),
        ([("managed", 256), ("plain", 1000), ("prefetch", 256)], {"an eviction"}),
        ([("managed", 256), ("plain", 1024), ("prefetch", 256)], {"no room for a page"}),
    ],
)
def test_it_names_each_kind_and_the_program(steps, expected, tmp_path):
    (log := tmp_path / "log").touch()
    play(take, tmp_path, steps, preload=False, SIMCUDA_OVERCOMMIT_LOG=log)
    lines = log.read_text().splitlines()
    assert {line.partition(":")[0] for line in lines} == expected
    assert all("test_overcommit_log.take(" in line for line in lines)
