// Fills one context's new blocks, for SPILLWAY_FILL.
#pragma once

#include <atomic>

#include "interpose/driver/driver.h"

namespace spillway {

class Filler {
 public:
  explicit Filler(CUcontext context) : context_(context) {}

  /// Uses a stream of its own, so that it waits for none of the program's work.
  CUresult fill(Address address, size_t bytes, unsigned char value);

  /// The stream has gone with its context.
  void end() noexcept { stream_ = nullptr; }

 private:
  CUresult find_stream(CUstream& stream);

  CUcontext context_;
  std::atomic<CUstream> stream_{nullptr};
};

}  // namespace spillway
