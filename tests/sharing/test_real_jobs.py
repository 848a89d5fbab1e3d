"""Real PyTorch and llama.cpp share a simulated device."""

import contextlib
import json
import socket
import urllib.request

import pytest

from harness import ROOT, MiB, spillway, started, wait_until
from in_pytorch import PYTHON, stand_ins_for
from sharers import PyTorchJob, figures_now, live_device, take_a_turn
from stand_ins import CLIENTS, need_llama

pytestmark = pytest.mark.clients


@pytest.fixture
def pytorch(card, tmp_path):
    usual = card | stand_ins_for(tmp_path) | {"share": "on", "report": "%p.json", "PYTHONPATH": ""}
    with contextlib.ExitStack() as running:

        def start(*arguments, **variables):
            command = [PYTHON, ROOT / "tests/pytorch/jobs.py", *arguments]
            process = running.enter_context(started(command, tmp_path, **usual | variables))
            running.callback(process.kill)
            return PyTorchJob(process)

        yield start


def losses_alone(pytorch, steps, folder):
    alone = pytorch("train_on_demand", preload=False, SIMCUDA_NODE=folder / "other")
    return [alone.step() for _ in range(steps)]


@pytest.mark.parametrize("allocator", ["backend:native", "backend:cudaMallocAsync"])
def test_two_trainers_take_turns_and_keep_their_losses(allocator, pytorch, tmp_path):
    jobs = [pytorch("train_on_demand", PYTORCH_CUDA_ALLOC_CONF=allocator) for _ in range(2)]
    for job in jobs * 2:
        take_a_turn(job, tmp_path)
    for job in jobs:
        figures = figures_now(job, tmp_path)
        assert (
            figures["bytes_in_use_peak"] > 330 * MiB and figures["bytes_yielded_peak"] > 100 * MiB
        )
        job.end()
    alone = losses_alone(pytorch, max(len(job.answers) for job in jobs), tmp_path)
    assert all(job.answers == alone[: len(job.answers)] for job in jobs)


@pytest.mark.parametrize("allocator", ["backend:native", "expandable_segments:True"])
def test_an_idle_job_gives_up_its_cache_before_its_tensors(allocator, pytorch, start):
    idle = pytorch("idle_with_a_cache", PYTORCH_CUDA_ALLOC_CONF=allocator)
    assert idle.step() == 400
    wait_until(lambda: (device := live_device(idle.pid)) and device.busy is False)
    device = live_device(idle.pid)
    assert (device.bytes_tensors, device.bytes_tensor_cache) == (100 * MiB, 300 * MiB)
    assert start(368).report()["bytes_spilled_peak"] == 0
    wait_until(lambda: live_device(idle.pid).bytes_tensor_cache == 0)
    assert idle.step() == 100 and live_device(idle.pid).bytes_spilled_peak == 0
    idle.end()


def test_a_new_limit_takes_the_cache_even_of_plain_memory(pytorch, tmp_path):
    job = pytorch("idle_with_a_cache", "1", share="off", devices=2)
    job.step()
    said = spillway(tmp_path, "limit", str(job.pid), "128M").stdout
    assert "Device 1 has a limit of 128.0 MiB. The process holds 100.0 MiB there." in said
    job.end()


class LlamaServer:
    def __init__(self, process, port):
        self.pid, self._address = process.pid, f"http://127.0.0.1:{port}"
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def is_ready(self):
        with contextlib.suppress(OSError), self._open(f"{self._address}/health"):
            return True
        return False

    def step(self):
        question = {"prompt": "hello", "n_predict": 32, "ignore_eos": True, "temperature": 0}
        with self._open(f"{self._address}/completion", json.dumps(question).encode()) as answer:
            assert json.load(answer)["tokens_predicted"] == 32


def test_a_llama_server_and_a_trainer_take_turns(pytorch, card, tmp_path):
    need_llama()
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [CLIENTS / "on", "512", "llama-server", "-m", CLIENTS / "model.gguf", "-ngl", "99"]
    command += ["-c", "512", "-t", "1", "--fit", "off", "--host", "127.0.0.1", "--port", str(port)]
    with started(command, tmp_path, share="on", HOME=tmp_path, **card) as process:
        server, trainer = LlamaServer(process, port), pytorch("train_on_demand")
        wait_until(server.is_ready)
        for job in [server, trainer] * 2:
            take_a_turn(job, tmp_path)
        assert all(
            figures_now(job, tmp_path)["bytes_yielded_peak"] > 100 * MiB
            for job in (server, trainer)
        )
        process.terminate()
    assert trainer.answers == losses_alone(pytorch, len(trainer.answers), tmp_path)
