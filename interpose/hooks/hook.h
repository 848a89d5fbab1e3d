// What every hook is made with.
#pragma once

#include "interpose/driver/driver.h"

#define SPILLWAY_EXPORT extern "C" __attribute__((visibility("default")))

namespace spillway {

/// No exception crosses a hook. The only ones thrown say that the host is out of memory.
template <class Body>
CUresult guarded(Body body) {
  try {
    return body();
  } catch (const std::exception&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
}

}  // namespace spillway
