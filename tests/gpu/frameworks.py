"""Short jobs for PyTorch, CuPy and JAX. They use whole numbers, so every run prints the same."""

import os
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


def torch_holding():
    import torch

    live = [torch.full((250 * MiB // 8,), index, device="cuda") for index in range(12)]
    print([int(tensor.sum()) for tensor in live])


def small_numbers(*shape):
    """Sums of their products are exact in single precision."""
    import torch

    return torch.randint(4, shape, generator=torch.Generator().manual_seed(0)).float().cuda()


def print_sum(tensor):
    """Some of cuDNN's algorithms go through a Fourier transform, and are off by a little."""
    print(int(tensor.cpu().round().long().sum()))


def torch_gemm():
    factor = small_numbers(2048, 2048)
    print_sum(factor @ factor.T)


def torch_cudnn():
    import torch

    images, filters = small_numbers(16, 32, 96, 96), small_numbers(32, 32, 3, 3)
    assert torch.backends.cudnn.is_acceptable(images)
    torch.backends.cudnn.allow_tf32 = False
    print_sum(torch.nn.functional.conv2d(images, filters))


def torch_triton():
    from triton_kernel import double

    values = small_numbers(8 * MiB)
    double[(values.numel() // 1024,)](values)
    print_sum(values)


def cupy_without_a_pool():
    import cupy

    cupy.cuda.set_allocator(None)
    print(int(cupy.ones(100 * MiB // 8, dtype=cupy.int64).sum()))


def dlpack_from_cupy_to_torch():
    import cupy
    import torch

    tensor = torch.from_dlpack(cupy.arange(64 * MiB // 8, dtype=cupy.int64))
    print(tensor.device, int(tensor.sum()))


def jax_start():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Other jobs run beside it.
    import jax

    print(jax.default_backend(), int(jax.numpy.arange(1000).sum()))


def jax_job():
    """Alone it takes only what it needs, as other jobs run beside it."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    live = [jax.numpy.full(100 * MiB // 4, index, dtype="int32") for index in range(6)]
    print(jax.default_backend(), [int(array.sum()) for array in live])


def cupy_job():
    import cupy

    for size in range(100, 400, 50):
        print(int(cupy.ones(size * MiB // 8, dtype=cupy.int64).sum()))
    live = [cupy.full(100 * MiB // 8, index, dtype=cupy.int64) for index in range(8)]
    print([int(array.sum()) for array in live])


if __name__ == "__main__":
    globals()[sys.argv[1]]()
