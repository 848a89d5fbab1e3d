// One device, from the first time that the program allocates on it or asks about its memory.
#pragma once

#include <atomic>

#include "interpose/driver/tier_choice.h"
#include "interpose/settings.h"
#include "pools/allocator.h"
#include "report/reporter.h"
#include "report/trace_file.h"

namespace spillway {

/// For reports. Threads and CUDA streams share one series.
std::uint64_t new_stream_id() noexcept;

class Device {
 public:
  Device(CUdevice ordinal, size_t total_bytes, const Settings& settings, Reporter& reporter,
         Device* next);

  CUdevice ordinal() const noexcept { return identity_.ordinal; }
  Allocator& allocator() noexcept { return allocator_; }
  TierChoice& tiers() noexcept { return tiers_; }

  /// Devices form a list that only grows at its head, so that it can be walked without a lock.
  Device* next() const noexcept { return next_; }

  /// The device's size as the program should see it.
  size_t visible_bytes() const noexcept { return std::min(options_.device_bytes, options_.limit); }

  /// Tells the user of a first spill, a refusal, or an initial pool that didn't fit.
  void announce(const Outcome& outcome, size_t bytes) noexcept;

  DeviceSnapshot snapshot();

 private:
  void announce_first_spill(size_t bytes);
  void announce_refusal(size_t bytes, const std::string& why_not_spilled);
  std::string state();

  std::unique_ptr<TraceFile> trace_;
  AllocatorOptions options_;
  Allocator allocator_;
  DeviceIdentity identity_;
  TierChoice tiers_;
  Reporter& reporter_;
  Device* next_;
  std::atomic<bool> has_spilled_{false};
  std::atomic<std::uint64_t> refusals_{0};
};

}  // namespace spillway
