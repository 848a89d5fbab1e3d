// The start and end of stream captures, and the end of streams.
#include "interpose/hooks/hook.h"
#include "interpose/library.h"

using namespace spillway;

namespace {

CUresult begin_capture(const auto& real, CUstream stream, auto... rest) {
  Library* library = Library::running();
  if (library == nullptr) return real(stream, rest...);
  return library->captures().begin(real.stream(stream), [&] { return real(stream, rest...); });
}

CUresult end_capture(const auto& real, CUstream stream, CUgraph* graph) {
  Library* library = Library::running();
  if (library == nullptr) return real(stream, graph);
  CUresult result = CUDA_SUCCESS;
  library->captures().end(real.stream(stream), [&] {
    // Some errors end the capture, and some leave it running.
    result = real(stream, graph);
    return result == CUDA_SUCCESS || !is_capturing(real.stream(stream));
  });
  return result;
}

CUresult destroy_stream(const auto& real, CUstream stream) {
  Library* library = Library::running();
  if (library == nullptr || real.stream(stream) == CU_STREAM_LEGACY) return real(stream);
  library->natives().forget(stream);
  CUresult result = CUDA_SUCCESS;
  library->captures().end(stream, [&] {
    result = real(stream);
    return result == CUDA_SUCCESS;
  });
  return result;
}

}  // namespace

SPILLWAY_HOOK(cuStreamBeginCapture, begin_capture);
SPILLWAY_HOOK(cuStreamBeginCapture_ptsz, begin_capture);
SPILLWAY_HOOK(cuStreamBeginCapture_v2, begin_capture);
SPILLWAY_HOOK(cuStreamBeginCapture_v2_ptsz, begin_capture);
SPILLWAY_HOOK(cuStreamBeginCaptureToGraph, begin_capture);
SPILLWAY_HOOK(cuStreamBeginCaptureToGraph_ptsz, begin_capture);
SPILLWAY_HOOK(cuStreamEndCapture, end_capture);
SPILLWAY_HOOK(cuStreamEndCapture_ptsz, end_capture);
SPILLWAY_HOOK(cuStreamDestroy, destroy_stream);
SPILLWAY_HOOK(cuStreamDestroy_v2, destroy_stream);
