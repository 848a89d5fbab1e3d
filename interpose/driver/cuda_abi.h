// Includes cuda.h so that every version of every call is declared under the name that the driver
// exports. Without __CUDA_API_VERSION_INTERNAL, cuda.h uses macros to rename each call to its
// newest version, which older drivers may lack.
#pragma once

#define __CUDA_API_VERSION_INTERNAL  // NOLINT(clang-diagnostic-reserved-*)
#include <cuda.h>

static_assert(CUDA_VERSION >= 13000, "Spillway is built with the headers of CUDA 13 or later");

// These calls are missing from headers before CUDA 13.2. They are declared here so that Spillway
// hooks them on a newer driver, whichever headers it was built with.
#if CUDA_VERSION < 13020
using CUstreamCigCaptureParams = struct CUstreamCigCaptureParams_st;
extern "C" {
CUresult cuStreamBeginCaptureToCig(CUstream stream, CUstreamCigCaptureParams* parameters);
CUresult cuStreamEndCaptureToCig(CUstream stream);
CUresult cuMemcpyWithAttributesAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes,
                                     CUmemcpyAttributes* attributes, CUstream stream);
CUresult cuMemcpy3DWithAttributesAsync(CUDA_MEMCPY3D_BATCH_OP* copy, unsigned long long flags,
                                       CUstream stream);
decltype(cuStreamBeginCaptureToCig) cuStreamBeginCaptureToCig_ptsz;
decltype(cuStreamEndCaptureToCig) cuStreamEndCaptureToCig_ptsz;
decltype(cuMemcpyWithAttributesAsync) cuMemcpyWithAttributesAsync_ptsz;
decltype(cuMemcpy3DWithAttributesAsync) cuMemcpy3DWithAttributesAsync_ptsz;
}
#endif
