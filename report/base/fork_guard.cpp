#include "report/base/fork_guard.h"

#include <pthread.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <thread>

namespace spillway {
namespace {

constinit std::atomic<unsigned> guarded_threads{0};
constinit std::atomic<unsigned> forking_threads{0};

/// How many guards this thread holds. The thread's own fork counts as one, so that a guard in
/// another fork handler doesn't wait for that fork.
constinit thread_local unsigned depth = 0;

void wait_a_second_at_most(auto is_over) noexcept {
  const int saved_errno = errno;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  while (!is_over() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  errno = saved_errno;
}

void before_fork() {
  const unsigned own = depth++ > 0 ? 1 : 0;  // A signal handler may fork inside a guard.
  ++forking_threads;
  wait_a_second_at_most([own] { return guarded_threads <= own; });
}

void in_parent() {
  --forking_threads;
  --depth;
}

void in_child() {
  forking_threads = 0;
  guarded_threads = --depth > 0 ? 1 : 0;
}

bool try_to_enter() noexcept {
  ++guarded_threads;
  if (forking_threads == 0) return true;
  --guarded_threads;
  return false;
}

}  // namespace

ForkGuard::ForkGuard() noexcept {
  if (depth++ > 0) return;
  // Before a fork, the handler that was registered first runs last. The first guard is created as
  // Spillway starts, so this handler runs late. That keeps later handlers from taking their locks
  // while new guards are being kept waiting.
  static constinit std::atomic<bool> is_registered{false};
  if (!is_registered && !is_registered.exchange(true)) {
    pthread_atfork(before_fork, in_parent, in_child);
  }
  bool has_entered = try_to_enter();
  if (!has_entered) wait_a_second_at_most([&] { return has_entered = try_to_enter(); });
  if (!has_entered) ++guarded_threads;
}

ForkGuard::~ForkGuard() {
  if (--depth == 0) --guarded_threads;
}

}  // namespace spillway
