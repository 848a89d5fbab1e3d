// The report thread. Its `poll` loop runs the tasks behind signals, SPILLWAY_INTERVAL, requests for
// reports, the trace and the live page. It never calls the driver, so it still answers when the
// driver is blocked.
#pragma once

#include <chrono>
#include <functional>

namespace spillway::report_thread {

using Clock = std::chrono::steady_clock;

/// When a task wants to run next: once `descriptor` is ready for the `poll` events, or at `until`.
struct Wait {
  int descriptor = -1;
  short events = 0;
  Clock::time_point until = Clock::time_point::max();
};

/// Every task is called at every turn of the loop, and has to check for itself whether any work is
/// due. It must not throw.
using Task = std::function<Wait(bool descriptor_is_ready)>;

/// Adds a task that is never removed, and starts the thread on the first call. If the thread can't
/// start, this prints a warning and returns false. The warning begins with `loss`, which says what
/// the user will miss, such as "no reports at SPILLWAY_INTERVAL".
bool add(Task task, const char* loss);

/// Runs `work` repeatedly, with a pause of `period` before each run. See `add` for `loss` and the
/// result.
bool repeat(std::chrono::milliseconds period, std::function<void()> work, const char* loss);

/// Makes the loop take a turn. Safe in a signal handler.
void wake() noexcept;

bool is_this_thread() noexcept;

/// Closes the thread's descriptors in a forked child, which inherits them but not the thread.
void close_descriptors() noexcept;

}  // namespace spillway::report_thread
