// Tells the user when a device runs short of memory, which means its first spill or a refused
// request. It prints to stderr, records an event and writes a report.
#pragma once

#include <atomic>

#include "interpose/callers/tensors.h"
#include "interpose/spill/tier_choice.h"
#include "pools/device_allocator.h"
#include "report/output/reporter.h"

namespace spillway {

class OomReporter {
 public:
  using FindNeighbours = std::function<std::vector<OtherProcess>()>;

  OomReporter(int device, DeviceAllocator& allocator, Tensors& tensors, TierChoice& tiers,
              Reporter& reporter, FindNeighbours find_neighbours)
      : device_(device),
        allocator_(allocator),
        tensors_(tensors),
        tiers_(tiers),
        reporter_(reporter),
        find_neighbours_(std::move(find_neighbours)) {}

  /// Under SPILLWAY_STACKS=auto, turns on the recording of stacks if this request has spilled or
  /// failed. It then stores the request's call site in `options`, and returns the site. Otherwise
  /// it returns `no_site`.
  SiteId start_stacks_if_short(const Outcome& outcome, AllocOptions& options) noexcept;

  /// Call this after each request that took the slow path. Reports a first spill, a refusal, or a
  /// SPILLWAY_INITIAL_POOL_SIZE that didn't fit.
  void report(const Outcome& outcome, size_t bytes, const AllocOptions& options) noexcept;

  /// Call this after `DeviceAllocator::make_room` has run for the driver function `call`. Reports
  /// the device's first spill, if making room has caused it.
  void report_room_made_for(const char* call);

  /// Call these after `bytes` have moved to the host, to meet the job's share of the device or a
  /// limit that has been lowered. Only the first yield is reported.
  void report_yield(size_t bytes, size_t share);
  void report_lowered_limit(size_t bytes);

  /// Reports that a call such as a module load or a launch has run out of memory. `observed` says
  /// whether the figure of the memory used outside the pools is up to date.
  void report_failed_call(const std::string& message, bool observed);

 private:
  void report_first_demotion(const OomEvent& oom, SiteId site, const std::string& purpose);
  void report_first_spill(const OomEvent& oom, SiteId site, const std::string& what);
  void report_refusal(const OomEvent& oom, const AllocOptions& options,
                      const std::string& why_not_spilled);

  /// Attaches `shortage` to the event. If `unserved_bytes` more would have fitted without pooling,
  /// the message says so. That is the one case in which a program that fits without Spillway
  /// doesn't fit with it.
  void add_figures(Event& event, Shortage shortage, size_t unserved_bytes);
  Event event(const char* kind, size_t bytes, SiteId site, std::string message);
  void publish_failure(const Event& event);

  /// Returns a short text that says how the device's memory is used.
  std::string state(const DeviceUsage& usage) const;

  int device_;
  DeviceAllocator& allocator_;
  Tensors& tensors_;
  TierChoice& tiers_;
  Reporter& reporter_;
  FindNeighbours find_neighbours_;
  std::atomic<bool> has_spilled_{false};
  std::atomic<bool> has_yielded_{false};
  Mutex quota_mutex_;
  RefusalQuota quota_ GUARDED_BY(quota_mutex_);
};

}  // namespace spillway
