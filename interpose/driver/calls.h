// The driver's calls that Spillway replaces, and the further ones that it makes.
// This file holds nothing else, because the linker's export list is made from it too.
#pragma once

// The exported symbols, `dlsym` and `cuGetProcAddress` all derive from this table. The unsuffixed
// memory calls are the old 32-bit ABI, and stay the driver's.
#define SPILLWAY_HOOKED_CALLS(X)  \
  X(cuInit)                       \
  X(cuGetProcAddress)             \
  X(cuGetProcAddress_v2)          \
  X(cuMemAlloc_v2)                \
  X(cuMemAllocPitch_v2)           \
  X(cuMemFree_v2)                 \
  X(cuMemFreeAsync)               \
  X(cuMemFreeAsync_ptsz)          \
  X(cuMemGetInfo_v2)              \
  X(cuDeviceTotalMem_v2)          \
  X(cuIpcGetMemHandle)            \
  X(cuCtxDestroy)                 \
  X(cuCtxDestroy_v2)              \
  X(cuCtxAttach)                  \
  X(cuCtxDetach)                  \
  X(cuCtxEnablePeerAccess)        \
  X(cuCtxDisablePeerAccess)       \
  X(cuDevicePrimaryCtxRetain)     \
  X(cuDevicePrimaryCtxRelease)    \
  X(cuDevicePrimaryCtxRelease_v2) \
  X(cuDevicePrimaryCtxReset)      \
  X(cuDevicePrimaryCtxReset_v2)

#define SPILLWAY_OTHER_CALLS(X)        \
  X(cuGetErrorName)                    \
  X(cuDeviceGetAttribute)              \
  X(cuDeviceGetName)                   \
  X(cuDeviceGetPCIBusId)               \
  X(cuDeviceGetUuid_v2)                \
  X(cuDevicePrimaryCtxGetState)        \
  X(cuCtxGetCurrent)                   \
  X(cuCtxGetDevice)                    \
  X(cuCtxPushCurrent_v2)               \
  X(cuCtxPopCurrent_v2)                \
  X(cuCtxSynchronize)                  \
  X(cuCtxSynchronize_v2)               \
  X(cuMemAdvise)                       \
  X(cuMemAllocManaged)                 \
  X(cuMemHostAlloc)                    \
  X(cuMemFreeHost)                     \
  X(cuStreamCreate)                    \
  X(cuStreamDestroy_v2)                \
  X(cuStreamSynchronize)               \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuMemcpy)                          \
  X(cuMemcpyAsync)                     \
  X(cuMemcpyHtoD_v2)                   \
  X(cuMemcpyHtoDAsync_v2)              \
  X(cuMemcpyDtoH_v2)                   \
  X(cuMemcpyDtoHAsync_v2)              \
  X(cuMemcpyDtoD_v2)                   \
  X(cuMemcpyDtoDAsync_v2)              \
  X(cuMemcpy2D_v2)                     \
  X(cuMemcpy2DAsync_v2)                \
  X(cuMemsetD8_v2)                     \
  X(cuMemsetD16_v2)                    \
  X(cuMemsetD32_v2)                    \
  X(cuMemsetD8Async)                   \
  X(cuMemsetD16Async)                  \
  X(cuMemsetD32Async)                  \
  X(cuMemsetD2D8_v2)                   \
  X(cuMemsetD2D16_v2)                  \
  X(cuMemsetD2D32_v2)                  \
  X(cuMemsetD2D8Async)                 \
  X(cuMemsetD2D16Async)                \
  X(cuMemsetD2D32Async)
