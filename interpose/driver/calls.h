// Lists every driver function that Spillway hooks or calls. Each list is an X-macro: it applies `X`
// to the exported name of each function.
//
// Among the hooked versions of one call, newer versions and `_ptsz` forms must come after the
// others, because loader/look_up.cpp takes the last that matches.
#pragma once

// Calls that each have a handwritten hook. The memory calls without a `_v2` suffix that belong to
// the old 32-bit ABI, such as `cuMemAlloc`, aren't hooked.
#define SPILLWAY_HANDLED_CALLS(X)           \
  X(cuInit)                                 \
  X(cuGetProcAddress)                       \
  X(cuGetProcAddress_v2)                    \
  X(cuMemAlloc_v2)                          \
  X(cuMemAllocPitch_v2)                     \
  X(cuMemFree_v2)                           \
  X(cuMemFreeAsync)                         \
  X(cuMemFreeAsync_ptsz)                    \
  X(cuMemGetInfo_v2)                        \
  X(cuDeviceTotalMem_v2)                    \
  X(cuMemGetAddressRange_v2)                \
  X(cuPointerGetAttribute)                  \
  X(cuPointerGetAttributes)                 \
  X(cuPointerSetAttribute)                  \
  X(cuIpcGetMemHandle)                      \
  X(cuIpcOpenMemHandle)                     \
  X(cuIpcOpenMemHandle_v2)                  \
  X(cuIpcCloseMemHandle)                    \
  X(cuCtxCreate_v2)                         \
  X(cuCtxCreate_v3)                         \
  X(cuCtxCreate_v4)                         \
  X(cuCtxDestroy)                           \
  X(cuCtxDestroy_v2)                        \
  X(cuCtxAttach)                            \
  X(cuCtxDetach)                            \
  X(cuCtxEnablePeerAccess)                  \
  X(cuCtxDisablePeerAccess)                 \
  X(cuDevicePrimaryCtxRetain)               \
  X(cuDevicePrimaryCtxRelease)              \
  X(cuDevicePrimaryCtxRelease_v2)           \
  X(cuDevicePrimaryCtxReset)                \
  X(cuDevicePrimaryCtxReset_v2)             \
  X(cuGreenCtxCreate)                       \
  X(cuGreenCtxDestroy)                      \
  X(cuStreamBeginCapture)                   \
  X(cuStreamBeginCapture_ptsz)              \
  X(cuStreamBeginCapture_v2)                \
  X(cuStreamBeginCapture_v2_ptsz)           \
  X(cuStreamBeginCaptureToGraph)            \
  X(cuStreamBeginCaptureToGraph_ptsz)       \
  X(cuStreamBeginCaptureToCig)              \
  X(cuStreamBeginCaptureToCig_ptsz)         \
  X(cuStreamEndCaptureToCig)                \
  X(cuStreamEndCaptureToCig_ptsz)           \
  X(cuStreamEndCapture)                     \
  X(cuStreamEndCapture_ptsz)                \
  X(cuStreamDestroy)                        \
  X(cuStreamDestroy_v2)                     \
  X(cuMemAllocAsync)                        \
  X(cuMemAllocAsync_ptsz)                   \
  X(cuMemAllocFromPoolAsync)                \
  X(cuMemAllocFromPoolAsync_ptsz)           \
  X(cuMemAllocManaged)                      \
  X(cuMemAllocHost_v2)                      \
  X(cuMemHostAlloc)                         \
  X(cuMemFreeHost)                          \
  X(cuMemHostRegister)                      \
  X(cuMemHostRegister_v2)                   \
  X(cuMemHostUnregister)                    \
  X(cuArrayCreate_v2)                       \
  X(cuArray3DCreate_v2)                     \
  X(cuArrayDestroy)                         \
  X(cuMipmappedArrayCreate)                 \
  X(cuMipmappedArrayDestroy)                \
  X(cuMemCreate)                            \
  X(cuMemRelease)                           \
  X(cuMemRetainAllocationHandle)            \
  X(cuMemMap)                               \
  X(cuMemUnmap)                             \
  X(cuMemSetAccess)                         \
  X(cuMemGetAllocationPropertiesFromHandle) \
  X(cuMemExportToShareableHandle)           \
  X(cuMemImportFromShareableHandle)         \
  X(cuMemPoolCreate)                        \
  X(cuMemPoolDestroy)                       \
  X(cuMemPoolSetAttribute)                  \
  X(cuMemPoolGetAttribute)                  \
  X(cuMemPoolSetAccess)                     \
  X(cuGraphAddMemAllocNode)                 \
  X(cuGraphAddNode)                         \
  X(cuGraphAddNode_v2)                      \
  X(cuGraphUpload)                          \
  X(cuGraphUpload_ptsz)                     \
  X(cuGraphLaunch)                          \
  X(cuGraphLaunch_ptsz)                     \
  X(cuDeviceGraphMemTrim)                   \
  X(cuLaunchKernel)                         \
  X(cuLaunchKernel_ptsz)                    \
  X(cuLaunchKernelEx)                       \
  X(cuLaunchKernelEx_ptsz)                  \
  X(cuLaunchCooperativeKernel)              \
  X(cuLaunchCooperativeKernel_ptsz)         \
  X(cuGraphInstantiate)                     \
  X(cuGraphInstantiate_v2)                  \
  X(cuGraphInstantiateWithFlags)            \
  X(cuGraphInstantiateWithParams)           \
  X(cuGraphInstantiateWithParams_ptsz)      \
  X(cuGraphExecUpdate)                      \
  X(cuGraphExecUpdate_v2)                   \
  X(cuGraphExecDestroy)                     \
  X(cuModuleUnload)                         \
  X(cuLibraryUnload)

