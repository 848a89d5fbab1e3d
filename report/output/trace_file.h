// Writes SPILLWAY_TRACE: one device's allocations and frees, in the CSV format of RMM's logging
// adaptor. docs/reports.md defines the format.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "pools/stats/usage.h"
#include "report/base/process.h"
#include "report/output/line_writer.h"

namespace spillway {

/// If a write fails, one warning is printed and the trace ends with its last whole line. Like its
/// `LineWriter`, a `TraceFile` must never be destroyed.
class TraceFile final : public TraceSink {
 public:
  /// `further_device` is empty for the first device that the process uses. For any other device it
  /// is the ordinal, which is added to the file name, as in "run.dev1.csv".
  TraceFile(std::string_view pattern, const Process& process, std::optional<int> further_device);

  /// Queues a line without waiting for the file, because the caller holds the arena's lock.
  void note(Action action, const TracedBlock& block, const Account& account) noexcept override;

  /// Waits until the lines that the calling thread has queued are written, so that a later crash
  /// loses none of them. Call this at the end of a hooked call, with no lock held.
  static void wait_for_own_lines() noexcept {
    if (last_noted_in_ != nullptr) [[unlikely]] {
      std::exchange(last_noted_in_, nullptr)->writer_.wait_for(own_lines_end_);
    }
  }

  /// Waits for all queued lines, at the end of the process.
  void finish() noexcept { writer_.finish(); }

 private:
  /// Opens the trace under the first name that doesn't belong to a file that must be kept, and
  /// stores that name in `path_`. Returns the descriptor, or -1 with `errno` set.
  int open_for(const Process& process, bool keeps_earlier_runs);
  void warn(const char* why) const noexcept;

  // The trace in which the calling thread last queued a line, and the byte count at that line's
  // end.
  static inline thread_local TraceFile* last_noted_in_ = nullptr;
  static inline thread_local std::uint64_t own_lines_end_ = 0;

  std::string path_;
  LineWriter writer_;
  long seconds_ahead_of_utc_ = 0;
};

}  // namespace spillway
