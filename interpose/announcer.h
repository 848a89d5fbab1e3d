// Tells the user when a device runs short: on stderr, in an event, and by a report.
#pragma once

#include <atomic>
#include <mutex>

#include "interpose/driver/tier_choice.h"
#include "pools/allocator.h"
#include "report/reporter.h"

namespace spillway {

class Announcer {
 public:
  Announcer(int device, Allocator& allocator, const AllocatorOptions& options, TierChoice& tiers,
            Reporter& reporter)
      : device_(device),
        allocator_(allocator),
        options_(options),
        tiers_(tiers),
        reporter_(reporter) {}

  /// Speaks of a first spill, a refusal, or an initial pool that didn't fit.
  void announce(const Outcome& outcome, size_t bytes, SiteId site) noexcept;

  /// For a call that no pool serves. `observed` is whether the figure of what others use is fresh.
  void announce_failed_call(const std::string& message, size_t bytes, bool observed);

 private:
  void announce_first_spill(const Shortage& shortage, SiteId site);
  void announce_refusal(const Shortage& shortage, SiteId site, const std::string& why_not_spilled);

  /// For the one case in which a program that fits without Spillway doesn't fit with it.
  const char* note_on_stranding(size_t unserved_bytes);
  Event event(const char* kind, size_t bytes, SiteId site, std::string message);
  void publish(const Event& event, Reason reason, const char* more = "");
  std::string state(const DeviceUsage& usage) const;
  bool has_stacks() const noexcept { return reporter_.call_sites().depth() > 0; }

  int device_;
  Allocator& allocator_;
  const AllocatorOptions& options_;
  TierChoice& tiers_;
  Reporter& reporter_;
  std::atomic<bool> has_spilled_{false};
  std::mutex quota_mutex_;
  RefusalQuota quota_;
};

}  // namespace spillway
