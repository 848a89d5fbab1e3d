// One device, from the first time that the program allocates on it or asks about its memory.
#pragma once

#include "interpose/announcer.h"
#include "interpose/driver/async_pool.h"
#include "interpose/driver/tier_choice.h"
#include "interpose/settings/settings.h"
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
  Pooling pooling() const noexcept { return options_.pooling; }
  AsyncPool* async_pool() noexcept { return async_pool_.get(); }
  TierChoice& tiers() noexcept { return tiers_; }
  CallSites& call_sites() noexcept { return call_sites_; }
  Announcer& announcer() noexcept { return announcer_; }

  /// Devices form a list that only grows at its head, so that it can be walked without a lock.
  Device* next() const noexcept { return next_; }

  /// The device's size as the program should see it.
  size_t visible_bytes() const noexcept { return std::min(options_.device_bytes, options_.limit); }

  DeviceSnapshot snapshot(Detail detail);
  void finish_trace() noexcept {
    if (trace_) trace_->finish();
  }

 private:
  /// Makes the async pool, if that is wanted. A device that can't do as asked pools adaptively.
  AllocatorOptions settle_options(CUdevice ordinal, size_t total_bytes, const Settings& settings);

  std::unique_ptr<TraceFile> trace_;
  std::unique_ptr<AsyncPool> async_pool_;
  AllocatorOptions options_;
  Allocator allocator_;
  DeviceIdentity identity_;
  TierChoice tiers_;
  CallSites& call_sites_;
  Announcer announcer_;
  Device* next_;
};

}  // namespace spillway
