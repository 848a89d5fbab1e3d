// Hooks for `sigaction` and `signal` that hide Spillway's signal handlers from the program. When
// the program asks for the previous handler, it gets what it would have got without Spillway. This
// matters because many libraries install their handler only if the current action is the default,
// or chain to the handler that they replaced.
//
// When the program restores the default action of a fatal signal, Spillway's handler is installed
// again, so that the final report is still written.
#include <csignal>

#include "interpose/hooks/libc/next_call.h"
#include "report/triggers/on_signal.h"
#include "report/triggers/termination.h"

using namespace spillway;

/// Looks up the real functions at load time, because `dlsym` isn't safe in a signal handler.
[[gnu::constructor]] static void find_real_functions() {
  SPILLWAY_NEXT(sigaction);
  SPILLWAY_NEXT(signal);
}

extern "C" [[gnu::visibility("default")]] SPILLWAY_RUNS_EARLY int sigaction(
    int number, const struct sigaction* action, struct sigaction* before) noexcept {
  const bool restores_default = action != nullptr && action->sa_handler == SIG_DFL;
  if (SPILLWAY_NEXT(sigaction)(number, action, before) != 0) return -1;
  if (before != nullptr && before->sa_sigaction == on_termination) *before = {};
  if (before != nullptr && before->sa_sigaction == on_report_signal) show_replaced_handler(*before);
  if (restores_default) handle_if_default(number);
  return 0;
}

extern "C" [[gnu::visibility("default")]] SPILLWAY_RUNS_EARLY sighandler_t
signal(int number, sighandler_t handler) noexcept {
  struct sigaction before {};
  before.sa_handler = SPILLWAY_NEXT(signal)(number, handler);
  if (before.sa_sigaction == on_report_signal) show_replaced_handler(before);
  if (handler == SIG_DFL) handle_if_default(number);
  return before.sa_sigaction == on_termination ? SIG_DFL : before.sa_handler;
}
