// A private, non-blocking CUDA stream that Spillway creates in one context. The program queues
// nothing in it, so synchronizing it waits for none of the program's work.
#pragma once

#include <atomic>

#include "interpose/driver/driver.h"

namespace spillway {

class OwnStream {
 public:
  /// Sets `stream` to the private stream. The first call creates the stream, and the context must
  /// be current for that. If two threads race to create it, the loser destroys its own.
  CUresult find(CUstream& stream) noexcept {
    stream = stream_;
    if (stream != nullptr) return CUDA_SUCCESS;
    CUstream made = nullptr;
    if (const CUresult result = driver().cuStreamCreate(&made, CU_STREAM_NON_BLOCKING))
      return result;
    if (stream_.compare_exchange_strong(stream, made)) {
      stream = made;
    } else {
      driver().cuStreamDestroy_v2(made);
    }
    return CUDA_SUCCESS;
  }

  bool exists() const noexcept { return stream_ != nullptr; }
  CUresult wait() const noexcept {
    return exists() ? retry_once(driver().cuStreamSynchronize, stream_.load()) : CUDA_SUCCESS;
  }

  /// Forgets the stream, which the driver has destroyed with its context.
  void end() noexcept { stream_ = nullptr; }

 private:
  std::atomic<CUstream> stream_{nullptr};
};

}  // namespace spillway
