"""Jobs whose memory is used unevenly. No numbers are computed.

usage: use_jobs.py record JOB STEPS      prints a trace: see tests/bench/use_traces.py
       use_jobs.py measure JOB SECONDS   prints the last step's share of bytes on the host, as JSON
       use_jobs.py time JOB STEPS        runs in modelled time: see tests/bench/speeds.py
"""

import ctypes
import json
import random
import sys
import time
from collections import Counter
from itertools import chain, count, cycle

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from jobs import VOCABULARY, WIDTH, loss_of, transformer
from operands import Operands, driver

GRANULE = 2 << 20
driver.simcuda_bytes_on_host.restype = ctypes.c_size_t


def tokens(rows, length):
    return torch.zeros(rows, length, dtype=torch.long, device="cuda")


def training(model, shapes, micro_batches=1, foreach=False, loss=loss_of):
    trained = [each for each in model.parameters() if each.requires_grad]
    optimiser, shapes = torch.optim.AdamW(trained, foreach=foreach), cycle(shapes)

    def step():
        for _ in range(micro_batches):
            loss(model, tokens(*next(shapes))).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def large_batch():
    return training(transformer(6), [(32, 128)], foreach=True)


def accumulation():
    return training(transformer(6), [(8, 128)], micro_batches=4)


def frozen():
    model = transformer(16)
    model[:2].requires_grad_(False)
    model[1].layers[-2:].requires_grad_(True)
    return training(model, [(8, 128)])


def varying_lengths():
    lengths = random.Random(0).choices(range(64, 193), k=100)
    return training(transformer(6), [(16, length) for length in lengths])


def checkpointed():
    def loss(model, batch):
        hidden = model[0](batch)
        for layer in model[1].layers:
            hidden = checkpoint(layer, hidden, use_reentrant=False, preserve_rng_state=False)
        return model[2](hidden).logsumexp(-1).mean()

    return training(transformer(8), [(16, 256)], loss=loss)


def wide_layers():
    widths = [1024, 4096, 2048, 8192, 512]
    layers = [nn.Sequential(nn.Linear(*pair), nn.GELU()) for pair in zip(widths, widths[1:])]
    model = nn.Sequential(nn.Embedding(VOCABULARY, 1024), *layers).cuda()
    return training(model, [(32, 128)], 2, loss=lambda model, batch: model(batch).square().mean())


def generation():
    """Each step makes one token, and copies every layer's keys and values to longer buffers."""
    model = transformer(12).requires_grad_(False)
    caches = [torch.zeros(2, 16, 96, WIDTH, device="cuda") for _ in model[1].layers]

    def step():
        hidden = model[0](tokens(16, 1))
        for at, layer in enumerate(model[1].layers):
            projected = nn.functional.linear(hidden, layer.self_attn.in_proj_weight)
            query, *new = projected.chunk(3, -1)
            keys, values = caches[at] = torch.cat([caches[at], torch.stack(new)], 2)
            hidden = hidden + layer.self_attn.out_proj((query @ keys.mT).softmax(-1) @ values)
            hidden = hidden + layer.linear2(layer.linear1(layer.norm2(hidden)).relu())
        model[2](hidden).argmax(-1)

    return step


def distillation():
    teacher = transformer(20).requires_grad_(False)

    def loss(model, batch):
        return nn.functional.mse_loss(model(batch), teacher(batch))

    return training(transformer(3), [(12, 96)], foreach=True, loss=loss)


def experts():
    """The first of them get most of the tokens."""
    layers = [
        nn.Sequential(nn.Linear(768, 3072), nn.SiLU(), nn.Linear(3072, 768)) for _ in range(8)
    ]
    model = nn.Sequential(nn.Embedding(VOCABULARY, 768), *layers).cuda()

    def loss(model, batch):
        hidden = model[0](batch).flatten(0, 1)
        for _ in range(4):
            parts = hidden.split([2048, 1024, 512, 256, 128, 64, 32, 32])
            hidden = hidden + torch.cat([expert(part) for expert, part in zip(model[1:], parts)])
        return hidden.square().mean()

    return training(model, [(32, 128)], loss=loss)


