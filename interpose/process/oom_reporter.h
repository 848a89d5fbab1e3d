// Tells the user when a device runs short: on stderr, in an event, and by a report.
#pragma once

#include <atomic>

#include "interpose/callers/tensors.h"
#include "interpose/spill/tier_choice.h"
#include "pools/device_allocator.h"
#include "report/output/reporter.h"

namespace spillway {

class OomReporter {
 public:
  OomReporter(int device, DeviceAllocator& allocator, Tensors& tensors, TierChoice& tiers,
              Reporter& reporter)
      : device_(device),
        allocator_(allocator),
        tensors_(tensors),
        tiers_(tiers),
        reporter_(reporter) {}

  /// Under SPILLWAY_STACKS=auto, starts stacks if the request has spilled or failed. It then gives
  /// the request its site, and returns that. Otherwise it returns `no_site`.
  SiteId start_stacks_if_short(const Outcome& outcome, AllocOptions& options) noexcept;

  /// Reports a first spill, a refusal, or an initial pool that didn't fit.
  void report(const Outcome& outcome, size_t bytes, const AllocOptions& options) noexcept;

  /// For after `DeviceAllocator::make_room`, which may have made the first spill.
  void report_room_made_for(const char* call);

  /// For a call that no pool serves. `observed` is whether the figure of what others use is fresh.
  void report_failed_call(const std::string& message, bool observed);

 private:
  void report_first_demotion(const OomEvent& oom, SiteId site, const std::string& purpose);
  void report_first_spill(const OomEvent& oom, SiteId site, const std::string& what);
  void report_refusal(const OomEvent& oom, const AllocOptions& options,
                      const std::string& why_not_spilled);

  /// It also notes the one case in which a program that fits without Spillway doesn't fit with it.
  void add_figures(Event& event, Shortage shortage, size_t unserved_bytes);
  Event event(const char* kind, size_t bytes, SiteId site, std::string message);
  void publish_failure(const Event& event);
  std::string state(const DeviceUsage& usage) const;

  int device_;
  DeviceAllocator& allocator_;
  Tensors& tensors_;
  TierChoice& tiers_;
  Reporter& reporter_;
  std::atomic<bool> has_spilled_{false};
  Mutex quota_mutex_;
  RefusalQuota quota_ GUARDED_BY(quota_mutex_);
};

}  // namespace spillway
