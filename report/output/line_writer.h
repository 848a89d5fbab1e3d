// Writes lines to a file from the background thread, so that a pipe or a disk that stalls holds up
// none of the program's threads for long.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <string>

#include "pools/base/thread_safety.h"
#include "report/base/background_thread.h"
#include "report/base/files.h"

namespace spillway {

/// Never destroyed, as that thread never ends.
class LineWriter {
 public:
  /// How long a caller waits for the file before it counts as stalled.
  static constexpr std::chrono::milliseconds patience{200};
  static constexpr size_t largest_backlog = 64 * MiB;

  /// Takes over `descriptor`; -1 with `errno` is a failure. `on_failure` is called at most once,
  /// and no line is written after it.
  LineWriter(int descriptor, std::function<void(const char* why)> on_failure);

  /// Never waits for the file. Returns how many bytes have been added so far.
  std::uint64_t add(std::string_view line) noexcept;

  /// Waits until so many bytes have been written, unless the file is stalled. So a reader that is
  /// merely slow slows the program down, and loses nothing.
  void wait_for(std::uint64_t bytes) noexcept;

  /// Writes the backlog for as long as the file keeps taking it.
  void finish() noexcept;

 private:
  background::Wait write_backlog();
  void fail(const char* why);

  /// Gives what went wrong, or null.
  const char* write(std::string_view lines) const noexcept;

  OwnDescriptor file_;
  std::function<void(const char*)> on_failure_;
  bool was_empty_ = false;

  std::string batch_;  ///< The background thread is writing the end of this, which is `rest_`.
  std::string_view rest_;

  Mutex mutex_;
  std::condition_variable progressed_;
  std::string backlog_ GUARDED_BY(mutex_);
  const char* overflow_ GUARDED_BY(mutex_) = nullptr;  ///< Why no more lines are taken.
  std::atomic<bool> is_stalled_{false};
  std::atomic<bool> has_failed_{false};
  std::atomic<std::uint64_t> added_{0};
  std::atomic<std::uint64_t> written_{0};
};

}  // namespace spillway
