#include "report/triggers/termination.h"

#include <poll.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <thread>

#include "report/base/background_thread.h"
#include "report/base/files.h"
#include "report/base/log.h"

namespace spillway {
namespace {

constexpr int handler_milliseconds = 1000;
constexpr std::chrono::seconds longest_report{5};
using background::Clock;

struct FatalSignal {
  int number;
  Ending ending;
  bool dumps_core = false;
};

/// The standard signals that end a process by default, except those of a crash.
constexpr std::array<FatalSignal, 15> fatal_signals{{{SIGTERM, {Reason::term, "SIGTERM"}},
                                                     {SIGINT, {Reason::term, "SIGINT"}},
                                                     {SIGHUP, {Reason::term, "SIGHUP"}},
                                                     {SIGUSR1, {Reason::term, "SIGUSR1"}},
                                                     {SIGUSR2, {Reason::term, "SIGUSR2"}},
                                                     {SIGPIPE, {Reason::term, "SIGPIPE"}},
                                                     {SIGALRM, {Reason::term, "SIGALRM"}},
                                                     {SIGVTALRM, {Reason::term, "SIGVTALRM"}},
                                                     {SIGPROF, {Reason::term, "SIGPROF"}},
                                                     {SIGIO, {Reason::term, "SIGIO"}},
                                                     {SIGPWR, {Reason::term, "SIGPWR"}},
                                                     {SIGABRT, {Reason::term, "SIGABRT"}, true},
                                                     {SIGQUIT, {Reason::term, "SIGQUIT"}, true},
                                                     {SIGXCPU, {Reason::term, "SIGXCPU"}, true},
                                                     {SIGXFSZ, {Reason::term, "SIGXFSZ"}, true}}};

const FatalSignal* find_fatal(int signal) {
  const auto* found = std::ranges::find(fatal_signals, signal, &FatalSignal::number);
  return found != fatal_signals.end() ? found : nullptr;
}

LastReport last_report;
std::atomic<Clock::time_point> deadline{Clock::time_point::max()};  ///< For `terminating`.
std::atomic<pid_t> owner{0};                    ///< A forked child has no background thread.
std::atomic<Address> installed{0};              ///< Our handler, or a sanitizer's that calls ours.
std::atomic<int> terminating{0};                ///< The signal that is about to end the process.
std::atomic<const Ending*> requested{nullptr};  ///< From `report_before`, until it is written.
std::array<char, PATH_MAX> written_file{};      ///< The answer to that request.

bool is_owner() { return owner != 0 && owner == getpid(); }

/// The kernel's own `sigaction`.
struct KernelAction {
  Address handler = 0;
  Address flags = 0;
  std::array<Address, 2> rest{};
};

/// These two bypass our `sigaction`, which hides our handler.
KernelAction action_in_the_kernel(int signal) noexcept {
  KernelAction action;
  syscall(SYS_rt_sigaction, signal, nullptr, &action, _NSIG / 8);
  return action;
}

void end_by_default_action(int signal) noexcept {
  const KernelAction default_action;
  syscall(SYS_rt_sigaction, signal, &default_action, nullptr, _NSIG / 8);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  raise(signal);
}

background::Wait write_if_ending(bool /*is_ready*/) {
  if (terminating != 0) {
    last_report.write(find_fatal(terminating)->ending);
    end_by_default_action(terminating);
  } else if (const Ending* ending = requested) {
    const std::string path = last_report.write(*ending);
    written_file[is_output_stream(path) ? 0 : path.copy(written_file.data(), PATH_MAX - 1)] = '\0';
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

void explain_no_report(const char* why) noexcept {
  if (last_report.is_wanted) WARN_ONCE("no report, as %s", why);
}

constexpr const char* interrupted = "a signal ended the program while the figures were changing";

void end_if_overdue() noexcept {
  if (Clock::now() >= deadline.load()) end_by_default_action(terminating);
}

/// The kernel names only the sending process. But a thread that signals itself is interrupted just
/// as that system call returns.
bool was_sent_by_this_thread(const siginfo_t& info, const void* context) noexcept {
  if (info.si_pid != getpid() || (info.si_code != SI_TKILL && info.si_code != SI_USER))
    return false;
  const mcontext_t& registers = static_cast<const ucontext_t*>(context)->uc_mcontext;
#if defined(__x86_64__)
  constexpr std::string_view system_call = "\x0f\x05";
  const auto* next = reinterpret_cast<const char*>(registers.gregs[REG_RIP]);
#else
  constexpr std::string_view system_call{"\x01\0\0\xd4", 4};
  const auto* next = reinterpret_cast<const char*>(registers.pc);
#endif
  return std::string_view(next - system_call.size(), system_call.size()) == system_call;
}

void nap() noexcept { std::this_thread::sleep_for(std::chrono::microseconds(200)); }

}  // namespace

void report_on_termination(const LastReport& report) {
  last_report = report;
  if (!background::add(write_if_ending, "no report on SIGTERM or _exit")) return;
  owner = getpid();
  for (const FatalSignal& signal : fatal_signals) handle_if_default(signal.number);
}

void handle_if_default(int signal) noexcept {
  // The kernel doesn't let a default action end a container's first process.
  if (find_fatal(signal) == nullptr || !is_owner() || owner == 1) return;
  struct sigaction action {};
  if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_sigaction = on_termination;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
  sigfillset(&action.sa_mask);
  sigaction(signal, &action, nullptr);
  installed = action_in_the_kernel(signal).handler;
}

void on_termination(int signal, siginfo_t* info, void* context) {
  // A later handler may be calling the one that it replaced.
  const KernelAction action = action_in_the_kernel(signal);
  if (installed != 0 && installed != action.handler) return;
  if (!is_owner()) return end_by_default_action(signal);

  // Then `raise`, `abort` or the failed `write` must not return.
  const bool is_its_own =
      (action.flags & SA_SIGINFO) != 0 && was_sent_by_this_thread(*info, context);
  const bool blocks_report = last_report.is_blocked_by_this_thread();
  // This thread should be the one to end the process, so that a core dump leads with its stack.
  const FatalSignal& fatal = *find_fatal(signal);
  if (signal == SIGABRT || (blocks_report ? is_its_own : fatal.dumps_core)) {
    report_before(fatal.ending);
    return end_by_default_action(signal);
  }

  const int saved_errno = errno;
  end_if_overdue();
  if (int none = 0; terminating.compare_exchange_strong(none, signal)) start_deadline(signal);
  background::wake();
  if (is_its_own) wait_if_terminating();
  // The thread should get no further, and its system call should not fail. But it may hold a lock
  // of the C library's that the report needs, so in the end it goes on.
  if (!blocks_report) poll(nullptr, 0, handler_milliseconds);
  errno = saved_errno;
}

void wait_if_terminating() noexcept {
  if (terminating == 0 || !is_owner()) return;
  if (last_report.is_blocked_by_this_thread()) {
    explain_no_report(interrupted);
    end_by_default_action(terminating);
  }
  for (;; nap()) end_if_overdue();
}

void report_before(const Ending& ending) noexcept {
  if (!is_owner()) return;
  wait_if_terminating();
  if (last_report.is_blocked_by_this_thread()) return explain_no_report(interrupted);
  const Clock::time_point give_up = Clock::now() + longest_report;
  const Ending* none = nullptr;
  requested.compare_exchange_strong(none, &ending);
  background::wake();
  while (requested != nullptr && Clock::now() < give_up) nap();
  if (requested != nullptr) explain_no_report("it wasn't written within five seconds");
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
