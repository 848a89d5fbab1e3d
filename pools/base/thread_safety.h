// Annotations for Clang's -Wthread-safety, and a mutex and a scoped lock that carry them.
#pragma once

#include <atomic>
#include <mutex>

#ifdef __clang__
#define SPILLWAY_ANNOTATE(attribute) __attribute__((attribute))
#else
#define SPILLWAY_ANNOTATE(attribute)
#endif

#define CAPABILITY SPILLWAY_ANNOTATE(capability("mutex"))
#define SCOPED_CAPABILITY SPILLWAY_ANNOTATE(scoped_lockable)
#define GUARDED_BY(lock) SPILLWAY_ANNOTATE(guarded_by(lock))
#define REQUIRES(lock) SPILLWAY_ANNOTATE(requires_capability(lock))
#define EXCLUDES(lock) SPILLWAY_ANNOTATE(locks_excluded(lock))
#define ACQUIRE(lock) SPILLWAY_ANNOTATE(acquire_capability(lock))
#define RELEASE() SPILLWAY_ANNOTATE(release_capability())

namespace spillway {

class CAPABILITY Mutex : public std::mutex {};

/// The number of `LockGuard`s that the calling thread holds or is waiting on. A signal handler that
/// ends the process reads this, so that it doesn't wait for a report that needs one of those locks.
inline constinit thread_local unsigned locks_held_by_this_thread = 0;

/// Keeps `locks_held_by_this_thread` up to date. As the first base of `LockGuard`, it raises the
/// count before the lock is taken and lowers it after the lock is released. The fences stop the
/// compiler from reordering those steps, which a signal handler could observe.
struct CountedLock {
  CountedLock() noexcept {
    ++locks_held_by_this_thread;
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }
  CountedLock(CountedLock&&) = delete;
  ~CountedLock() {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    --locks_held_by_this_thread;
  }
};

/// A `std::lock_guard` that the thread-safety analysis understands, and that counts itself.
template <class Lockable>
class SCOPED_CAPABILITY LockGuard : CountedLock, std::lock_guard<Lockable> {
 public:
  explicit LockGuard(Lockable& lock) ACQUIRE(lock) : std::lock_guard<Lockable>(lock) {}
  ~LockGuard() RELEASE() = default;
};

}  // namespace spillway
