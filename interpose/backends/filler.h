// Fills one context's new blocks, for SPILLWAY_FILL.
#pragma once

#include "interpose/sync/own_stream.h"

namespace spillway {

class Filler {
 public:
  explicit Filler(CUcontext context) : context_(context) {}

  /// Uses a stream of its own, so that it waits for none of the program's work.
  CUresult fill(Address address, size_t bytes, unsigned char value);

  void end() noexcept { stream_.end(); }

 private:
  CUcontext context_;
  OwnStream stream_;
};

}  // namespace spillway
