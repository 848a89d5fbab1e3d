// Reads from /proc and /sys how much host memory this process can use, which NUMA nodes it may use,
// and which of its pages have been touched.
#pragma once

#include <string>
#include <vector>

#include "report/base/files.h"

namespace spillway {

struct HostMemory {
  /// One limit on the process's host memory: the machine's physical memory, or a cgroup's limit.
  struct Limit {
    std::string file;  ///< The file that states the limit, such as /proc/meminfo.
    size_t available = 0;
  };

  /// `total` and `available` are each the minimum over all the limits.
  size_t total = 0;
  size_t available = 0;
  std::vector<Limit> limits;  ///< The machine's physical memory comes first.

  /// Set if a file couldn't be read because the process had no free file descriptor. `limits` may
  /// then lack a limit.
  bool is_incomplete = false;

  /// Reads the current figures. GPU memory that the kernel lists as a NUMA node is not counted.
  /// `root` is the folder that holds /proc and /sys, which tests replace.
  static HostMemory read(const std::string& root = "");
};

/// Returns the NUMA nodes that this process's cpuset and memory policy allow, in order of their
/// distance from the node `nearest`. Nodes that are a GPU's memory are left out. If the kernel
/// lists no nodes, returns `nearest` alone.
std::vector<int> usable_host_nodes(int nearest, const std::string& root = "");

/// Reads this process's page tables through /proc/self/pagemap.
class PageTables {
 public:
  PageTables();

  /// Returns how many bytes of a page-aligned range have no physical page of their own yet. Pages
  /// whose entries can't be read count as untouched.
  size_t untouched_bytes(Address base, size_t size) const noexcept;

 private:
  FileDescriptor file_;
};

}  // namespace spillway
