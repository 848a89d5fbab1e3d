// Hooks that track when stream captures begin and end, and when streams are destroyed.
#include "interpose/hooks/hook.h"

using namespace spillway;

namespace {

CUresult begin_capture(Library& library, const auto& real, CUstream stream, auto... rest) {
  return library.captures().begin(real.stream(stream), [&] { return real(stream, rest...); });
}

CUresult end_capture(Library& library, const auto& real, CUstream stream, auto... graph) {
  CUresult result = CUDA_SUCCESS;
  library.captures().end(real.stream(stream), [&] {
    // Some errors end the capture, and some leave it running.
    result = real(stream, graph...);
    return result == CUDA_SUCCESS || !is_capturing(real.stream(stream));
  });
  return result;
}

CUresult destroy_stream(Library& library, const auto& real, CUstream stream) {
  if (real.stream(stream) == CU_STREAM_LEGACY) return real(stream);
  library.cuda_streams().forget(stream);
  ++handle_epoch;
  CUresult result = CUDA_SUCCESS;
  // Destroying a stream also ends any capture on it.
  library.captures().end(stream, [&] {
    result = real(stream);
    return result == CUDA_SUCCESS;
  });
  return result;
}

}  // namespace

SPILLWAY_HOOK(cuStreamBeginCapture, WITH_LIBRARY(begin_capture));
SPILLWAY_HOOK(cuStreamBeginCapture_ptsz, WITH_LIBRARY(begin_capture));
SPILLWAY_HOOK(cuStreamBeginCapture_v2, WITH_LIBRARY(begin_capture));
SPILLWAY_HOOK(cuStreamBeginCapture_v2_ptsz, WITH_LIBRARY(begin_capture));
SPILLWAY_HOOK(cuStreamBeginCaptureToGraph, WITH_LIBRARY(begin_capture));
SPILLWAY_HOOK(cuStreamBeginCaptureToGraph_ptsz, WITH_LIBRARY(begin_capture));
SPILLWAY_HOOK(cuStreamBeginCaptureToCig, WITH_LIBRARY(begin_capture));
SPILLWAY_HOOK(cuStreamBeginCaptureToCig_ptsz, WITH_LIBRARY(begin_capture));
SPILLWAY_HOOK(cuStreamEndCaptureToCig, WITH_LIBRARY(end_capture));
SPILLWAY_HOOK(cuStreamEndCaptureToCig_ptsz, WITH_LIBRARY(end_capture));
SPILLWAY_HOOK(cuStreamEndCapture, WITH_LIBRARY(end_capture));
SPILLWAY_HOOK(cuStreamEndCapture_ptsz, WITH_LIBRARY(end_capture));
SPILLWAY_HOOK(cuStreamDestroy, WITH_LIBRARY(destroy_stream));
SPILLWAY_HOOK(cuStreamDestroy_v2, WITH_LIBRARY(destroy_stream));
