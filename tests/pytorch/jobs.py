"""PyTorch jobs, as users write them. All but `time_a_step` print the same in every run.

usage: jobs.py JOB [ARGUMENT]
"""

import atexit
import contextlib
import os
import statistics
import sys
import time

import torch
from torch import nn

MiB = 1 << 20
VOCABULARY, WIDTH, LENGTH = 8192, 512, 32


def transformer(layers=4):
    """With its gradients and Adam's moments, it takes about 330 MiB."""
    layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), encoder, nn.Linear(WIDTH, VOCABULARY))
    return model.cuda()


def loss_of(model, tokens):
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def fit(model, batches):
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-3, foreach=False)
    for tokens in batches:
        optimiser.zero_grad()
        loss = loss_of(model, tokens.cuda(non_blocking=True))
        loss.backward()
        optimiser.step()
        print(loss.item(), flush=True)


def time_a_step(seconds):
    """Prints the median time of the steps in the second half of the run."""
    model, laps = transformer(6), []
    optimiser = torch.optim.Adam(model.parameters())
    tokens = torch.zeros(8, 128, dtype=torch.long, device="cuda")
    while len(laps) < 6 or sum(laps) < float(seconds):
        start = time.perf_counter()
        for _ in range(4):
            loss_of(model, tokens).backward()
        optimiser.step()
        optimiser.zero_grad()
        torch.cuda.synchronize()
        laps.append(time.perf_counter() - start)
    print(statistics.median(laps[len(laps) // 2 :]))


def train():
    fit(transformer(), [torch.randint(VOCABULARY, (4, LENGTH))] * 3)


def train_on_demand():
    """Takes a step for each line of its input, and is idle between them."""
    tokens = torch.randint(VOCABULARY, (4, LENGTH))
    fit(transformer(), (tokens for _ in sys.stdin))


def idle_with_a_cache(device="0"):
    """It has 100 MiB of tensors and 300 MiB of cache, and says for each line what it has left."""
    kept = torch.full((100 * MiB,), 7, dtype=torch.uint8, device=f"cuda:{device}")
    torch.empty(300 * MiB, dtype=torch.uint8, device=kept.device)
    for _ in sys.stdin:
        print(torch.cuda.memory_reserved(kept.device) // MiB, flush=True)
    assert kept.cpu().unique().tolist() == [7]


def train_with_workers():
    """They are forked once CUDA has started, and a thread pins their batches."""
    model, rows = transformer(), torch.randint(VOCABULARY, (4, LENGTH)).repeat(3, 1)
    fit(model, torch.utils.data.DataLoader(rows, batch_size=4, num_workers=2, pin_memory=True))


def train_in_a_graph():
    """The gradients are allocated during the capture, where PyTorch can't empty its cache."""
    model, tokens = transformer(layers=10), torch.randint(VOCABULARY, (4, LENGTH)).cuda()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    warm_up, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        loss_of(model, tokens).backward()
    torch.cuda.current_stream().wait_stream(warm_up)
    optimiser.zero_grad()
    with torch.cuda.graph(graph):
        loss = loss_of(model, tokens)
        loss.backward()
        optimiser.step()
    for _ in range(3):
        graph.replay()
        print(loss.item(), flush=True)


def generate(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokeniser = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder).cuda()
    prompt = tokeniser("The capital of France is", return_tensors="pt").to("cuda")
    tokens = model.generate(**prompt, max_new_tokens=8, pad_token_id=tokeniser.eos_token_id)
    print(tokeniser.decode(tokens[0].tolist()))


def ones(mebibytes):
    return torch.ones(mebibytes * MiB, dtype=torch.uint8, device="cuda")


def grow(mebibytes):
    """No tensor can use the cache that the others have left, as each has a stream of its own."""
    for size in range(int(mebibytes) // 2, int(mebibytes) + 1, int(mebibytes) // 8):
        with torch.cuda.stream(torch.cuda.Stream()):
            print(size, ones(size)[-1].item(), flush=True)
        torch.cuda.synchronize()


def use_a_private_pool(mebibytes):
    """PyTorch doesn't empty its cache and ask again here."""
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        print(ones(int(mebibytes))[-1].item(), flush=True)


def spill_and_go_on(step):
    """It spills, and then frees its plain memory and runs for long enough to be turned over."""
    held = [ones(20) for _ in range(10)]
    time.sleep(0.5)
    held.clear()
    for _ in range(20):
        ones(20)
        step()
        time.sleep(0.05)


def outlast_a_private_pool():
    """The pool has an idle segment, which `torch.cuda.empty_cache` doesn't release."""
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        total = ones(2)[:1].add_(1)
        ones(40)

    def step():
        with torch.cuda.use_mem_pool(pool):
            total.add_(ones(40)[:1] * 2)

    spill_and_go_on(step)
    print(total.item())


def outlast_a_graph():
    """The graph goes on using a temporary that has been freed, as those of `torch.compile` do."""
    total, graph = ones(2)[:1].add_(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total.add_(ones(40)[:1] * 2)
    spill_and_go_on(graph.replay)
    print(total.item())


def outlast_a_compiled_model():
    """`torch.compile` checks its private pool's blocks whenever it records or replays a graph.

    It leaves a model under `Compute` uncompiled, so this job computes nothing.
    """
    from torch._inductor.cudagraph_trees import get_manager
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes():
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3))).cuda()
        compiled, batch = torch.compile(model, backend="cudagraphs"), torch.zeros(2048, 1024).cuda()

        def step():
            torch.compiler.cudagraph_mark_step_begin()
            model.zero_grad()
            compiled(batch).sum().backward()

        for _ in range(3):  # The graphs are recorded after a step of warming up.
            step()
        spill_and_go_on(step)
    print(get_manager(0, create_if_none_exists=False).new_graph_id().id)


def keep_to_a_fraction(mebibytes):
    torch.cuda.set_per_process_memory_fraction(0.9)
    live = [ones(20) for _ in range(int(mebibytes) // 20)]
    print(sum(tensor[-1].item() for tensor in live))


def load_with_a_device_map(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
    print(*sorted(set(map(str, model.hf_device_map.values()))))


def find_the_batch_size(window=""):
    """The largest tensors are the backward pass's, which PyTorch runs in a thread of its own."""
    from accelerate import find_executable_batch_size

    @find_executable_batch_size(starting_batch_size=256)
    def step(rows):
        weights = torch.ones(rows, MiB // 4, device="cuda", requires_grad=True)
        (weights[0] * weights[1]).sum().backward()
        return rows

    if window:
        import spillway

        step = spillway.resident()(step)
    print(step())


def outgrow_the_cache():
    """On 1 GiB, the last tensor fits only once the cache has been emptied."""
    [torch.empty(117 << 20, dtype=torch.uint8, device="cuda") for _ in range(6)]
    print(torch.empty(600 << 20, dtype=torch.uint8, device="cuda").numel())


def fill_a_pool_of_a_plugin(library):
    """It takes nine tenths of the size that it is told, as vLLM does."""
    plugin = torch.cuda.memory.CUDAPluggableAllocator(library, "plugin_allocate", "plugin_free")
    pool = torch.cuda.MemPool(plugin.allocator())
    size = torch.cuda.mem_get_info()[1] // 10
    with torch.cuda.use_mem_pool(pool):
        kept = [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(9)]
    print(len(kept))
    kept.clear()
    del pool


def kernels():
    """On the simulator, the CPU does their work."""
    if "SIMCUDA_MIB" not in os.environ:
        torch.use_deterministic_algorithms(True)
        return contextlib.nullcontext()
    from compute import Compute

    torch.set_num_threads(1)
    return Compute()


# After a backward pass, even one that raised, autograd's thread needs the GIL once more. It aborts
# the process if Python is already shutting down.
atexit.register(time.sleep, 0.2)


def free_every_tensor():
    """A segment's last mapping may be more than any tensor reaches."""
    for _ in range(20):
        tensors = [
            torch.empty(size << 20, dtype=torch.uint8, device="cuda") for size in (30, 3, 50)
        ]
        del tensors


if __name__ == "__main__":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:2"
    torch.manual_seed(0)
    with kernels():
        globals()[sys.argv[1]](*sys.argv[2:])
