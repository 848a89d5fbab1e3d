"""Operators as the launches that a GPU would get.

The stand-in runtime drops PyTorch's kernels, whose parameters only their binaries describe. Under
`with Operands(...):` each operator becomes one launch on the simulator, of a kernel that takes the
pointers to its operands.
"""

import ctypes
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from compute import LAUNCH_NO_KERNEL

driver = ctypes.CDLL("libcuda.so.1")
driver.simcuda_kernel.restype = ctypes.c_void_p


@functools.cache
def kernel_with(pointers):
    """They lie in one struct, as those of PyTorch's elementwise kernels do."""
    return ctypes.c_void_p(driver.simcuda_kernel((ctypes.c_size_t * 1)(8 * pointers), 1, 0))


def tensors_in(values):
    """An operator's arguments nest only in lists, so this is quicker than PyTorch's own walk."""
    for each in values:
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, (list, tuple)):
            yield from tensors_in(each)


def range_of(tensor):
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), (last + 1) * tensor.element_size()


class Operands(TorchDispatchMode):
    """`see` gets each operator's ranges, which no launch shows, as pairs of address and bytes."""

    def __init__(self, see):
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        if operator.is_view or operator.overloadpacket in LAUNCH_NO_KERNEL:
            return results
        tensors = tensors_in((*args, *(kwargs or {}).values(), results))
        if ranges := [range_of(each) for each in tensors if each.is_cuda and each.numel()]:
            pointers = (ctypes.c_uint64 * len(ranges))(*(address for address, _ in ranges))
            parameters = (ctypes.c_void_p * 1)(ctypes.addressof(pointers))
            stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))
            kernel = kernel_with(len(ranges))
            assert driver.cuLaunchKernel(kernel, *[1] * 6, 0, stream, parameters, None) == 0
            self.see(ranges)
        return results
