// Decides whether the host can take a spill. All of a process's devices share one budget.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <string>

#include "interpose/settings/values.h"
#include "interpose/spill/host_claims.h"
#include "interpose/spill/host_memory.h"
#include "pools/core/backend.h"

namespace spillway {

class HostBudget {
 public:
  HostBudget(Size limit, std::uint64_t ranks, std::function<HostMemory()> read_host)
      : limit_(limit), ranks_(ranks), read_host_(std::move(read_host)) {}

  size_t limit_on(const HostMemory& host) const { return limit_.of(host.total / ranks_); }

  /// Sets `bytes` aside, or says why it can't. `placed` or `cancel` must follow a success.
  bool reserve(size_t bytes, std::string& why_not);
  void cancel(size_t bytes) noexcept;

  /// `is_backed` says that the kernel has given it memory already, as it does for pinned memory.
  void placed(const Extent& extent, bool is_backed = false);

  /// Whether it is still as it was placed or last moved, as it must be for `moved`.
  bool holds(const Extent& extent) noexcept;

  /// Bytes that leave the device must have been reserved, and their reservation is then cancelled.
  /// `is_in_order` says that those on the host still lie at the extent's end.
  void moved(const Extent& extent, size_t host_bytes, bool is_in_order = true) noexcept;

  /// Comes before the extent is unmapped, since its address may be used again at once.
  void removed(const Extent& extent) noexcept;

  /// Lowers what other processes see as claimed by what has been touched since. For once a second.
  void refresh() noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  struct Placed {
    Extent extent;
    size_t untouched = 0;  ///< Of its host bytes, at the last look.
    bool is_in_order = true;
  };

  /// Says whether the kernel has room for `bytes`, and if so claims them.
  bool claim(size_t bytes, const HostMemory& host, size_t& claimed_by_others) REQUIRES(mutex_);

  /// Asks the kernel which pages have been touched. Returns whether any more have.
  bool look_at_pages() noexcept REQUIRES(mutex_);
  void publish() noexcept REQUIRES(mutex_);

  Size limit_;
  std::uint64_t ranks_;
  std::function<HostMemory()> read_host_;

  Mutex mutex_;
  size_t reserved_ GUARDED_BY(mutex_) = 0;
  size_t untouched_ GUARDED_BY(mutex_) = 0;  ///< The part that the kernel may not count yet.
  std::map<Address, Placed> extents_ GUARDED_BY(mutex_);
  std::map<std::string, Claims> claims_ GUARDED_BY(mutex_);  ///< By the file of each limit.
  unsigned refreshes_without_change_ GUARDED_BY(mutex_) = 0;
  Clock::time_point next_wait_for_others_ GUARDED_BY(mutex_);
};

}  // namespace spillway
