// Decides whether the host has memory for a spill. A spill must stay within SPILLWAY_SPILL_LIMIT,
// and must leave 5% of the host's memory available, under the machine's size and under each cgroup
// limit. All of a process's devices share one budget.
//
// The kernel counts some memory only once it has been touched, so the budget tracks the untouched
// bytes itself, and publishes them to other processes (host_claims.h).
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
    on_first_touch,  ///< Page by page, as the memory is touched.
    populated,       ///< At once: pinned memory, and managed memory that is prefetched.

    /// At once for the machine, but never for a cgroup. This is a host handle of `cuMemCreate`.
    outside_cgroup
  };

  HostBudget(Size limit, std::uint64_t ranks, std::function<HostMemory()> read_host)
      : limit_(limit), ranks_(ranks), read_host_(std::move(read_host)) {}

  /// Returns SPILLWAY_SPILL_LIMIT in bytes. A percentage is of this rank's share of the host.
  size_t limit_on(const HostMemory& host) const { return limit_.of(host.total / ranks_); }

  /// Reserves `bytes` of host memory, or returns false and sets `why_not`. It may sleep while other
  /// processes' claims are in the way. After a success, the caller must call `placed`, `moved` or
  /// `cancel`.
  bool reserve(size_t bytes, std::string& why_not);
  void cancel(size_t bytes) noexcept;

  /// Whether `bytes` can go to something that the job could do without. That must leave a quarter
  /// of the spill limit and a tenth of the host for later spills, which it can't do without.
  bool can_spare(size_t bytes);

  /// Turns a reservation into the host part of a new extent. Without a map of its granules, the
  /// whole extent counts as lying on the host.
  void placed(const Extent& extent, Backing backing = Backing::on_first_touch,
              std::shared_ptr<const GranuleMap> granules = nullptr);

  /// Whether the extent has been placed and not yet removed, as it must be for `moved`.
  bool holds(const Extent& extent) noexcept;

  /// Records a move within an extent. The move has `taken` host memory, which must have been
  /// reserved, or has `freed` some.
  void moved(const Extent& extent, size_t taken, size_t freed) noexcept;

  /// Stops counting an extent. Call this before the extent is unmapped, because its address may be
  /// reused at once.
  void removed(const Extent& extent) noexcept;

  /// Lowers this process's published claim by the pages that have been touched since the last
  /// check. Call this once a second.
  void refresh() noexcept;

  /// Returns the host memory that the placed extents hold. It takes no lock, so a report can call
  /// it at any time.
  Gauge held() const noexcept { return {held_, std::max<size_t>(held_, most_held_)}; }

 private:
  using Clock = std::chrono::steady_clock;

  struct Placed {
    Extent extent;
    Backing backing{};

    /// The extent's host memory. A managed page keeps its host memory after it has moved to the
    /// device.
    size_t held = 0;

    size_t untouched = 0;  ///< The part of `held` that was untouched at the last check.
    std::shared_ptr<const GranuleMap> granules;
  };

  /// Reserves `bytes` if every limit has room for them, and returns whether it did.
  /// `claimed_by_others` is set above 0 only if other processes' claims alone are in the way.
  bool claim(size_t bytes, const HostMemory& host, size_t& claimed_by_others) REQUIRES(mutex_);

  /// Reads the page tables to update the untouched bytes, and returns whether their total has
  /// changed.
  bool recount_untouched() noexcept REQUIRES(mutex_);
  static size_t untouched_in(const Placed& placed, const PageTables& page_tables) noexcept;
  void change_held(size_t taken, size_t freed) noexcept REQUIRES(mutex_);
  void publish() noexcept REQUIRES(mutex_);

  /// Returns the bytes that this process has taken but that the kernel doesn't count against the
  /// limit that `file` states.
  size_t uncounted_by(const std::string& file) const noexcept REQUIRES(mutex_);

  Size limit_;
  std::uint64_t ranks_;  ///< How many processes of the job share this host.
  std::function<HostMemory()> read_host_;

  std::atomic<size_t> held_{0};
  std::atomic<size_t> most_held_{0};

  Mutex mutex_;
  size_t reserved_ GUARDED_BY(mutex_) = 0;  ///< `held_`, plus the open reservations.

  /// The part of `reserved_` that the kernel may not count yet.
  size_t untouched_ GUARDED_BY(mutex_) = 0;

  size_t outside_cgroup_ GUARDED_BY(mutex_) = 0;

  /// The file that states the machine's own memory. Every other limit is a cgroup's.
  std::string machine_limit_file_ GUARDED_BY(mutex_);

  std::map<Address, Placed> extents_ GUARDED_BY(mutex_);
  std::map<std::string, HostClaims> claims_ GUARDED_BY(mutex_);  ///< By the file of each limit.
  unsigned refreshes_without_change_ GUARDED_BY(mutex_) = 0;
  Clock::time_point next_wait_for_others_ GUARDED_BY(mutex_);
};

}  // namespace spillway
