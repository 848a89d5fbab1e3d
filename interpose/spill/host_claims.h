// Spilled memory counts in the kernel's figures only once it has been touched. So that two ranks
// don't both count on the same free memory, each publishes what it has placed and not yet touched.
//
// The figure is the length of a byte-range lock on the file that states the limit, such as
// /proc/meminfo or a cgroup's memory.max. Just the processes that share the limit share that file,
// nothing is created, and the kernel drops the lock however the process ends.
#pragma once

#include <string>

#include "report/base/files.h"

namespace spillway {

/// Where the file can't be locked, nothing is published and no other claim is seen.
class HostClaims {
 public:
  explicit HostClaims(const std::string& file);
  HostClaims(HostClaims&&) = delete;
  ~HostClaims();

  /// A forked child shares its parent's locks through these files, and would keep them standing.
  static void close_all_in_child() noexcept;

  /// Both go in whole MiB.
  void publish(size_t bytes) noexcept;
  size_t of_others() noexcept;

  /// Lets one process at a time decide. It goes on without the lock after 0.1 s, as the holder may
  /// have been stopped.
  void lock() noexcept;
  void unlock() noexcept;

 private:
  size_t locked_between(off_t start, off_t end) const noexcept;

  /// Opens the file if an earlier try found no free descriptor.
  bool is_open() noexcept;

  std::string path_;
  OwnDescriptor file_;
  bool must_open_ = true;
  off_t own_start_;
};

}  // namespace spillway
