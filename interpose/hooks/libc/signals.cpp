// Hides Spillway's signal handlers. Many libraries install their own only over the default action,
// or call whichever handler they replaced.
#include <csignal>

#include "interpose/hooks/libc/next_call.h"
#include "report/triggers/on_signal.h"
#include "report/triggers/termination.h"

using namespace spillway;

[[gnu::constructor]] static void find_both() {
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
