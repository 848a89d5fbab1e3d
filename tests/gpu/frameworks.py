"""Short jobs for PyTorch and CuPy. They use whole numbers, so every run prints the same."""

import sys

MiB = 1 << 20


def double_in_place(tensors, done):
    import torch

    for tensor in tensors.get():
        tensor *= 2
    del tensor
    torch.cuda.synchronize()
    done.set()


def torch_sharing():
    """PyTorch takes a shared tensor's offset from the pointer that `cudaMalloc` gave it."""
    import torch

    tensors = [torch.arange(count, device="cuda") for count in (10, 1000, 300_000, 300_000)]
    processes = torch.multiprocessing.get_context("spawn")
    queue, done = processes.Queue(), processes.Event()
    child = processes.Process(target=double_in_place, args=(queue, done))
    child.start()
    queue.put(tensors)
    assert done.wait(90)
    child.join()
    print([int(tensor.sum()) for tensor in tensors])


def torch_job():
    """Its cache outgrows a small device, and in the end so do its live tensors."""
    import torch

    for size in range(100, 400, 50):
        print(int(torch.ones(size * MiB // 8, dtype=torch.int64, device="cuda").sum()))
    live = [torch.full((100 * MiB // 8,), index, device="cuda") for index in range(8)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = live[1] + live[7]
    graph.replay()
    print([int(tensor.sum()) for tensor in [*live, total]])


def cupy_job():
    import cupy

    for size in range(100, 400, 50):
        print(int(cupy.ones(size * MiB // 8, dtype=cupy.int64).sum()))
    live = [cupy.full(100 * MiB // 8, index, dtype=cupy.int64) for index in range(8)]
    print([int(array.sum()) for array in live])


if __name__ == "__main__":
    globals()[sys.argv[1]]()
