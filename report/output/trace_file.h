// One device's requests, as the CSV of RMM's logging adaptor. docs/reports.md defines it.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "pools/stats/usage.h"
#include "report/base/process.h"
#include "report/output/line_writer.h"

namespace spillway {

/// A failure costs one warning, and ends the trace after its last whole line. Never destroyed.
class TraceFile final : public TraceSink {
 public:
  /// Every device but the first that a process uses adds its ordinal to the name.
  TraceFile(std::string_view pattern, const Process& process, std::optional<int> further_device);

  /// Only queues the line, as the arena's lock is held.
  void note(Action action, Address address, size_t bytes, const Account& account) noexcept override;

  /// For the end of a call, when no lock is held. Waits for the lines that this thread has queued,
  /// so that a crash loses none.
  static void wait_for_own_lines() noexcept {
    if (last_noted_in_ != nullptr) [[unlikely]] {
      std::exchange(last_noted_in_, nullptr)->writer_.wait_for(own_lines_end_);
    }
  }

  /// For the end of the process.
  void finish() noexcept { writer_.finish(); }

 private:
  /// Sets `path_` to the name that it took.
  int open_for(const Process& process, bool keeps_earlier_runs);
  void warn(const char* why) const noexcept;

  static inline thread_local TraceFile* last_noted_in_ = nullptr;
  static inline thread_local std::uint64_t own_lines_end_ = 0;

  std::string path_;
  LineWriter writer_;
  long seconds_ahead_of_utc_ = 0;
};

}  // namespace spillway
