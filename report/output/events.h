// The spills and refusals (requests answered with out-of-memory) that a report lists as `events`.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "report/output/shortage.h"
#include "report/stacks/call_sites.h"

namespace spillway {

/// Another process on the device, with the bytes that it held or was asking for.
struct OtherProcess {
  int pid = 0;
  std::string command;
  size_t bytes = 0;
};

struct Event {
  double seconds = 0;  ///< Since the library was loaded.
  std::string kind;
  int device = 0;
  size_t bytes = 0;
  std::string message;

  /// The device's figures at the time. Empty for a refusal that `RefusalQuota` didn't admit.
  std::optional<Shortage> shortage;
  Stack stack;
  std::vector<OtherProcess> neighbours;
};

/// A bounded list of events, oldest first.
struct Events {
  static constexpr size_t most = 64;

  /// When the list is full, drops the oldest event that has no `shortage`. If every event has one,
  /// drops the new event instead.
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

/// Limits how many of a device's refusals get a `Shortage` and a report file. Some programs probe
/// for free memory by allocating until they are refused. Such a burst must not use up the quota, or
/// a real failure hours later would get no report. So most of the quota is kept for refusals that
/// follow a quiet minute.
class RefusalQuota {
 public:
  /// Records a refusal at `seconds` into the run, and returns whether it should be reported in
  /// full.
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
