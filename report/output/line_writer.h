// Queues lines of text, and writes them to a file from the report thread. A stalled pipe or disk
// therefore delays the program's threads only briefly.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <string>

#include "pools/base/thread_safety.h"
#include "report/base/files.h"
#include "report/base/report_thread.h"

namespace spillway {

/// A `LineWriter` must never be destroyed, because the report thread keeps a pointer to it.
class LineWriter {
 public:
  /// How long `wait_for` waits before it treats the file as stalled.
  static constexpr std::chrono::milliseconds stall_timeout{200};

  /// Once more than this is waiting to be written, the writer accepts no further lines.
  static constexpr size_t largest_backlog = 64 * MiB;

  /// Takes ownership of `descriptor`. Pass -1, with `errno` set, if the file couldn't be opened.
  /// `on_failure` is called at most once, and no line is written after that.
  LineWriter(int descriptor, std::function<void(const char* why)> on_failure);

  /// Queues a line, which must end in a newline, without waiting for the file. Returns the total
  /// bytes queued so far, to pass to `wait_for`, or 0 if the writer has stopped accepting lines.
  std::uint64_t add(std::string_view line) noexcept;

  /// Waits until the first `bytes` bytes have been written. A slow reader thus slows the program
  /// down, and loses no lines. After one wait has timed out, later calls return at once until the
  /// backlog has been written.
  void wait_for(std::uint64_t bytes) noexcept;

  /// Waits for the backlog to be written, at the end of the process. Gives up after about two
  /// seconds without progress.
  void finish() noexcept;

 private:
  /// The report thread's task. Writes as many queued lines as the file takes without blocking.
  report_thread::Wait write_backlog();
  void fail(const char* why);

  /// Returns null on success, or else the reason for the failure.
  const char* write(std::string_view lines) const noexcept;

  OwnDescriptor file_;
  std::function<void(const char*)> on_failure_;

  /// Whether the file was empty when it was opened. Only then is it truncated after a failed write.
  bool was_empty_ = false;

  std::string batch_;           ///< The lines that the report thread has taken from `backlog_`.
  std::string_view unwritten_;  ///< The end of `batch_` that hasn't been written yet.

  Mutex mutex_;
  std::condition_variable progressed_;
  std::string backlog_ GUARDED_BY(mutex_);

  /// Why `add` has stopped accepting lines, or null. Reported once the backlog has been written.
  const char* overflow_reason_ GUARDED_BY(mutex_) = nullptr;
  std::atomic<bool> is_stalled_{false};
  std::atomic<bool> has_failed_{false};
  std::atomic<std::uint64_t> added_{0};
  std::atomic<std::uint64_t> written_{0};
};

}  // namespace spillway
