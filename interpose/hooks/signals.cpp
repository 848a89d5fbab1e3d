// Hides our handler of SIGTERM. Many libraries install their own only over the default action, or
// call whichever handler they replaced.
#include <dlfcn.h>

#include <csignal>

#include "interpose/driver/next_dlsym.h"
#include "report/termination.h"

namespace {

void* next_sigaction = nullptr;
void* next_signal = nullptr;

SPILLWAY_RUNS_EARLY void* next(void*& known, const char* name) noexcept {
  void* found = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (found == nullptr) {
    found = spillway::next_dlsym(RTLD_NEXT)(RTLD_NEXT, name);
    __atomic_store_n(&known, found, __ATOMIC_RELAXED);
  }
  return found;
}

/// A signal handler may be the first to call them, and can't look anything up.
[[gnu::constructor]] void find_both() {
  next(next_sigaction, "sigaction");
  next(next_signal, "signal");
}

}  // namespace

extern "C" [[gnu::visibility("default")]] SPILLWAY_RUNS_EARLY int sigaction(
    int number, const struct sigaction* action, struct sigaction* before) noexcept {
  const auto real = reinterpret_cast<decltype(&sigaction)>(next(next_sigaction, "sigaction"));
  const int result = real(number, action, before);
  if (result == 0 && before != nullptr && before->sa_handler == spillway::on_termination)
    *before = {};
  return result;
}

extern "C" [[gnu::visibility("default")]] SPILLWAY_RUNS_EARLY sighandler_t
signal(int number, sighandler_t handler) noexcept {
  const auto real = reinterpret_cast<decltype(&signal)>(next(next_signal, "signal"));
  const sighandler_t before = real(number, handler);
  return before == spillway::on_termination ? SIG_DFL : before;
}
