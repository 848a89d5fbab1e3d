// The report thread. Its `poll` loop serves signals, intervals, requests for reports, the trace and
// the live page. It never calls the driver, so it still answers when the driver is blocked.
#pragma once

#include <chrono>
#include <functional>

namespace spillway::report_thread {

using Clock = std::chrono::steady_clock;

/// When a task wants to run next: once a descriptor is ready, or at a time.
struct Wait {
  int descriptor = -1;
  short events = 0;
  Clock::time_point until = Clock::time_point::max();
};

/// A task runs at every turn of the loop, and does what is due. It must not throw.
using Task = std::function<Wait(bool descriptor_is_ready)>;

/// Adds a task for good, and starts the thread if need be. If the thread can't start, it warns that
/// the user must do without `loss`, and returns false.
bool add(Task task, const char* loss);

/// Runs `work` again and again, with a pause of `period` before each run.
bool repeat(std::chrono::milliseconds period, std::function<void()> work, const char* loss);

/// Makes the loop take a turn. Safe in a signal handler.
void wake() noexcept;

bool is_this_thread() noexcept;

/// For a forked child, which has no such thread.
void close_descriptors() noexcept;

}  // namespace spillway::report_thread
