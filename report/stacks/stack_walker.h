// Walks the calling thread's machine-code stack, and keeps the list of loaded modules. Two users
// share one walker, and one walk for each request: `CallSites`, which records the stack, and
// `Callers`, which finds the library that made the request.
#pragma once

#include <array>

#include "pools/base/spin_lock.h"
#include "report/stacks/modules.h"
#include "report/stacks/python_interpreter.h"

namespace spillway {

/// The return addresses of one request, innermost first. It starts empty. The first call of
/// `StackWalker::walk` fills it, and later calls reuse the result.
struct CallStack {
  static constexpr unsigned greatest_depth = 128;

  /// Room for Spillway's own frames, which are most numerous in a build without optimisation.
  static constexpr size_t most_own_frames = 14;

  /// How many frames are searched for the library that made a request. Spillway's own frames and
  /// the CUDA runtime's take about half of them.
  static constexpr size_t frames_to_identify = 24;

  size_t count = 0;
  std::array<Address, greatest_depth + most_own_frames> frames;
};

class StackWalker {
 public:
  /// `depth` is the value of SPILLWAY_STACKS. Unless it is 0, the walker loads libunwind, which is
  /// many times faster than the compiler's unwinder (`_Unwind_Backtrace`).
  explicit StackWalker(unsigned depth);

  /// Loads libunwind in advance. A caller that will construct a walker while holding a lock must
  /// call this before taking the lock: `dlopen` waits for any library constructor that is running,
  /// and that constructor may be waiting for the same lock.
  static void load_libunwind();

  /// The constructor's two steps, for stack recording that starts in the middle of a run. `deepen`
  /// sets how many frames a walk collects, and `use_libunwind` loads libunwind and switches to it.
  void deepen(unsigned depth) noexcept;
  void use_libunwind() noexcept EXCLUDES(lock);

  // `refresh` and `walk` take the dynamic loader's lock, which comes before Spillway's locks in the
  // lock order. So the caller must hold none of those.

  /// Brings `modules` up to date.
  void refresh() EXCLUDES(lock);

  /// Fills `stack` if it is still empty, and returns its frames. Call `refresh` first, which stops
  /// the use of libunwind if its cache has become stale. The walk may stop at the first frame in
  /// `last`.
  std::span<const Address> walk(CallStack& stack, CodeRange last = {}) EXCLUDES(lock);

  /// Returns the Python interpreter among `modules`, or null. Call this again whenever the modules
  /// have changed.
  PythonInterpreter* find_python() REQUIRES(lock);

  /// Returns why libunwind was wanted but isn't used, or else an empty string.
  std::string why_slow();

  SpinLock lock;
  Modules modules GUARDED_BY(lock);

 private:
  std::atomic<size_t> most_frames_{0};
  std::atomic<std::uint64_t> changes_seen_{0};
  std::atomic<int (*)(void** frames, int most)> unw_backtrace_{nullptr};
  std::string why_slow_ GUARDED_BY(lock);
  PythonInterpreter* python_ GUARDED_BY(lock) = nullptr;
};

}  // namespace spillway
