#include "report/on_signal.h"

#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "report/thread.h"

namespace spillway {
namespace {

sem_t requests;
int report_signal = 0;
struct sigaction replaced;

bool replaced_a_handler() {
  return replaced.sa_handler != SIG_DFL && replaced.sa_handler != SIG_IGN;
}

void* write_reports(void* reporter) {
  pthread_setname_np(pthread_self(), "spillway-report");
  for (;;) {
    if (sem_wait(&requests) != 0) continue;
    // One report answers all the signals that came before it.
    while (sem_trywait(&requests) == 0) {
    }
    static_cast<Reporter*>(reporter)->write(Reason::signal);
  }
}

}  // namespace

void on_report_signal(int signal, siginfo_t* info, void* context) {
  // A program with a handler of its own may use the signal between its threads, as the JVM does.
  const bool is_the_programs =
      replaced_a_handler() &&
      (info->si_code > 0 || info->si_code == SI_TIMER || info->si_pid == getpid());
  const int saved_errno = errno;
  if (!is_the_programs) sem_post(&requests);
  errno = saved_errno;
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
  sem_init(&requests, 0, 0);
  if (!start_thread_or_warn(write_reports, &reporter, "no reports on a signal")) return;
  sigaction(signal, nullptr, &replaced);
  struct sigaction action {};
  action.sa_sigaction = on_report_signal;
  action.sa_mask = replaced.sa_mask;
  // A program with a handler of its own may count on the signal to interrupt its system calls.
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
