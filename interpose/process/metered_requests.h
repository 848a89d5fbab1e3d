// Gives one device's requests to the `TestMeter`, and then to the trace if there is one.
#pragma once

#include "pools/stats/usage.h"

namespace spillway {

class MeteredRequests final : public TraceSink {
 public:
  MeteredRequests(int device, TraceSink* trace) : device_(device), trace_(trace) {}

  /// Returns where the device's allocator should send its requests. Without a meter that is the
  /// trace, or null, so that other programs pay nothing.
  TraceSink* sink() noexcept;

  void note(Action action, const TracedBlock& block, const Account& account) noexcept override;

 private:
  void meter(Action action, const TracedBlock& block) const;

  int device_;
  TraceSink* trace_;
};

}  // namespace spillway