// Calls that take device memory implicitly, and have no effect when they fail for lack of it. They
// share one hook, which makes room on the device and repeats the call.
#define SPILLWAY_REPEATED_CALLS(X) \
  X(cuModuleLoad)                  \
  X(cuModuleLoadData)              \
  X(cuModuleLoadDataEx)            \
  X(cuModuleLoadFatBinary)         \
  X(cuModuleGetFunction)           \
  X(cuModuleGetGlobal_v2)          \
  X(cuLibraryLoadData)             \
  X(cuLibraryLoadFromFile)         \
  X(cuLibraryGetKernel)            \
  X(cuLibraryGetModule)            \
  X(cuLibraryGetGlobal)            \
  X(cuLibraryGetManaged)           \
  X(cuKernelGetFunction)           \
  X(cuKernelGetAttribute)          \
  X(cuFuncLoad)                    \
  X(cuFuncGetAttribute)            \
  X(cuCtxSetLimit)                 \
  X(cuStreamCreate)                \
  X(cuStreamCreateWithPriority)    \
  X(cuGreenCtxStreamCreate)

// Copies and memsets, which Spillway only observes and passes on. Most come in four forms:
// synchronous or asynchronous, and for the legacy or the per-thread default stream (`_ptds` and
// `_ptsz`).
#define SPILLWAY_COPY_FORMS(X, name, version) \
  X(name##version) X(name##version##_ptds) X(name##Async##version) X(name##Async##version##_ptsz)
#define SPILLWAY_SET_FORMS(X, name) \
  X(name##_v2) X(name##_v2_ptds) X(name##Async) X(name##Async_ptsz)

#define SPILLWAY_BATCH_FORMS(X, name) X(name) X(name##_ptsz) X(name##_v2) X(name##_v2_ptsz)

#define SPILLWAY_COPIES_AND_SETS(X)             \
  SPILLWAY_COPY_FORMS(X, cuMemcpy, )            \
  SPILLWAY_COPY_FORMS(X, cuMemcpyPeer, )        \
  SPILLWAY_COPY_FORMS(X, cuMemcpyHtoD, _v2)     \
  SPILLWAY_COPY_FORMS(X, cuMemcpyDtoH, _v2)     \
  SPILLWAY_COPY_FORMS(X, cuMemcpyDtoD, _v2)     \
  SPILLWAY_COPY_FORMS(X, cuMemcpy2D, _v2)       \
  SPILLWAY_COPY_FORMS(X, cuMemcpy3D, _v2)       \
  SPILLWAY_COPY_FORMS(X, cuMemcpy3DPeer, )      \
  SPILLWAY_BATCH_FORMS(X, cuMemcpyBatchAsync)   \
  SPILLWAY_BATCH_FORMS(X, cuMemcpy3DBatchAsync) \
  X(cuMemcpy2DUnaligned_v2)                     \
  X(cuMemcpy2DUnaligned_v2_ptds)                \
  X(cuMemcpyWithAttributesAsync)                \
  X(cuMemcpyWithAttributesAsync_ptsz)           \
  X(cuMemcpy3DWithAttributesAsync)              \
  X(cuMemcpy3DWithAttributesAsync_ptsz)         \
  SPILLWAY_SET_FORMS(X, cuMemsetD8)             \
  SPILLWAY_SET_FORMS(X, cuMemsetD16)            \
  SPILLWAY_SET_FORMS(X, cuMemsetD32)            \
  SPILLWAY_SET_FORMS(X, cuMemsetD2D8)           \
  SPILLWAY_SET_FORMS(X, cuMemsetD2D16)          \
  SPILLWAY_SET_FORMS(X, cuMemsetD2D32)

// All hooked calls. The entry points, the redirection of symbols and the answers of
// `cuGetProcAddress` are all generated from this list.
#define SPILLWAY_HOOKED_CALLS(X) \
  SPILLWAY_HANDLED_CALLS(X) SPILLWAY_REPEATED_CALLS(X) SPILLWAY_COPIES_AND_SETS(X)

// Calls that Spillway makes but doesn't hook.
#define SPILLWAY_OTHER_CALLS(X)    \
  X(cuGetErrorName)                \
  X(cuDeviceGetAttribute)          \
  X(cuDeviceGetCount)              \
  X(cuDeviceGetDefaultMemPool)     \
  X(cuDeviceGetMemPool)            \
  X(cuDeviceGetGraphMemAttribute)  \
  X(cuDeviceGetName)               \
  X(cuDeviceGetPCIBusId)           \
  X(cuDeviceGetUuid_v2)            \
  X(cuDevicePrimaryCtxGetState)    \
  X(cuCtxGetCurrent)               \
  X(cuCtxGetDevice)                \
  X(cuCtxPushCurrent_v2)           \
  X(cuCtxPopCurrent_v2)            \
  X(cuCtxSynchronize)              \
  X(cuCtxSynchronize_v2)           \
  X(cuCtxRecordEvent)              \
  X(cuCtxGetFlags)                 \
  X(cuCtxSetFlags)                 \
  X(cuMemPoolTrimTo)               \
  X(cuMemGetAllocationGranularity) \
  X(cuMemAddressReserve)           \
  X(cuMemAddressFree)              \
  X(cuMemPrefetchAsync)            \
  X(cuMemAdvise)                   \
  X(cuCtxFromGreenCtx)             \
  X(cuEventCreate)                 \
  X(cuEventRecord)                 \
  X(cuEventQuery)                  \
  X(cuEventSynchronize)            \
  X(cuEventDestroy_v2)             \
  X(cuStreamGetCtx)                \
  X(cuFuncGetParamInfo)            \
  X(cuKernelGetParamInfo)          \
  X(cuGraphGetNodes)               \
  X(cuGraphNodeGetType)            \
  X(cuGraphKernelNodeGetParams_v2) \
  X(cuGraphChildGraphNodeGetGraph) \
  X(cuStreamIsCapturing)           \
  X(cuStreamSynchronize)           \
  X(cuThreadExchangeStreamCaptureMode)
