#include "report/output/line_writer.h"

#include <poll.h>

#include <climits>
#include <cstring>
#include <thread>
#include <tuple>
#include <utility>

#include "pools/base/no_cancellation.h"

namespace spillway {

LineWriter::LineWriter(int descriptor, std::function<void(const char*)> on_failure)
    : file_(descriptor), on_failure_(std::move(on_failure)) {
  if (descriptor < 0) {
    fail(std::strerror(errno));
    return;
  }
  was_empty_ = lseek(descriptor, 0, SEEK_END) == 0;
  if (!report_thread::add([this](bool) { return write_backlog(); }, "no trace will be written"))
    has_failed_ = true;
}

std::uint64_t LineWriter::add(std::string_view line) noexcept {
  const LockGuard locked(mutex_);
  if (has_failed_ || overflow_reason_ != nullptr) return 0;
  try {
    if (added_ - written_ > largest_backlog) {
      overflow_reason_ =
          "writing has stalled, and the lines waiting to be written have filled the 64 MiB buffer";
    } else {
      backlog_ += line;
      added_ += line.size();
    }
  } catch (const std::bad_alloc&) {
    overflow_reason_ = "the host is out of memory";
  }
  return added_;
}

void LineWriter::wait_for(std::uint64_t bytes) noexcept {
  if (is_stalled_ || has_failed_) return;
  report_thread::wake();
  const int saved_errno = errno;
  const NoCancellation no_cancellation;
  std::unique_lock<std::mutex> locked(mutex_);
  if (!progressed_.wait_for(locked, stall_timeout,
                            [&] { return has_failed_ || written_ >= bytes; })) {
    is_stalled_ = true;
  }
  locked.unlock();
  errno = saved_errno;
}

/// The wait doesn't take `mutex_`, because the caller may be a signal handler that interrupted
/// `add` and then called `exit`.
void LineWriter::finish() noexcept {
  constexpr int most_naps = 2000;
  std::uint64_t seen = written_;
  for (int naps = 0; !has_failed_ && written_ < added_; ++naps) {
    if (const std::uint64_t now = written_; std::exchange(seen, now) != now) naps = 0;
    if (naps == most_naps && !has_failed_.exchange(true)) {
      on_failure_("writing has stalled, so the last lines are lost");
    }
    report_thread::is_this_thread() ? void(write_backlog()) : report_thread::wake();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

report_thread::Wait LineWriter::write_backlog() {
  const char* failure = nullptr;
  if (unwritten_.empty()) {
    const LockGuard locked(mutex_);
    unwritten_ = batch_ = std::exchange(backlog_, {});
    if (unwritten_.empty()) failure = overflow_reason_;
    if (unwritten_.empty()) is_stalled_ = false;
  }
  if (unwritten_.empty() && failure == nullptr) return {};
  while (!unwritten_.empty() && failure == nullptr && !has_failed_) {
    // Write whole lines, at most PIPE_BUF bytes at a time. A pipe that polls as writable takes that
    // much atomically and without blocking, so the lines of several devices' traces don't mix.
    pollfd file{file_.get(), POLLOUT};
    if (file_.is_still_ours() && poll(&file, 1, 0) == 0) return {file.fd, file.events};
    const std::string_view lines = unwritten_.substr(0, unwritten_.rfind('\n', PIPE_BUF - 1) + 1);
    unwritten_.remove_prefix(lines.size());
    failure = write(lines);
    const LockGuard locked(mutex_);
    if (failure == nullptr) written_ += lines.size();
    progressed_.notify_all();
  }
  if (failure != nullptr) fail(failure);
  if (has_failed_) return {};
  // More lines may have been queued meanwhile. Run again at once, but after the other tasks.
  return {.until = report_thread::Clock::now()};
}

/// Calls `on_failure_` before it wakes the waiters, because a waiter might end the process before
/// the warning was printed.
void LineWriter::fail(const char* why) {
  if (!has_failed_) on_failure_(why);
  const LockGuard locked(mutex_);
  has_failed_ = true;
  progressed_.notify_all();
}

const char* LineWriter::write(std::string_view lines) const noexcept {
  if (!file_.is_still_ours()) return "the program has closed its file descriptor";
  const off_t start = lseek(file_.get(), 0, SEEK_END);
  if (write_all(file_.get(), lines)) return nullptr;
  const int error = errno;
  // Cut off a partly written line, so that the file ends with a whole line.
  if (was_empty_) {
    const auto taken = static_cast<size_t>(lseek(file_.get(), 0, SEEK_END) - start);
    const size_t whole = lines.substr(0, taken).rfind('\n') + 1;
    std::ignore = ftruncate(file_.get(), start + static_cast<off_t>(whole));
  }
  return std::strerror(error);
}

}  // namespace spillway
