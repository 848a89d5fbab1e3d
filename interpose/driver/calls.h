// The driver's calls that Spillway replaces, and the further ones that it makes.
#pragma once

// Each has a hook of its own. The unsuffixed memory calls are the old 32-bit ABI, and stay the
// driver's.
#define SPILLWAY_HANDLED_CALLS(X)     \
  X(cuInit)                           \
  X(cuGetProcAddress)                 \
  X(cuGetProcAddress_v2)              \
  X(cuMemAlloc_v2)                    \
  X(cuMemAllocPitch_v2)               \
  X(cuMemFree_v2)                     \
  X(cuMemFreeAsync)                   \
  X(cuMemFreeAsync_ptsz)              \
  X(cuMemGetInfo_v2)                  \
  X(cuDeviceTotalMem_v2)              \
  X(cuMemGetAddressRange_v2)          \
  X(cuPointerGetAttribute)            \
  X(cuPointerGetAttributes)           \
  X(cuPointerSetAttribute)            \
  X(cuIpcGetMemHandle)                \
  X(cuIpcOpenMemHandle)               \
  X(cuIpcOpenMemHandle_v2)            \
  X(cuIpcCloseMemHandle)              \
  X(cuCtxCreate_v2)                   \
  X(cuCtxCreate_v3)                   \
  X(cuCtxCreate_v4)                   \
  X(cuCtxDestroy)                     \
  X(cuCtxDestroy_v2)                  \
  X(cuCtxAttach)                      \
  X(cuCtxDetach)                      \
  X(cuCtxEnablePeerAccess)            \
  X(cuCtxDisablePeerAccess)           \
  X(cuDevicePrimaryCtxRetain)         \
  X(cuDevicePrimaryCtxRelease)        \
  X(cuDevicePrimaryCtxRelease_v2)     \
  X(cuDevicePrimaryCtxReset)          \
  X(cuDevicePrimaryCtxReset_v2)       \
  X(cuGreenCtxCreate)                 \
  X(cuGreenCtxDestroy)                \
  X(cuStreamBeginCapture)             \
  X(cuStreamBeginCapture_ptsz)        \
  X(cuStreamBeginCapture_v2)          \
  X(cuStreamBeginCapture_v2_ptsz)     \
  X(cuStreamBeginCaptureToGraph)      \
  X(cuStreamBeginCaptureToGraph_ptsz) \
  X(cuStreamEndCapture)               \
  X(cuStreamEndCapture_ptsz)          \
  X(cuStreamDestroy)                  \
  X(cuStreamDestroy_v2)               \
  X(cuMemAllocAsync)                  \
  X(cuMemAllocAsync_ptsz)             \
  X(cuMemAllocFromPoolAsync)          \
  X(cuMemAllocFromPoolAsync_ptsz)     \
  X(cuMemAllocManaged)                \
  X(cuArrayCreate_v2)                 \
  X(cuArray3DCreate_v2)               \
  X(cuArrayDestroy)                   \
  X(cuMipmappedArrayCreate)           \
  X(cuMipmappedArrayDestroy)          \
  X(cuMemCreate)                      \
  X(cuMemRelease)                     \
  X(cuMemRetainAllocationHandle)      \
  X(cuMemMap)                         \
  X(cuMemUnmap)

// These can run out of memory, have then done nothing, and so are safe to make again.
#define SPILLWAY_REPEATED_CALLS(X)     \
  X(cuModuleLoad)                      \
  X(cuModuleLoadData)                  \
  X(cuModuleLoadDataEx)                \
  X(cuModuleLoadFatBinary)             \
  X(cuModuleGetFunction)               \
  X(cuModuleGetGlobal_v2)              \
  X(cuLibraryLoadData)                 \
  X(cuLibraryLoadFromFile)             \
  X(cuLibraryGetKernel)                \
  X(cuLibraryGetModule)                \
  X(cuLibraryGetGlobal)                \
  X(cuLibraryGetManaged)               \
  X(cuKernelGetFunction)               \
  X(cuKernelGetAttribute)              \
  X(cuFuncLoad)                        \
  X(cuFuncGetAttribute)                \
  X(cuLaunchKernel)                    \
  X(cuLaunchKernel_ptsz)               \
  X(cuLaunchKernelEx)                  \
  X(cuLaunchKernelEx_ptsz)             \
  X(cuLaunchCooperativeKernel)         \
  X(cuLaunchCooperativeKernel_ptsz)    \
  X(cuCtxSetLimit)                     \
  X(cuStreamCreate)                    \
  X(cuStreamCreateWithPriority)        \
  X(cuGreenCtxStreamCreate)            \
  X(cuGraphInstantiate)                \
  X(cuGraphInstantiate_v2)             \
  X(cuGraphInstantiateWithFlags)       \
  X(cuGraphInstantiateWithParams)      \
  X(cuGraphInstantiateWithParams_ptsz) \
  X(cuGraphUpload)                     \
  X(cuGraphUpload_ptsz)                \
  X(cuGraphLaunch)                     \
  X(cuGraphLaunch_ptsz)

// The exported symbols, `dlsym` and `cuGetProcAddress` all derive from this table.
#define SPILLWAY_HOOKED_CALLS(X) SPILLWAY_HANDLED_CALLS(X) SPILLWAY_REPEATED_CALLS(X)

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
  X(cuCtxRecordEvent)                  \
  X(cuMemAdvise)                       \
  X(cuMemHostAlloc)                    \
  X(cuMemFreeHost)                     \
  X(cuCtxFromGreenCtx)                 \
  X(cuEventCreate)                     \
  X(cuEventRecord)                     \
  X(cuEventQuery)                      \
  X(cuEventSynchronize)                \
  X(cuEventDestroy_v2)                 \
  X(cuStreamGetCtx)                    \
  X(cuStreamIsCapturing)               \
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
