// Decides whether the host can take a spill. All of a process's devices share one budget.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "interpose/host/memory.h"
#include "interpose/settings/values.h"
#include "pools/page_source.h"

namespace spillway {

class HostBudget {
 public:
  HostBudget(Size limit, std::uint64_t ranks, std::function<HostMemory()> read_host)
      : limit_(limit), ranks_(ranks), read_host_(std::move(read_host)) {}

  size_t limit_on(const HostMemory& host) const { return limit_.of(host.total / ranks_); }

  /// Sets `bytes` aside, or says why it can't. `placed` or `cancel` must follow a success.
  bool reserve(size_t bytes, std::string& why_not);
  void cancel(size_t bytes) noexcept;
  void placed(const Extent& extent);

  /// Whether it has been placed and not removed, as it must be for `moved`.
  bool holds(const Extent& extent) noexcept;
  void moved(const Extent& extent, size_t host_bytes) noexcept;

  /// Comes before the extent is unmapped, since its address may be used again at once.
  void removed(const Extent& extent) noexcept;

 private:
  size_t promised_but_untouched() const;

  Size limit_;
  std::uint64_t ranks_;
  std::function<HostMemory()> read_host_;

  std::mutex mutex_;
  size_t reserved_ = 0;
  std::map<Address, Extent> extents_;
};

}  // namespace spillway
