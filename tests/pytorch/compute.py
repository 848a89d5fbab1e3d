"""Real numbers without kernels.

Under `with Compute():` each operator runs as usual, so that PyTorch makes its true allocations, and
also on the CPU, which reads and writes the very same bytes. That works because the simulator's
device memory is host memory. So a block that is lost or reused too early changes the result.
"""

import ctypes

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
LAUNCH_NO_KERNEL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._local_scalar_dense, aten._unsafe_view, aten.set_, aten.resize_),
    *(aten.record_stream, aten.is_pinned),
}

# A graph may call them for as long as the process lives.
host_functions = []


def is_on_device(value):
    if isinstance(value, torch.device):
        return value.type == "cuda"
    return isinstance(value, torch.Tensor) and value.is_cuda


def on_cpu(value):
    """For a tensor, one over the same bytes that doesn't keep them alive."""
    if not is_on_device(value):
        return value
    cpu = torch.device("cpu")
    if isinstance(value, torch.device):
        return cpu
    storage = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), cpu, storage.nbytes()
    )
    shape = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(storage, *shape)


def store(values, targets):
    for value, target in zip(tree_leaves(values), tree_leaves(targets)):
        if isinstance(target, torch.Tensor) and value is not None:
            target.copy_(value)


def in_stream(work):
    """Makes `work` a node of the graph that is being captured, where the kernel would have been."""
    host_functions.append(
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(torch.no_grad()(lambda _: work()))
    )
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    assert ctypes.CDLL("libcudart.so.13").cudaLaunchHostFunc(stream, host_functions[-1], None) == 0


class Compute(TorchDispatchMode):
    def __enter__(self):
        # Their CUDA operators have no twins for the CPU.
        torch.backends.cudnn.enabled = False
        for kind in "flash", "mem_efficient", "cudnn":
            getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
        return super().__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        uses_device = any(map(is_on_device, tree_leaves((args, kwargs))))
        if operator.is_view or operator.overloadpacket in LAUNCH_NO_KERNEL or not uses_device:
            return operator(*args, **kwargs)

        cpu_args, cpu_kwargs = tree_map(on_cpu, (args, kwargs))

        def compute():
            return operator(*cpu_args, **cpu_kwargs)

        is_captured = torch.cuda.is_current_stream_capturing()
        if not is_captured:
            torch.cuda.synchronize()
        if operator._schema.is_mutable:  # On the CPU alone, or a copy would be applied twice.
            in_stream(compute) if is_captured else compute()
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        if is_captured:
            results = operator(*args, **kwargs)
            targets = tree_map(on_cpu, results)
            in_stream(lambda: store(compute(), targets))
            return results

        values, results = compute(), operator(*args, **kwargs)
        torch.cuda.synchronize()
        for value, result in zip(tree_leaves(values), tree_leaves(results)):
            if not isinstance(result, (torch.Tensor, type(None))):
                return values  # A number that was read from the device.
            if result is not None and value is not None and result.shape != value.shape:
                result.resize_(value.shape)  # Its shape depends on the data.
        store(values, tree_map(on_cpu, results))
        return results
