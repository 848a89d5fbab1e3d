// Receives each request, for SPILLWAY_TRACE.
#pragma once

#include "pools/stats/usage.h"

namespace spillway {

class TraceSink {
 public:
  enum class Action : std::uint8_t { allocate, free, refuse };

  virtual ~TraceSink() = default;

  /// Called under the arena's lock, which orders the trace. It must not block.
  virtual void note(Action action, Address address, size_t bytes,
                    const StreamUsage& stream) noexcept = 0;
};

}  // namespace spillway
