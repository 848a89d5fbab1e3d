#include "report/triggers/termination.h"

#include <poll.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <thread>

#include "report/base/files.h"
#include "report/base/log.h"
#include "report/base/report_thread.h"

namespace spillway {
namespace {

constexpr int handler_milliseconds = 1000;
constexpr std::chrono::seconds report_timeout{5};
using report_thread::Clock;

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

/// When the signal in `terminating_signal` must end the process, even if the report isn't finished.
std::atomic<Clock::time_point> deadline{Clock::time_point::max()};

/// The process that has the report thread. A forked child inherits the handlers but not the thread.
std::atomic<pid_t> owner_pid{0};

/// The handler as the kernel has it: `on_termination`, or a sanitizer's wrapper that calls it.
std::atomic<Address> installed_handler{0};

/// The signal that is about to end the process, or 0.
std::atomic<int> terminating_signal{0};

/// Set by `report_before`, and cleared by the report thread once it has written the report.
std::atomic<const Ending*> requested_ending{nullptr};

/// The path of the report that was written for `requested_ending`, for `withdraw_report` to delete.
std::array<char, PATH_MAX> written_file{};

bool is_owner() { return owner_pid != 0 && owner_pid == getpid(); }

/// The struct that the `rt_sigaction` system call takes, whose layout differs from glibc's.
struct KernelAction {
  Address handler = 0;
  Address flags = 0;
  std::array<Address, 2> rest{};
};

/// Returns the signal's real action. This function and the next make the system call directly,
/// because Spillway's `sigaction` hook hides `on_termination`, and reinstalls it over SIG_DFL.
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

/// The report thread's task. After a fatal signal, it writes the report and ends the process. After
/// `report_before`, it only writes the report.
report_thread::Wait write_if_ending(bool /*is_ready*/) {
  if (terminating_signal != 0) {
    last_report.write(find_fatal(terminating_signal)->ending);
    end_by_default_action(terminating_signal);
  } else if (const Ending* ending = requested_ending) {
    const std::string path = last_report.write(*ending);
    written_file[is_special_file(path) ? 0 : path.copy(written_file.data(), PATH_MAX - 1)] = '\0';
    requested_ending = nullptr;
  }
  return {};
}

/// Writing the report may hang. So this starts a timer that sends the signal again at the deadline,
/// and the handler then ends the process at once.
void start_deadline(int signal) noexcept {
  deadline = Clock::now() + report_timeout;
  sigevent event{.sigev_signo = signal, .sigev_notify = SIGEV_SIGNAL};
  const itimerspec once{.it_value = {.tv_sec = report_timeout.count()}};
  // Use raw system calls, because before glibc 2.34 the timer functions are in librt and not in
  // libc.
  if (int timer = 0; syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer) == 0) {
    syscall(SYS_timer_settime, timer, 0, &once, nullptr);
  }
}

void explain_no_report(const char* why) noexcept {
  if (last_report.is_wanted) WARN_ONCE("no final report was written, because %s", why);
}

constexpr const char* interrupted =
    "a signal ended the program while Spillway was updating its statistics";

void end_if_overdue() noexcept {
  if (Clock::now() >= deadline.load()) end_by_default_action(terminating_signal);
}

/// Returns whether the interrupted thread seems to have sent the signal to itself. `siginfo_t`
/// names only the sending process. But a thread that signals itself is interrupted just as that
/// system call returns, so the instruction before its program counter is a system call.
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
  if (!report_thread::add(write_if_ending, "no report will be written on SIGTERM or _exit")) return;
  owner_pid = getpid();
  for (const FatalSignal& signal : fatal_signals) handle_if_default(signal.number);
}

void handle_if_default(int signal) noexcept {
  // The kernel doesn't let a default action end a container's first process.
  if (find_fatal(signal) == nullptr || !is_owner() || owner_pid == 1) return;
  struct sigaction action {};
  if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_sigaction = on_termination;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
  sigfillset(&action.sa_mask);
  sigaction(signal, &action, nullptr);
  installed_handler = action_in_the_kernel(signal).handler;
}

void on_termination(int signal, siginfo_t* info, void* context) {
  // If the program has since installed a handler that chains to this one, the signal no longer has
  // its default action, and must not end the process.
  const KernelAction action = action_in_the_kernel(signal);
  if (installed_handler != 0 && installed_handler != action.handler) return;
  if (!is_owner()) return end_by_default_action(signal);

  // If the thread caused the signal itself, by `raise`, `abort` or a failed `write`, that call must
  // not return. `info` and `context` are valid only under SA_SIGINFO.
  const bool is_self_sent =
      (action.flags & SA_SIGINFO) != 0 && was_sent_by_this_thread(*info, context);
  const bool blocks_report = last_report.is_blocked_by_this_thread();
  // End the process from this thread if the signal dumps core, so that the dump shows this thread's
  // stack first. Do the same, without a report, if the thread blocks the report and must not
  // return. In all other cases the report thread ends the process.
  const FatalSignal& fatal = *find_fatal(signal);
  if (signal == SIGABRT || (blocks_report ? is_self_sent : fatal.dumps_core)) {
    report_before(fatal.ending);
    return end_by_default_action(signal);
  }

  const int saved_errno = errno;
  end_if_overdue();
  if (int none = 0; terminating_signal.compare_exchange_strong(none, signal))
    start_deadline(signal);
  report_thread::wake();
  if (is_self_sent) wait_if_terminating();
  // Hold the thread here while the report is written: under the default action it would have run no
  // further, and would never have seen its system call fail with EINTR. But it may hold a lock of
  // the C library's that the report needs, so it is let go after a second.
  if (!blocks_report) poll(nullptr, 0, handler_milliseconds);
  errno = saved_errno;
}

void wait_if_terminating() noexcept {
  if (terminating_signal == 0 || !is_owner()) return;
  if (last_report.is_blocked_by_this_thread()) {
    explain_no_report(interrupted);
    end_by_default_action(terminating_signal);
  }
  for (;; nap()) end_if_overdue();
}

void report_before(const Ending& ending) noexcept {
  if (!is_owner()) return;
  wait_if_terminating();
  if (last_report.is_blocked_by_this_thread()) return explain_no_report(interrupted);
  const Clock::time_point give_up = Clock::now() + report_timeout;
  const Ending* none = nullptr;
  requested_ending.compare_exchange_strong(none, &ending);
  report_thread::wake();
  while (requested_ending != nullptr && Clock::now() < give_up) nap();
  if (requested_ending != nullptr) explain_no_report("writing it took more than five seconds");
  wait_if_terminating();
}

void withdraw_report() noexcept {
  if (!is_owner() || requested_ending != nullptr) return;
  const int saved_errno = errno;
  unlink(written_file.data());
  written_file.front() = '\0';
  errno = saved_errno;
}

}  // namespace spillway
