// Writes a process's reports, one at a time, and keeps the events that they list.
#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "report/snapshot.h"

namespace spillway {

class Reporter {
 public:
  static constexpr size_t most_events = 64;

  /// Fills in a snapshot's settings and devices.
  using Describe = std::function<void(Snapshot&)>;

  /// With no pattern, no file is written.
  Reporter(const std::optional<std::string>& pattern, Describe describe);

  /// Keeps the first `most_events`.
  void record(Event event);

  const Process& process() const noexcept { return process_; }
  Snapshot snapshot(Reason reason);

  /// Returns the report's path, or nothing. Only the first failure gets a warning, and nothing is
  /// written after the report at exit.
  std::string write(Reason reason) noexcept;

 private:
  Process process_ = Process::current();
  std::optional<std::string> path_;
  Describe describe_;

  std::mutex events_mutex_;
  std::vector<Event> events_;

  std::recursive_mutex writing_;  ///< A signal handler that interrupts a report may call `exit`.
  unsigned numbered_reports_ = 0;
  bool finished_ = false;
  bool warned_ = false;
};

}  // namespace spillway
