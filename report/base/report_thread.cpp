#include "report/base/report_thread.h"

#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "report/base/files.h"
#include "report/base/log.h"
#include "report/base/start_thread.h"

namespace spillway::report_thread {
namespace {

using namespace std::chrono_literals;

struct Entry {
  Task task;
  Entry* next = nullptr;
  size_t slot = 0;  ///< The index of its descriptor in the last `poll`, or 0 if it had none.
};

std::atomic<Entry*> tasks{nullptr};
constinit OwnDescriptor wake_reader;
constinit OwnDescriptor wake_writer;
thread_local bool is_the_thread = false;

void* run_for_ever(void* /*argument*/) {
  pthread_setname_np(pthread_self(), "spillway");
  is_the_thread = true;
  std::array<pollfd, 64> polled{};
  for (;;) {
    // The program may close the descriptors that `wake` uses. The loop then polls every 20 ms
    // instead.
    const bool can_wake = wake_reader.is_still_ours() && wake_writer.is_still_ours();
    std::array<char, 256> bytes{};
    if (can_wake) recv(wake_reader.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
    Clock::time_point until = Clock::now() + (can_wake ? 500ms : 20ms);
    const auto ready = std::exchange(polled, {{{can_wake ? wake_reader.get() : -1, POLLIN}}});
    size_t count = 1;
    for (Entry* entry = tasks; entry != nullptr; entry = entry->next) {
      const Wait wait = entry->task(entry->slot != 0 && ready[entry->slot].revents != 0);
      until = std::min(until, wait.until);
      entry->slot = wait.descriptor >= 0 && count < polled.size() ? count++ : 0;
      if (entry->slot != 0) polled[entry->slot] = {wait.descriptor, wait.events};
    }
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(until - Clock::now());
    poll(polled.data(), count, static_cast<int>(std::max(left, 0ms).count()));
  }
}

/// Starts the thread, and returns 0 or an `errno` value.
int start() noexcept {
  if (std::array<int, 2> ends{};
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0) {
    wake_reader = OwnDescriptor::copy_of(FileDescriptor(ends[0]));
    wake_writer = OwnDescriptor::copy_of(FileDescriptor(ends[1]));
  }
  return start_thread(run_for_ever, nullptr);
}

}  // namespace

bool add(Task task, const char* loss) {
  static const int error = start();
  if (error != 0) {
    log(LogLevel::warn, "%s, because Spillway can't start a thread: %s", loss,
        std::strerror(error));
    return false;
  }
  auto* entry = new Entry{std::move(task), tasks};
  while (!tasks.compare_exchange_weak(entry->next, entry)) {
  }
  wake();
  return true;
}

bool repeat(std::chrono::milliseconds period, std::function<void()> work, const char* loss) {
  auto task = [period, work = std::move(work), due = Clock::now() + period](bool) mutable {
    if (Clock::now() >= due) {
      work();
      due = Clock::now() + period;
    }
    return Wait{.until = due};
  };
  return add(std::move(task), loss);
}

void wake() noexcept {
  const int saved_errno = errno;
  // Use the raw system call, because `send` is a cancellation point.
  if (wake_writer.is_still_ours()) {
    syscall(SYS_sendto, wake_writer.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, nullptr, 0);
  }
  errno = saved_errno;
}

bool is_this_thread() noexcept { return is_the_thread; }

void close_descriptors() noexcept {
  wake_reader.close();
  wake_writer.close();
}

}  // namespace spillway::report_thread
