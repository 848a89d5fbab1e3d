// Keeps a running job within a limit that changes, either by `spillway limit` or as the job's share
// of a device under SPILLWAY_SHARE=on.
#pragma once

#include "interpose/process/device.h"

namespace spillway {

/// The report thread's answer to `spillway limit`. It sets the limit to `size`, unless that is
/// empty, and returns JSON that says how each device stands with its limit.
std::string answer_limit_command(std::string_view size);

/// The device thread's part. It has PyTorch empty its cache if that may help, moves memory to the
/// host, and tells the user.
class LimitKeeper {
 public:
  explicit LimitKeeper(Device& device) : device_(device) {}

  void work(ShouldContinue should_continue);

 private:
  void review_share(ShouldContinue should_continue);
  void empty_cache_once(const DeviceAllocator::LimitState& state);

  Device& device_;
  bool has_emptied_while_idle_ = false;
};

}  // namespace spillway
