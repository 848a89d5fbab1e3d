#include "interpose/backends/filler.h"

#include "interpose/sync/captures.h"
#include "interpose/sync/context_lifetimes.h"

namespace spillway {

CUresult Filler::fill(Address address, size_t bytes, unsigned char value) {
  const std::shared_lock alive(context_lifetimes);
  const RelaxedCaptureMode relaxed;
  return in_context(context_, [&] {
    CUstream stream = nullptr;
    if (const CUresult result = stream_.find(stream)) return result;
    if (const CUresult result = driver().cuMemsetD8Async(address, value, bytes, stream)) {
      return result;
    }
    return driver().cuStreamSynchronize(stream);
  });
}

}  // namespace spillway
