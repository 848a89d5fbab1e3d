// Tracks the NVTX ranges that are open. Recorded stacks include them as their outermost frames.
#pragma once

#include <map>
#include <set>

#include "pools/base/spin_lock.h"
#include "report/stacks/frame.h"

namespace spillway {

/// The value of NVTX_INJECTION64_PATH if it already named another tool when Spillway was loaded.
/// NVTX supports only one tool, so Spillway then sees no ranges, and the report says why.
inline constinit std::string_view other_nvtx_tool;

/// A range together with the chain of ranges that enclose it. Such a chain is called a path. Each
/// distinct path is stored once, and never freed.
struct Range {
  const Range* outer = nullptr;
  const void* domain = nullptr;
  Frame frame;
  unsigned depth = 0;
};

class Ranges {
 public:
  static constexpr size_t most_paths = 4096;

  /// How many names are kept that differ only in their numbers, such as "step 1" and "step 2".
  static constexpr size_t most_variants = 32;
  static constexpr unsigned greatest_depth = 16;
  static constexpr size_t longest_name = 200;

  /// Returns the process's instance. It is created on first use and never destroyed, because the
  /// program may call NVTX before it uses CUDA and after `main` has returned.
  static Ranges& of_process();

  /// Returns the calling thread's innermost pushed range. If the thread has none, returns the most
  /// recently started range of any thread that is still open, or else null.
  static const Range* current() noexcept {
    return pushed_ != nullptr ? pushed_ : latest_started_.load(std::memory_order_acquire);
  }

  /// These implement `nvtxRangePush` and `nvtxRangePop`. Each thread has a stack of ranges for each
  /// NVTX domain. A range that exceeds the limits above isn't recorded, and its allocations count
  /// towards the enclosing range.
  void push(const void* domain, std::string_view name);
  void pop(const void* domain);

  /// These implement `nvtxRangeStart` and `nvtxRangeEnd`. Such ranges may overlap, and may end in
  /// another thread. `start` returns the id to pass to `end`.
  std::uint64_t start(std::string_view name);
  void end(std::uint64_t id);

 private:
  const Range* intern(const Range* outer, const void* domain, std::string name) REQUIRES(lock_);

  /// Returns the path `range` without its innermost range of `domain`. A thread's domains share one
  /// path, so a pop may have to remove a range from the middle.
  const Range* without_innermost_of(const void* domain, const Range* range) REQUIRES(lock_);

  static inline constinit thread_local const Range* pushed_ = nullptr;

  /// How many of the thread's innermost open ranges weren't recorded. Their pops must be ignored
  /// too.
  static inline constinit thread_local unsigned pushed_beyond_limits_ = 0;
  static inline constinit std::atomic<const Range*> latest_started_{nullptr};

  SpinLock lock_;
  std::map<std::tuple<const Range*, const void*, std::string>, Range> paths_ GUARDED_BY(lock_);
  std::map<std::string, std::set<std::string>> variants_ GUARDED_BY(lock_);
  std::map<std::uint64_t, const Range*> started_ GUARDED_BY(lock_);
  std::uint64_t last_id_ GUARDED_BY(lock_) = 0;
};

}  // namespace spillway
