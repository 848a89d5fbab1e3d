// The NVTX ranges that are open, as the outermost frames of stacks.
#pragma once

#include <map>
#include <set>

#include "pools/base/spin_lock.h"
#include "report/stacks/frame.h"

namespace spillway {

/// The tool that NVTX had been given before Spillway was loaded. NVTX takes only one.
inline constinit std::string_view other_nvtx_tool;

/// A range inside the ranges around it. Each such path is kept once, and never freed.
struct Range {
  const Range* outer = nullptr;
  const void* domain = nullptr;
  Frame frame;
  unsigned depth = 0;
};

class Ranges {
 public:
  static constexpr size_t most_paths = 4096;
  static constexpr size_t most_variants = 32;  ///< Of names that differ only in their numbers.
  static constexpr unsigned greatest_depth = 16;
  static constexpr size_t longest_name = 200;

  /// NVTX may be used before CUDA is, and after `main`. So this is made at need, and never ends.
  static Ranges& of_process();

  /// The calling thread's innermost pushed range, or else the latest started one that is open.
  static const Range* current() noexcept {
    return pushed_ != nullptr ? pushed_ : latest_started_.load(std::memory_order_acquire);
  }

  /// Each thread has a stack of these for each domain. One beyond the limits counts as the range
  /// around it.
  void push(const void* domain, std::string_view name);
  void pop(const void* domain);

  /// These may overlap, and end in another thread.
  std::uint64_t start(std::string_view name);
  void end(std::uint64_t id);

 private:
  const Range* intern(const Range* outer, const void* domain, std::string name) REQUIRES(lock_);
  const Range* without_innermost_of(const void* domain, const Range* range) REQUIRES(lock_);

  static inline constinit thread_local const Range* pushed_ = nullptr;
  static inline constinit thread_local unsigned pushed_beyond_limits_ = 0;
  static inline constinit std::atomic<const Range*> latest_started_{nullptr};

  SpinLock lock_;
  std::map<std::tuple<const Range*, const void*, std::string>, Range> paths_ GUARDED_BY(lock_);
  std::map<std::string, std::set<std::string>> variants_ GUARDED_BY(lock_);
  std::map<std::uint64_t, const Range*> started_ GUARDED_BY(lock_);
  std::uint64_t last_id_ GUARDED_BY(lock_) = 0;
};

}  // namespace spillway