def stencil():
    """A solver, which touches most of its fields only now and then."""
    grid, *fields = (torch.zeros(1500, 1500 + 100 * at, device="cuda") for at in range(24))

    def step():
        for _ in range(40):
            around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
            grid[1:-1, 1:-1] = around / 4 + fields[-1][1:-1, 1:1499]
        for field in fields:
            field.mul_(0.99)

    return step


def one_large_tensor():
    """On a device of 200 MiB, only the first half of the tensor that it uses fits."""
    idle, used = (torch.empty(size << 20, dtype=torch.uint8, device="cuda") for size in (100, 160))

    def step():
        for _ in range(50):
            used.add_(1)
        return idle

    return step


def spike():
    """A training loop whose sixth step is an evaluation. That gathers the outputs of all its
    batches, which take several times the loop's memory."""
    layers = [nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(6)]
    model, numbers = nn.Sequential(nn.Embedding(1024, 1024), *layers).cuda(), count(1)
    train = training(model, [(16, 128)], loss=lambda model, batch: model(batch).square().mean())

    @torch.no_grad()
    def evaluate():
        return [model(tokens(16, 128)) for _ in range(100)]

    return lambda: evaluate() if next(numbers) == 6 else train()


def use_plain_attention():
    for kind in "flash", "mem_efficient", "cudnn":
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)


def record(job, steps):
    segments = {}

    def name(address, size):
        base, length = ctypes.c_uint64(), ctypes.c_size_t()
        driver.cuMemGetAddressRange_v2(*map(ctypes.byref, (base, length)), ctypes.c_uint64(address))
        if base.value not in segments:
            segments[base.value] = len(segments)
            print("a", segments[base.value], length.value)
        return f"{segments[base.value]}:{address - base.value}:{size}"

    with Operands(lambda ranges: print("k", *[name(*each) for each in ranges])):
        step = job()
        for _ in range(int(steps)):
            print("s")
            step()


def measure(job, seconds):
    """It takes at least six steps, and at least so long."""
    by_granule, on_host = Counter(), []

    def see(ranges):
        for address, size in ranges:
            on_host.append(driver.simcuda_bytes_on_host(*map(ctypes.c_uint64, (address, size))))
            for start in range(address // GRANULE * GRANULE, address + size, GRANULE):
                by_granule[start] += min(start + GRANULE, address + size) - max(start, address)

    with Operands(see):
        step = job()
        steps, end = 0, time.monotonic() + seconds
        while (steps := steps + 1) <= 6 or time.monotonic() < end:
            by_granule.clear()
            on_host.clear()
            step()

    segments = [(each["address"], each["total_size"]) for each in torch.cuda.memory_snapshot()]
    spilled = sum(driver.simcuda_bytes_on_host(*map(ctypes.c_uint64, each)) for each in segments)
    heats = sorted(
        by_granule[at] for base, size in segments for at in range(base, base + size, GRANULE)
    )
    total = sum(heats)
    figures = {"share": sum(on_host) / total, "best": sum(heats[: spilled // GRANULE]) / total}
    print(json.dumps(figures | {"reserved": torch.cuda.max_memory_reserved()}))


def run_in_modelled_time(job, steps):
    """Each line on stdin gives the seconds that the host spends before one step."""

    def run_kernel(ranges):
        words = (ctypes.c_uint64 * (2 * len(ranges)))(*chain.from_iterable(ranges))
        driver.simcuda_run_kernel(words, ctypes.c_size_t(len(ranges)))

    with Operands(run_kernel):
        step = job()
        driver.simcuda_end_step()
        for _ in range(int(steps)):
            driver.simcuda_spend_host_time(ctypes.c_double(float(sys.stdin.readline() or 0)))
            step()
            driver.simcuda_end_step()


if __name__ == "__main__":
    torch.set_num_threads(1)
    use_plain_attention()
    action, job_name, *rest = sys.argv[1:]
    actions = {"record": record, "measure": measure, "time": run_in_modelled_time}
    actions[action](globals()[job_name], *map(float, rest))
