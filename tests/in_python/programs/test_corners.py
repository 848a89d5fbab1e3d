"""Tests for the plugin to run. Each one's name says whether it should pass."""

import ctypes

import pytest
import torch

MiB = 1 << 20
KEPT = {}
pytestmark = pytest.mark.spillway(max_leaked=0)


def tensor(mebibytes):
    return torch.empty(mebibytes * MiB, dtype=torch.uint8, device="cuda")


@pytest.fixture(scope="session")
def cache():
    return [tensor(32)]


@pytest.fixture
def scratch():
    return [tensor(4)]


def test_passes_with_tensors_in_its_own_fixture_and_in_a_cycle(scratch, monkeypatch):
    scratch += tensor(4), scratch
    monkeypatch.setitem(KEPT, "for now", tensor(4))


def test_passes_by_running_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError):
        tensor(300)


@pytest.mark.spillway(max_spilled="200M")
def test_passes_by_spilling():
    tensor(300)


def test_passes_by_running_out_of_memory_again():
    test_passes_by_running_out_of_memory()


@pytest.mark.spillway(max_spilled="1M")
def test_fails_by_spilling():
    tensor(300)


@pytest.mark.spillway(max_leaked=None)
def test_passes_without_its_modules_budget():
    KEPT["<b>\x1b[2J"] = [tensor(3), tensor(3)]


def test_fails_by_itself():
    assert len(tensor(8)) == 0


@pytest.mark.spillway(max_peak="a lot")
def test_fails_with_a_bad_size():
    pass


@pytest.mark.spillway(peak=1)
def test_fails_with_a_bad_keyword():
    pass


def test_fails_by_leaking_outside_pytorch():
    pointer = ctypes.c_void_p()
    assert (
        ctypes.CDLL("libcudart.so.13").cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(MiB)) == 0
    )


def test_fails_by_leaking_into_a_shared_fixture_as_the_last_test(cache):
    cache.append(tensor(5))
