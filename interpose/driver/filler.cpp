#include "interpose/driver/filler.h"

#include "interpose/driver/captures.h"
#include "interpose/driver/context_lifetimes.h"

namespace spillway {

CUresult Filler::fill(Address address, size_t bytes, unsigned char value) {
  const std::shared_lock alive(context_lifetimes);
  const RelaxedCaptureMode relaxed;
  return in_context(context_, [&] {
    CUstream stream = nullptr;
    if (const CUresult result = find_stream(stream)) return result;
    if (const CUresult result = driver().cuMemsetD8Async(address, value, bytes, stream)) {
      return result;
    }
    return driver().cuStreamSynchronize(stream);
  });
}

CUresult Filler::find_stream(CUstream& stream) {
  stream = stream_;
  if (stream != nullptr) return CUDA_SUCCESS;
  CUstream made = nullptr;
  if (const CUresult result = driver().cuStreamCreate(&made, CU_STREAM_NON_BLOCKING)) return result;
  if (stream_.compare_exchange_strong(stream, made)) {
    stream = made;
  } else {
    driver().cuStreamDestroy_v2(made);
  }
  return CUDA_SUCCESS;
}

}  // namespace spillway
