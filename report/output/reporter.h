// Writes a process's reports, one at a time, and keeps the events and stacks that they list.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <optional>

#include "report/output/snapshot.h"

namespace spillway {

class Reporter {
 public:
  static constexpr size_t most_sites = 1024;  ///< Of each device.
  static constexpr size_t most_interval_reports = 5;

  /// Fills in a snapshot's settings, notes and devices.
  using Describe = std::function<void(Snapshot&)>;

  /// With no pattern, no file is written.
  Reporter(const std::optional<std::string>& pattern, std::optional<unsigned> stack_depth,
           Describe describe);

  void record(Event event);

  const Process& process() const noexcept { return process_; }
  CallSites& call_sites() noexcept { return call_sites_; }
  Snapshot snapshot(Reason reason, Detail detail = Detail::full, std::uint64_t account = 0);

  /// Both return the report's path, or nothing. Only the first failure gets a warning, and nothing
  /// is written after the report of the program's end.
  std::string write(Reason reason) noexcept { return write_file(reason, nullptr); }
  std::string write(const Ending& ending) noexcept;

 private:
  std::string write_file(Reason reason, const char* ended_by) noexcept;
  void keep_the_latest(std::string interval_report) REQUIRES(writing_);

  Process process_ = Process::current();
  std::optional<std::string> path_;
  bool keeps_earlier_runs_ = false;
  Describe describe_;
  CallSites call_sites_;

  Mutex events_mutex_;
  Events events_ GUARDED_BY(events_mutex_);

  struct CAPABILITY RecursiveMutex : std::recursive_mutex {
  } writing_;
  unsigned numbered_reports_ GUARDED_BY(writing_) = 0;
  std::deque<std::string> interval_reports_ GUARDED_BY(writing_);
  bool finished_ GUARDED_BY(writing_) = false;
  bool warned_ GUARDED_BY(writing_) = false;
};

}  // namespace spillway
