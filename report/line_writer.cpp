#include "report/line_writer.h"

#include <cerrno>
#include <climits>
#include <cstring>
#include <thread>
#include <tuple>
#include <utility>

#include "report/thread.h"

namespace spillway {

LineWriter::LineWriter(int descriptor, std::function<void(const char*)> on_failure)
    : file_(descriptor), on_failure_(std::move(on_failure)) {
  const auto run = [](void* writer) -> void* {
    pthread_setname_np(pthread_self(), "spillway-trace");
    static_cast<LineWriter*>(writer)->write_for_ever();
    return nullptr;
  };
  was_empty_ = descriptor >= 0 && lseek(descriptor, 0, SEEK_END) == 0;
  if (const int error = descriptor < 0 ? errno : start_thread(run, this)) {
    has_failed_ = true;
    on_failure_(std::strerror(error));
  }
}

std::uint64_t LineWriter::add(std::string_view line) noexcept {
  const std::lock_guard locked(mutex_);
  if (has_failed_ || overflow_ != nullptr) return 0;
  try {
    if (added_ - written_ > largest_backlog) {
      overflow_ = "it has stalled, and the lines that were waiting filled 64 MiB";
    } else {
      backlog_ += line;
      added_ += line.size();
    }
  } catch (const std::bad_alloc&) {
    overflow_ = "the host is out of memory";
  }
  has_work_.notify_one();
  return added_;
}

void LineWriter::wait_for(std::uint64_t bytes) noexcept {
  const int saved_errno = errno;
  int cancelling = 0;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancelling);
  std::unique_lock locked(mutex_);
  if (!is_stalled_) {
    is_stalled_ |=
        !progressed_.wait_for(locked, patience, [&] { return has_failed_ || written_ >= bytes; });
  }
  locked.unlock();
  pthread_setcancelstate(cancelling, nullptr);
  errno = saved_errno;
}

// It takes no lock, as a signal handler that calls `exit` may have interrupted `add`.
void LineWriter::finish() noexcept {
  constexpr int most_naps = 2000;
  std::uint64_t seen = written_;
  for (int naps = 0; !has_failed_ && written_ < added_; ++naps) {
    if (const std::uint64_t now = written_; std::exchange(seen, now) != now) naps = 0;
    if (naps == most_naps && !has_failed_.exchange(true)) {
      on_failure_("it has stalled, so its last lines are lost");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void LineWriter::write_for_ever() {
  const char* failure = nullptr;
  std::unique_lock locked(mutex_);
  while (failure == nullptr) {
    has_work_.wait(locked, [&] { return !backlog_.empty() || overflow_ != nullptr; });
    if (backlog_.empty()) break;
    const std::string batch = std::exchange(backlog_, {});
    for (std::string_view rest = batch; !rest.empty() && failure == nullptr;) {
      // A pipe takes this much in one piece, so the lines of several devices don't mix.
      const std::string_view lines = rest.substr(0, rest.rfind('\n', PIPE_BUF - 1) + 1);
      rest.remove_prefix(lines.size());
      locked.unlock();
      failure = write(lines);
      locked.lock();
      if (failure == nullptr) written_ += lines.size();
      progressed_.notify_all();
    }
    is_stalled_ &= !backlog_.empty();
  }
  if (failure == nullptr) failure = overflow_;
  locked.unlock();
  if (!has_failed_) on_failure_(failure);  // Before a waiter can go on and end the process.
  locked.lock();
  has_failed_ = true;
  progressed_.notify_all();
}

const char* LineWriter::write(std::string_view lines) const noexcept {
  if (!file_.is_still_ours()) return "the program has closed it";
  const off_t start = lseek(file_.get(), 0, SEEK_END);
  if (write_all(file_.get(), lines)) return nullptr;
  const int error = errno;
  if (was_empty_) {
    const auto taken = static_cast<size_t>(lseek(file_.get(), 0, SEEK_END) - start);
    const size_t whole = lines.substr(0, taken).rfind('\n') + 1;
    std::ignore = ftruncate(file_.get(), start + static_cast<off_t>(whole));
  }
  return std::strerror(error);
}

}  // namespace spillway
