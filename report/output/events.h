// What happened to single requests, as a report lists it.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "report/output/shortage.h"
#include "report/stacks/call_sites.h"

namespace spillway {

struct Event {
  double seconds = 0;
  std::string kind;
  int device = 0;
  size_t bytes = 0;
  std::string message;
  std::optional<Shortage> shortage;  ///< Empty for a refusal beyond the quota.
  Stack stack;
};

struct Events {
  static constexpr size_t most = 64;

  /// The oldest one without figures makes way, or else the new one is dropped.
  void add(Event event) {
    if (kept.size() == most) {
      ++dropped;
      const auto plain =
          std::ranges::find_if(kept, [](const Event& each) { return !each.shortage; });
      if (plain == kept.end()) return;
      kept.erase(plain);
    }
    kept.push_back(std::move(event));
  }

  std::vector<Event> kept;
  std::uint64_t dropped = 0;
};

/// Which of a device's refusals get their figures and a report. Some programs probe for memory by
/// asking until they are refused, which must not use up the report of the failure hours later.
class RefusalQuota {
 public:
  bool admits(double seconds) noexcept {
    const bool after_a_pause = seconds - last_seconds_ >= 60;
    last_seconds_ = seconds;
    if (admitted_ >= (after_a_pause ? 10U : 3U)) return false;
    ++admitted_;
    return true;
  }

 private:
  unsigned admitted_ = 0;
  double last_seconds_ = 0;
};

}  // namespace spillway
