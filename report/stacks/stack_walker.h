// Walks a thread's stack, and knows the loaded modules. Call sites and the identity of callers
// share one of these, and one walk for each request.
#pragma once

#include <array>

#include "pools/base/spin_lock.h"
#include "report/stacks/modules.h"
#include "report/stacks/python_interpreter.h"

namespace spillway {

/// Return addresses, innermost first. It starts empty, and the first to need it has it filled.
struct CallStack {
  static constexpr unsigned greatest_depth = 128;
  static constexpr size_t most_own_frames = 14;  ///< In a build without optimisation.

  /// Enough to find a request's library. Our own and the runtime's take about half of them.
  static constexpr size_t frames_to_identify = 24;

  size_t count = 0;
  std::array<Address, greatest_depth + most_own_frames> frames;
};

class StackWalker {
 public:
  /// `depth` is SPILLWAY_STACKS. Unless it is 0, this uses libunwind, which is many times faster
  /// than the compiler's unwinder.
  explicit StackWalker(unsigned depth);

  /// Loading waits for any library's constructor, which may be waiting for a lock of ours. So a
  /// caller that will hold one while it makes a walker calls this beforehand.
  static void load_libunwind();

  /// The two halves of what the constructor does, for stacks that start in the middle of a run.
  void deepen(unsigned depth) noexcept;
  void use_libunwind() noexcept EXCLUDES(lock);

  // These two take the loader's lock, and so come before ours.

  /// Brings `modules` up to date.
  void refresh() EXCLUDES(lock);

  /// It follows a refresh. The walk may end early, at a frame in `last`.
  std::span<const Address> walk(CallStack& stack, CodeRange last = {}) EXCLUDES(lock);

  /// The interpreter among `modules`, or null. Ask again whenever they change.
  PythonInterpreter* find_python() REQUIRES(lock);

  /// Why the slower unwinder records call sites, if it does.
  std::string why_slow();

  SpinLock lock;
  Modules modules GUARDED_BY(lock);

 private:
  std::atomic<size_t> frames_{0};
  std::atomic<std::uint64_t> changes_seen_{0};
  std::atomic<int (*)(void** frames, int most)> unw_backtrace_{nullptr};
  std::string why_slow_ GUARDED_BY(lock);
  PythonInterpreter* python_ GUARDED_BY(lock) = nullptr;
};

}  // namespace spillway
