// Takes snapshots of the process and writes them as reports, one at a time. The reporter also owns
// the events and the call stacks that reports list.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <optional>

#include "report/output/snapshot.h"

namespace spillway {

class Reporter {
 public:
  static constexpr size_t most_sites = 1024;          ///< The most call sites listed for a device.
  static constexpr size_t most_interval_reports = 5;  ///< Older ones are deleted.

  /// A callback that fills in what only the layers above know, such as settings, notes and devices.
  using Describe = std::function<void(Snapshot&)>;

  /// `pattern` is SPILLWAY_REPORT. Without a pattern no file is written, but `snapshot` still
  /// works. `stack_depth` is passed to `CallSites`.
  Reporter(const std::optional<std::string>& pattern, std::optional<unsigned> stack_depth,
           Describe describe);

  /// Stamps `event` with the current time, and keeps it for later reports.
  void record(Event event);

  bool has_events();

  /// Keeps a JSON array of holders for later reports. The first search starts only once a device
  /// has run short, so this also adds its result to the reports of that shortage, which have been
  /// written.
  void add_holders(std::string json);

  const Process& process() const noexcept { return process_; }
  CallSites& call_sites() noexcept { return call_sites_; }

  /// Collects everything that a report says. For `account`, see `Snapshot::wanted_account`.
  Snapshot snapshot(Reason reason, Detail detail = Detail::full, std::uint64_t account = 0);

  /// Writes a report file. Returns its path, or an empty string if none was written. Only the first
  /// failure prints a warning.
  std::string write(Reason reason) noexcept { return write_file(reason, nullptr); }

  /// The same for the final report. No report is written after it, unless `ending.can_fail` is set.
  std::string write(const Ending& ending) noexcept;

 private:
  std::string write_file(Reason reason, const char* ended_by) noexcept;

  /// Remembers the path of a new interval report, and deletes the oldest if there are too many.
  void rotate_interval_reports(std::string interval_report) REQUIRES(writing_);

  Process process_ = Process::current();
  std::optional<std::string> path_;
  bool keeps_earlier_runs_ = false;
  Describe describe_;
  CallSites call_sites_;

  Mutex events_mutex_;
  Events events_ GUARDED_BY(events_mutex_);
  std::optional<Holders> holders_ GUARDED_BY(events_mutex_);

  /// Held while a report is written. It is recursive because `write(Ending)` holds it around
  /// `write_file`, so that no other report can start before `finished_` is set.
  struct CAPABILITY RecursiveMutex : std::recursive_mutex {
  } writing_;
  unsigned numbered_reports_ GUARDED_BY(writing_) = 0;
  std::deque<std::string> interval_reports_ GUARDED_BY(writing_);
  std::vector<std::pair<std::string, Snapshot>> reports_lacking_holders_ GUARDED_BY(writing_);
  bool finished_ GUARDED_BY(writing_) = false;
  bool warned_ GUARDED_BY(writing_) = false;
};

}  // namespace spillway
