#include "report/triggers/termination.h"

#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>

#include "report/base/background_thread.h"
#include "report/base/files.h"

namespace spillway {
namespace {

constexpr int handler_milliseconds = 1000;
constexpr std::chrono::seconds longest_report{5};
using background::Clock;

struct FatalSignal {
  int number;
  Ending ending;
};

constexpr std::array<FatalSignal, 4> fatal_signals{{{SIGTERM, {Reason::term, "SIGTERM"}},
                                                    {SIGINT, {Reason::term, "SIGINT"}},
                                                    {SIGHUP, {Reason::term, "SIGHUP"}},
                                                    {SIGABRT, {Reason::term, "SIGABRT"}}}};

const FatalSignal* find_fatal(int signal) {
  const auto* found = std::ranges::find(fatal_signals, signal, &FatalSignal::number);
  return found != fatal_signals.end() ? found : nullptr;
}

WriteLastReport write_last_report = nullptr;
std::atomic<Clock::time_point> deadline{Clock::time_point::max()};  ///< For `terminating`.
std::atomic<pid_t> owner{0};                    ///< A forked child has no background thread.
std::atomic<Address> installed{0};              ///< Our handler, or a sanitizer's that calls ours.
std::atomic<int> terminating{0};                ///< The signal that is about to end the process.
std::atomic<const Ending*> requested{nullptr};  ///< From `report_before`, until it is written.
std::array<char, PATH_MAX> written_file{};      ///< The answer to that request.

bool is_owner() { return owner != 0 && owner == getpid(); }

/// These two bypass our `sigaction`, which hides our handler. The kernel's struct starts with it.
Address handler_in_the_kernel(int signal) noexcept {
  std::array<Address, 4> action{};
  syscall(SYS_rt_sigaction, signal, nullptr, action.data(), _NSIG / 8);
  return action.front();
}

void end_by_default_action(int signal) noexcept {
  const std::array<Address, 4> default_action{};
  syscall(SYS_rt_sigaction, signal, default_action.data(), nullptr, _NSIG / 8);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  raise(signal);
}

background::Wait write_if_ending(bool /*is_ready*/) {
  if (terminating != 0) {
    write_last_report(find_fatal(terminating)->ending);
    end_by_default_action(terminating);
  } else if (const Ending* ending = requested) {
    const std::string path = write_last_report(*ending);
    written_file[is_stream(path) ? 0 : path.copy(written_file.data(), PATH_MAX - 1)] = '\0';
    requested = nullptr;
  }
  return {};
}

/// The report may get stuck, so a timer sends the signal again, and that one ends the process.
void start_deadline(int signal) noexcept {
  deadline = Clock::now() + longest_report;
  sigevent event{.sigev_signo = signal, .sigev_notify = SIGEV_SIGNAL};
  const itimerspec once{.it_value = {.tv_sec = longest_report.count()}};
  // Before glibc 2.34, the functions of these names are in a library of their own.
  if (int timer = 0; syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer) == 0) {
    syscall(SYS_timer_settime, timer, 0, &once, nullptr);
  }
}

void end_if_overdue() noexcept {
  if (Clock::now() >= deadline.load()) end_by_default_action(terminating);
}

void nap() noexcept {
  const timespec length{.tv_nsec = 200'000};
  syscall(SYS_nanosleep, &length, nullptr);  // `nanosleep` would let the thread be cancelled.
}

}  // namespace

void report_on_termination(WriteLastReport write) {
  write_last_report = write;
  if (!background::add(write_if_ending, "no report on SIGTERM or _exit")) return;
  owner = getpid();
  for (const FatalSignal& signal : fatal_signals) handle_if_default(signal.number);
}

void handle_if_default(int signal) noexcept {
  // The kernel doesn't let a default action end a container's first process.
  if (find_fatal(signal) == nullptr || !is_owner() || owner == 1) return;
  struct sigaction action {};
  if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_handler = on_termination;
  action.sa_flags = SA_RESTART | SA_ONSTACK;
  sigfillset(&action.sa_mask);
  sigaction(signal, &action, nullptr);
  installed = handler_in_the_kernel(signal);
}

void on_termination(int signal) {
  // A later handler may be calling the one that it replaced.
  if (installed != 0 && installed != handler_in_the_kernel(signal)) return;
  // This thread must be the one to abort, so that a core dump leads with its stack.
  if (signal == SIGABRT) report_before(find_fatal(signal)->ending);
  if (signal == SIGABRT || !is_owner()) return end_by_default_action(signal);
  const int saved_errno = errno;
  end_if_overdue();
  if (int none = 0; terminating.compare_exchange_strong(none, signal)) start_deadline(signal);
  background::wake();
  // The thread should get no further, and its system call should not fail. But it may hold a lock
  // that the report needs, so in the end it goes on.
  poll(nullptr, 0, handler_milliseconds);
  errno = saved_errno;
}

void wait_if_terminating() noexcept {
  for (; terminating != 0 && is_owner(); nap()) end_if_overdue();
}

void report_before(const Ending& ending) noexcept {
  if (!is_owner()) return;
  wait_if_terminating();
  const Clock::time_point give_up = Clock::now() + longest_report;
  const Ending* none = nullptr;
  requested.compare_exchange_strong(none, &ending);
  background::wake();
  while (requested != nullptr && Clock::now() < give_up) nap();
  wait_if_terminating();
}

void withdraw_report() noexcept {
  if (!is_owner() || requested != nullptr) return;
  const int saved_errno = errno;
  unlink(written_file.data());
  written_file.front() = '\0';
  errno = saved_errno;
}

}  // namespace spillway
