#include "report/termination.h"

#include <poll.h>
#include <semaphore.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "report/thread.h"

namespace spillway {
namespace {

constexpr int handler_milliseconds = 1000;
constexpr std::chrono::seconds longest_report{5};

sem_t signalled;
pid_t owner = 0;
std::atomic<Address> installed{0};  ///< Ours, or a sanitizer's that calls ours.
std::atomic<bool> terminating{false};

void end_by_default_action() noexcept {
  struct sigaction action {};
  action.sa_handler = SIG_DFL;
  sigaction(SIGTERM, &action, nullptr);
  sigset_t term;
  sigemptyset(&term);
  sigaddset(&term, SIGTERM);
  pthread_sigmask(SIG_UNBLOCK, &term, nullptr);
  raise(SIGTERM);
}

/// Not from `sigaction`, which hides ours. The kernel's record starts with it.
Address handler_in_the_kernel() noexcept {
  std::array<Address, 4> action{};
  syscall(SYS_rt_sigaction, SIGTERM, nullptr, action.data(), _NSIG / 8);
  return action.front();
}

void* write_and_end(void* reporter) {
  static_cast<Reporter*>(reporter)->write(Reason::term);
  end_by_default_action();
  return nullptr;
}

/// Another thread writes, so that the process ends even if the file system hangs.
void* await_termination(void* reporter) {
  pthread_setname_np(pthread_self(), "spillway-term");
  while (sem_wait(&signalled) != 0) {
  }
  if (start_thread(write_and_end, reporter) == 0) std::this_thread::sleep_for(longest_report);
  end_by_default_action();
  return nullptr;
}

}  // namespace

void on_termination(int /*signal*/) {
  // A later handler may be calling the one that it replaced.
  if (installed != 0 && installed != handler_in_the_kernel()) return;
  if (getpid() != owner) return end_by_default_action();  // A forked child has no such thread.
  const int saved_errno = errno;
  if (!terminating.exchange(true)) sem_post(&signalled);
  // The thread should get no further, and its system call should not fail. But it may hold a lock
  // that the report needs, so in the end it goes on.
  poll(nullptr, 0, handler_milliseconds);
  errno = saved_errno;
}

void report_on_termination(Reporter& reporter) {
  struct sigaction action {};
  owner = getpid();
  // The kernel doesn't let the default action end a container's first process.
  if (owner == 1 || sigaction(SIGTERM, nullptr, &action) != 0 || action.sa_handler != SIG_DFL)
    return;
  sem_init(&signalled, 0, 0);
  if (!start_thread_or_warn(await_termination, &reporter, "no report on SIGTERM")) return;
  action.sa_handler = on_termination;
  action.sa_flags = SA_RESTART | SA_ONSTACK;
  sigfillset(&action.sa_mask);
  sigaction(SIGTERM, &action, nullptr);
  installed = handler_in_the_kernel();
}

void wait_if_terminating() noexcept {
  while (terminating && getpid() == owner) pause();
}

}  // namespace spillway
