// Spillway's state for one GPU. It is created when the program first allocates on the device or
// asks about its memory, and is never destroyed.
#pragma once

#include "interpose/backends/async_pool.h"
#include "interpose/callers/tensors.h"
#include "interpose/native/device_pools.h"
#include "interpose/process/metered_requests.h"
#include "interpose/process/oom_reporter.h"
#include "interpose/process/reported_capacity.h"
#include "interpose/settings/settings.h"
#include "interpose/sharing/exchange.h"
#include "interpose/spill/host_handles.h"
#include "interpose/spill/managed_pool.h"
#include "interpose/spill/managed_segments.h"
#include "interpose/spill/tier_choice.h"
#include "pools/device_allocator.h"
#include "report/output/reporter.h"
#include "report/output/trace_file.h"

namespace spillway {

/// Makes the devices that are created from now on keep time by `clock`, which must outlive them.
void set_device_clock(Clock& clock) noexcept;

class Device {
 public:
  Device(CUdevice ordinal, size_t total_bytes, const Settings& settings, Reporter& reporter,
         Device* next);

  CUdevice ordinal() const noexcept { return identity_.ordinal; }
  const std::string& uuid() const noexcept { return identity_.uuid; }
  DeviceAllocator& allocator() noexcept { return allocator_; }
  Pooling pooling() const noexcept { return options_.pooling; }
  Placement placement() const noexcept { return options_.placement; }
  UseTracker& uses() noexcept { return uses_; }
  Clock& clock() noexcept { return clock_; }
  Alarm& alarm() noexcept { return alarm_; }
  Tensors& tensors() noexcept { return tensors_; }
  AsyncPool* async_pool() noexcept { return async_pool_.get(); }
  TierChoice& tiers() noexcept { return tiers_; }
  ManagedSegments& managed_segments() noexcept { return managed_segments_; }
  ManagedPool& managed_pool() noexcept { return managed_pool_; }
  HostHandles& host_handles() noexcept { return host_handles_; }
  DevicePools& program_pools() noexcept { return program_pools_; }
  const ReportedCapacity& reported_capacity() const noexcept { return reported_capacity_; }
  size_t reported_total() const noexcept {
    return reported_capacity_.total(Size{allocator_.limit()});
  }
  CallSites& call_sites() noexcept { return call_sites_; }
  OomReporter& oom_reporter() noexcept { return oom_reporter_; }

  /// Changes the device limit, which the device thread then meets. It makes no driver call.
  void set_limit(const std::optional<Size>& limit);

  /// Joins the other processes that share this device, under SPILLWAY_SHARE=on.
  void start_sharing();
  bool shares() const noexcept { return options_.shares; }
  void stop_sharing_in_child() const noexcept { exchange_.leave_in_child(); }

  /// Devices form a list that only grows at its head, so that it can be walked without a lock.
  Device* next() const noexcept { return next_; }

  /// Whether Spillway holds pools or memory of the driver's for this device. Those may outlive
  /// every context.
  bool needs_the_driver() {
    const DeviceUsage usage = allocator_.totals();
    return async_pool_ != nullptr || managed_pool_.exists() ||
           usage.bytes_reserved.now + usage.bytes_spilled.now > 0;
  }

  /// Returns the figures for a report. See `DeviceAllocator::usage` for `wanted_account`.
  DeviceSnapshot snapshot(Detail detail, std::uint64_t wanted_account);

  /// Returns only the totals, which are cheap enough to gather for the live page.
  DeviceSnapshot totals() {
    return {.identity = identity_,
            .bytes_limit = allocator_.limit(),
            .usage = allocator_.totals(),
            .tensors_and_cache = tensors_.live_and_cached()};
  }

  /// Called at exit. Tells the user if SPILLWAY_PLACEMENT=use would have spared much of the traffic
  /// to the host.
  void suggest_placement();
  void finish_trace() noexcept {
    if (trace_) trace_->finish();
  }

 private:
  /// Returns the allocator's options, and creates `async_pool_` if SPILLWAY_POOL=async asks for it.
  /// If the device can't support a setting, this warns and falls back to the `adaptive` pool or to
  /// placement by `order`.
  AllocatorOptions choose_options(CUdevice ordinal, size_t total_bytes, const Settings& settings);

  /// Whether SPILLWAY_PLACEMENT=use would halve the traffic to the host that `auto` settles on.
  bool would_use_help(const Traffic& traffic) const noexcept;

  std::unique_ptr<TraceFile> trace_;
  MeteredRequests metered_requests_;
  std::unique_ptr<AsyncPool> async_pool_;
  AllocatorOptions options_;
  ReportedCapacity reported_capacity_;
  DevicePools program_pools_;
  Alarm alarm_;  ///< Wakes the device thread.
  Clock real_clock_;
  Clock& clock_;
  UseTracker uses_{alarm_, clock_};
  Tensors tensors_;
  DeviceAllocator allocator_;
  DeviceIdentity identity_;
  TierChoice tiers_;
  ManagedSegments managed_segments_;
  ManagedPool managed_pool_;
  HostHandles host_handles_;
  Exchange exchange_;
  CallSites& call_sites_;
  OomReporter oom_reporter_;
  Device* next_;
};

}  // namespace spillway
