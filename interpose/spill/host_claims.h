// Lets processes on one host tell each other about host memory that they are about to use. Spilled
// memory appears in the kernel's figures only once it has been touched, so two ranks could both
// count on the same free memory. To prevent that, each process publishes a claim: the bytes that it
// has spilled and not yet touched.
//
// A claim is stored as the length of a byte-range lock on the file that states the memory limit,
// such as /proc/meminfo or a cgroup's memory.max. That file is shared by just the processes that
// share the limit, no file has to be created, and the kernel drops the lock however the process
// ends.
#pragma once

#include <string>

#include "report/base/files.h"

namespace spillway {

/// The claims against one limit. If the file can't be locked, this process publishes nothing and
/// sees no other process's claim.
class HostClaims {
 public:
  explicit HostClaims(const std::string& file);
  HostClaims(HostClaims&&) = delete;
  ~HostClaims();

  /// Closes every claim's file in a forked child. The child shares its parent's locks through the
  /// inherited descriptors, and would keep the claims alive after the parent has exited.
  static void close_all_in_child() noexcept;

  /// Replaces this process's claim with `bytes`, rounded up to a whole MiB.
  void publish(size_t bytes) noexcept;

  /// Returns the sum of all other processes' claims, in bytes.
  size_t of_others() noexcept;

  /// Takes an `flock` on the file, so that only one process at a time checks the free memory and
  /// claims some. After 0.1 s it returns without the lock, because the holder may have been
  /// stopped.
  void lock() noexcept;
  void unlock() noexcept;

 private:
  size_t locked_between(off_t start, off_t end) const noexcept;

  /// Returns whether the file is open. Opens it on the first call, and tries again on later calls
  /// if the process had no free descriptor.
  bool is_open() noexcept;

  std::string path_;
  OwnDescriptor file_;
  bool must_open_ = true;
  off_t own_start_;  ///< The file offset at which this process's lock starts.
};

}  // namespace spillway
