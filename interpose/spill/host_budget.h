// Decides whether the host can take a spill. All of a process's devices share one budget.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <string>

#include "interpose/settings/values.h"
#include "interpose/spill/host_claims.h"
#include "interpose/spill/host_memory.h"
#include "pools/stats/usage.h"

namespace spillway {

class HostBudget {
 public:
  /// When the kernel's figures start to count an extent's memory.
  enum class Backing : std::uint8_t {
    on_first_touch,
    populated,      ///< At once, as for pinned memory and for managed memory that is prefetched.
    outside_cgroup  ///< At once for the machine, and never for a cgroup: a handle of `cuMemCreate`.
  };

  HostBudget(Size limit, std::uint64_t ranks, std::function<HostMemory()> read_host)
      : limit_(limit), ranks_(ranks), read_host_(std::move(read_host)) {}

  size_t limit_on(const HostMemory& host) const { return limit_.of(host.total / ranks_); }

  /// Sets `bytes` aside, or says why it can't. `placed` or `cancel` must follow a success.
  bool reserve(size_t bytes, std::string& why_not);
  void cancel(size_t bytes) noexcept;

  /// Counts the host's part of a new extent. Without a map of its granules, that is all of it.
  void placed(const Extent& extent, Backing backing = Backing::on_first_touch,
              std::shared_ptr<const GranuleMap> granules = nullptr);

  /// Whether the extent has been placed and not yet removed, as it must be for `moved`.
  bool holds(const Extent& extent) noexcept;

  /// Counts the host memory that a move takes, which must have been reserved, or that it frees.
  void moved(const Extent& extent, size_t taken, size_t freed) noexcept;

  /// Comes before the extent is unmapped, since its address may be used again at once.
  void removed(const Extent& extent) noexcept;

  /// Lowers what other processes see as claimed by what has been touched since. For once a second.
  void refresh() noexcept;

  /// The host memory that the placed extents hold. It waits for nothing, so a report can ask.
  Gauge held() const noexcept { return {held_, std::max<size_t>(held_, most_held_)}; }

 private:
  using Clock = std::chrono::steady_clock;

  struct Placed {
    Extent extent;
    Backing backing{};
    size_t held = 0;  ///< Its host memory. Managed memory keeps that after it has left the host.
    size_t untouched = 0;  ///< Of its host bytes, at the last look.
    std::shared_ptr<const GranuleMap> granules;
  };

  /// Says whether the kernel has room for `bytes`, and if so claims them.
  bool claim(size_t bytes, const HostMemory& host, size_t& claimed_by_others) REQUIRES(mutex_);

  /// Asks the kernel which pages have been touched. Returns whether any more have.
  bool look_at_pages() noexcept REQUIRES(mutex_);
  static size_t untouched_in(const Placed& placed, const PageTables& page_tables) noexcept;
  void change_held(size_t taken, size_t freed) noexcept REQUIRES(mutex_);
  void publish() noexcept REQUIRES(mutex_);

  /// What the process has taken of a limit without the kernel counting it there.
  size_t uncounted_by(const std::string& file) const noexcept REQUIRES(mutex_);

  Size limit_;
  std::uint64_t ranks_;
  std::function<HostMemory()> read_host_;

  std::atomic<size_t> held_{0};
  std::atomic<size_t> most_held_{0};

  Mutex mutex_;
  size_t reserved_ GUARDED_BY(mutex_) = 0;
  size_t untouched_ GUARDED_BY(mutex_) = 0;  ///< The part that the kernel may not count yet.
  size_t outside_cgroup_ GUARDED_BY(mutex_) = 0;
  std::string machines_file_ GUARDED_BY(mutex_);  ///< That of the one limit which is no cgroup's.
  std::map<Address, Placed> extents_ GUARDED_BY(mutex_);
  std::map<std::string, HostClaims> claims_ GUARDED_BY(mutex_);  ///< By the file of each limit.
  unsigned refreshes_without_change_ GUARDED_BY(mutex_) = 0;
  Clock::time_point next_wait_for_others_ GUARDED_BY(mutex_);
};

}  // namespace spillway
