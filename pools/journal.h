// Where an allocator tells of each request, for SPILLWAY_TRACE.
#pragma once

#include "pools/usage.h"

namespace spillway {

class Journal {
 public:
  enum class Action : std::uint8_t { allocate, free, refuse };

  virtual ~Journal() = default;

  /// Called under the pool lock, so that the order is the one in which things happened. It must
  /// not wait.
  virtual void note(Action action, Address address, size_t bytes,
                    const StreamUsage& stream) noexcept = 0;
};

}  // namespace spillway
