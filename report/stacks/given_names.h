// The names that a program has given its threads and CUDA streams through NVTX.
#pragma once

#include <map>
#include <string>

#include "pools/base/spin_lock.h"
#include "report/base/process.h"

namespace spillway {

class GivenNames {
 public:
  /// Thread names are keyed by the kernel's thread id, and stream names by the stream's handle.
  /// Both tables are created on first use and never destroyed, because the program may call NVTX
  /// before it uses CUDA and after `main` has returned.
  static GivenNames& of_threads() {
    static auto* const names = new GivenNames;
    return *names;
  }
  static GivenNames& of_streams() {
    static auto* const names = new GivenNames;
    return *names;
  }

  /// When the table is full, this drops the name that has the lowest key.
  void set(std::uint64_t key, std::string_view name) {
    const LockGuard locked(lock_);
    if (names_.size() == most_names) names_.erase(names_.begin());
    names_[key] = name.substr(0, longest_name);
  }

  /// Returns the name for `key`, or an empty string if it has none.
  std::string find(std::uint64_t key) {
    const LockGuard locked(lock_);
    const auto found = names_.find(key);
    return found != names_.end() ? found->second : "";
  }

  void forget(std::uint64_t key) {
    const LockGuard locked(lock_);
    names_.erase(key);
  }

 private:
  static constexpr size_t most_names = 4096;
  static constexpr size_t longest_name = 200;

  SpinLock lock_;
  std::map<std::uint64_t, std::string> names_ GUARDED_BY(lock_);
};

/// Returns the name that the thread was given through NVTX, or else the kernel's name for it.
inline std::string name_of_thread(int thread_id) {
  const std::string given = GivenNames::of_threads().find(static_cast<std::uint64_t>(thread_id));
  return given.empty() ? thread_name(thread_id) : given;
}

}  // namespace spillway
