#include "report/triggers/on_signal.h"

#include <unistd.h>

#include <atomic>

#include "report/base/report_thread.h"

namespace spillway {
namespace {

std::atomic<bool> is_requested{false};
int report_signal = 0;
struct sigaction replaced;  ///< The signal's action before Spillway installed its handler.

bool replaced_a_handler() {
  return replaced.sa_handler != SIG_DFL && replaced.sa_handler != SIG_IGN;
}

}  // namespace

void on_report_signal(int signal, siginfo_t* info, void* context) {
  // A program that has its own handler may use the signal internally, as the JVM does between its
  // threads. So then a signal from the kernel, a timer or this process doesn't ask for a report.
  const bool is_internal_to_program =
      replaced_a_handler() &&
      (info->si_code > 0 || info->si_code == SI_TIMER || info->si_pid == getpid());
  if (!is_internal_to_program) {
    is_requested = true;
    report_thread::wake();
  }
  if (!replaced_a_handler()) return;
  if ((replaced.sa_flags & SA_SIGINFO) != 0) {
    replaced.sa_sigaction(signal, info, context);
  } else {
    replaced.sa_handler(signal);
  }
}

void show_replaced_handler(struct sigaction& ours) noexcept {
  if (replaced_a_handler()) ours = replaced;
}

void report_on_signal(int signal, Reporter& reporter) {
  const auto write_if_requested = [&reporter](bool /*is_ready*/) {
    if (is_requested.exchange(false)) reporter.write(Reason::signal);
    return report_thread::Wait();
  };
  if (!report_thread::add(write_if_requested, "no report will be written on SPILLWAY_SIGNAL"))
    return;
  sigaction(signal, nullptr, &replaced);
  struct sigaction action {};
  action.sa_sigaction = on_report_signal;
  action.sa_mask = replaced.sa_mask;
  // Keep the flags of the program's handler: without SA_RESTART, the program may rely on the signal
  // to interrupt its system calls.
  const int kept = replaced.sa_flags & (SA_RESTART | SA_ONSTACK | SA_NODEFER);
  action.sa_flags = SA_SIGINFO | (replaced_a_handler() ? kept : SA_RESTART);
  report_signal = signal;
  sigaction(signal, &action, nullptr);
}

void stop_reporting_on_signal() noexcept {
  struct sigaction current {};
  if (report_signal != 0 && sigaction(report_signal, nullptr, &current) == 0 &&
      (current.sa_sigaction == on_report_signal || current.sa_handler == replaced.sa_handler)) {
    sigaction(report_signal, &replaced, nullptr);
  }
}

}  // namespace spillway
