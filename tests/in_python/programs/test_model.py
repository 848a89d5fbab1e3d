import pytest
import torch

HISTORY = []


@pytest.fixture(scope="session")
def model():
    return torch.nn.Linear(4096, 4096).cuda().requires_grad_(False)


def batch(rows):
    return torch.zeros(rows, 4096, device="cuda")


@pytest.mark.spillway(max_peak="16M", max_leaked=0)
def test_tidy(model):
    assert model(batch(256)).shape == (256, 4096)


@pytest.mark.spillway(max_leaked=0)
def test_leaking(model):
    HISTORY.append(model(batch(512)))


@pytest.mark.spillway(max_peak="16M")
def test_greedy(model):
    copies = batch(256).repeat(16, 1)
    assert model(copies[:256]).shape == (256, 4096)
