// Writes the final report of a process that ends without running its exit handlers: by a signal's
// default action, `abort`, `_exit` or `exec`.
//
// The report thread does the writing, while the ending thread waits with a timeout. So a file
// system that hangs can't keep the process alive, and every function here except
// `report_on_termination` is safe to call in a signal handler.
#pragma once

#include <csignal>

#include "report/output/snapshot.h"

namespace spillway {

/// The callbacks through which the final report is written.
struct LastReport {
  /// Writes the report, on the report thread. Returns its path, or an empty string.
  std::string (*write)(const Ending& ending) = nullptr;

  /// Returns whether the calling thread holds a lock that `write` may need. Signal handlers call
  /// it.
  bool (*is_blocked_by_this_thread)() noexcept = nullptr;

  /// Whether the user asked for a report file. If so, a warning is printed when it has to be
  /// skipped.
  bool is_wanted = false;
};

/// Installs `on_termination` for each fatal signal that has its default action. Call this at most
/// once.
void report_on_termination(const LastReport& report);

/// Installs `on_termination` for `signal`, if that signal gets a report and currently has its
/// default action. The `sigaction` and `signal` hooks call this too, because programs restore the
/// default action just before they raise a signal again, as Python does after Ctrl-C.
void handle_if_default(int signal) noexcept;

/// The handler for fatal signals. The `sigaction` and `signal` hooks show the program SIG_DFL in
/// its place, because many libraries install their own handler only over the default action.
void on_termination(int signal, siginfo_t* info, void* context);

/// Returns at once, unless a fatal signal is being handled. In that case it never returns, so that
/// the process ends by that signal and not with another exit status.
void wait_if_terminating() noexcept;

/// Has the final report written, before the caller ends or replaces the process. Waits for at most
/// five seconds. Skips the report if the calling thread holds a lock that the report needs. The
/// report thread reads `ending` through a pointer, so `ending` must have static storage.
void report_before(const Ending& ending) noexcept;

/// Deletes the report that `report_before` wrote, when the `exec` has failed and the program goes
/// on.
void withdraw_report() noexcept;

}  // namespace spillway
