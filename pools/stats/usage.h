// The figures that an allocator keeps. docs/reports.md defines each of them.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "pools/core/block.h"

namespace spillway {

/// A current value and its peak.
struct Gauge {
  size_t now = 0;
  size_t peak = 0;

  void add(size_t amount) noexcept {
    now += amount;
    peak = std::max(peak, now);
  }
  void subtract(size_t amount) noexcept { now -= amount; }
  void replace(size_t before, size_t after) noexcept {
    subtract(before);
    add(after);
  }
  void lower_peak(size_t amount) noexcept { peak = std::max(now, saturating_sub(peak, amount)); }
};

/// The number and size of a set of live allocations.
struct BlockUsage {
  void operator+=(const BlockUsage& more) noexcept {
    number_allocs += more.number_allocs;
    bytes_in_use += more.bytes_in_use;
    bytes_padding += more.bytes_padding;
  }

  size_t number_allocs = 0;
  size_t bytes_in_use = 0;
  size_t bytes_padding = 0;
};

/// An account: what one host thread, or one CUDA stream, has allocated on one device. Reports list
/// accounts under "streams".
struct Account {
  bool is_cuda_stream() const noexcept { return id != 0 && thread_id == 0; }

  std::uint64_t id = 0;       ///< 0 for the entry that sums the accounts which aren't listed.
  int thread_id = 0;          ///< The kernel's thread id, or 0 for a CUDA stream.
  Address stream_handle = 0;  ///< Set for a CUDA stream other than the default stream.
  std::string name;
  bool ended = false;
  std::uint64_t requests = 0;
  Gauge bytes_in_use;
  PerPool<BlockUsage> pools{};
};

/// A native allocation: one that the driver has made for the program itself, and that lies in none
/// of Spillway's segments.
struct NativeBlock {
  /// Managed memory counts as 0, because the driver decides where its pages lie.
  size_t device_bytes() const noexcept { return call == Call::managed ? 0 : bytes - host_bytes; }

  Account* account = nullptr;
  size_t bytes = 0;
  Call call = Call::physical;
  SiteId site = no_site;
  size_t host_bytes = 0;
  Address address = 0;  ///< Set for a stream-ordered block.

  /// The block's address in the trace. An array or a handle has no address, so `Stats` makes up a
  /// unique one for every native block.
  Address trace_address = 0;
};

/// What one family of calls has allocated on one device.
struct CallUsage {
  std::uint64_t requests = 0;
  size_t bytes_in_use = 0;
  Gauge bytes_spilled;
};
using PerCall = std::array<CallUsage, call_names.size()>;

/// The run is cut into periods with equal numbers of allocations. When there are this many periods,
/// they merge in pairs.
inline constexpr size_t most_periods = 32;

struct Period {
  std::uint64_t allocations = 0;  ///< From the start of the run to the period's end.
  size_t bytes_peak = 0;          ///< The peak of all sites together.
  std::chrono::steady_clock::time_point end;
};

/// What one call site held during one period.
struct PeriodUsage {
  void operator+=(const PeriodUsage& more) noexcept {
    bytes_low += more.bytes_low;
    blocks_low += more.blocks_low;
    bytes_at_peak += more.bytes_at_peak;
  }

  size_t bytes_low = 0;  ///< The least that the site held in this period.
  size_t blocks_low = 0;

  /// What the site held when the total of all sites peaked in this period.
  size_t bytes_at_peak = 0;
};

/// How a call site came to hold its bytes, as of the last moment when the total was within 1% of
/// its peak. The exact peak isn't used, because it may fall in the job's first step, and stacks may
/// have been recorded only in later, slightly smaller steps.
///
/// A climb is a stretch of the run in which the site's bytes rise: see `SiteStats`.
struct NearPeak {
  void operator+=(const NearPeak& more) noexcept {
    bytes += more.bytes;
    blocks += more.blocks;
    rises += more.rises;
    climb_length = std::max(climb_length, more.climb_length);
    if (repeat_length == 0 || (more.repeat_length > 0 && more.repeat_length < repeat_length)) {
      repeat_length = more.repeat_length;
    }
  }

  size_t bytes = 0;
  size_t blocks = 0;

  /// How many requests have raised the site's bytes to a new high during its climb.
  size_t rises = 0;

  // These two are measured in allocations of all sites, up to that moment.
  std::uint64_t climb_length = 0;  ///< Since the start of the site's climb.

  /// Since the site's last request but one, or 0 if it hadn't made two requests.
  std::uint64_t repeat_length = 0;
};

/// What one call site has allocated on one device.
struct SiteUsage {
  void operator+=(const SiteUsage& more) noexcept {
    requests += more.requests;
    number_allocs += more.number_allocs;
    bytes_in_use.now += more.bytes_in_use.now;
    bytes_in_use.peak += more.bytes_in_use.peak;
    bytes_at_peak += more.bytes_at_peak;
    bytes_leaked += more.bytes_leaked;
    bytes_kept += more.bytes_kept;
    last_request = std::max(last_request, more.last_request);
    near_peak += more.near_peak;
    for (size_t at = 0; at < periods.size(); ++at) periods[at] += more.periods[at];
  }

  SiteId site = no_site;
  std::uint64_t requests = 0;
  size_t number_allocs = 0;
  Gauge bytes_in_use;
  size_t bytes_at_peak = 0;  ///< What the site held at the device's latest peak.
  size_t bytes_leaked = 0;   ///< Still live when their context was destroyed.
  size_t bytes_kept = 0;     ///< What the program itself hasn't freed.

  /// The number of the site's latest request, among the allocations of all sites.
  std::uint64_t last_request = 0;

  NearPeak near_peak;
  std::array<PeriodUsage, most_periods> periods{};
};

/// One sample of the timeline. It covers the time from the end of the previous sample to `end`.
struct Sample {
  using Clock = std::chrono::steady_clock;

  Gauge bytes_in_use;  ///< The value at the sample's end, and the peak within the sample.
  size_t bytes_in_use_low = 0;
  std::uint64_t allocations = 0;  ///< This and `bytes_allocated` count from the start of the run.
  size_t bytes_allocated = 0;
  Gauge bytes_reserved;
  Gauge bytes_spilled;
  Clock::time_point end;
};

/// The figures of a `Ledger`: memory that Spillway counts but doesn't serve, such as PyTorch's
/// tensors and pinned host memory.
struct LedgerUsage {
  std::uint64_t requests() const noexcept { return timeline.back().allocations; }
  size_t bytes_reserved() const noexcept { return timeline.back().bytes_reserved.now; }

  size_t number_allocs = 0;
  Gauge bytes_in_use;
  size_t bytes_leaked = 0;       ///< Still live when their context was destroyed.
  std::vector<SiteUsage> sites;  ///< Includes an entry for the blocks that have no stack.
  std::vector<Period> periods;
  std::vector<Sample> timeline;
};

/// PyTorch's cache on one device, whose bytes are either live, cached or fragmented.
struct TensorUsage : LedgerUsage {
  size_t bytes_cached = 0;      ///< In segments without a tensor, which PyTorch can release.
  size_t bytes_fragmented = 0;  ///< Free, but in a segment with a tensor.
  bool is_expandable = false;
  size_t bytes_gradients = 0;  ///< What the latest backward pass allocated and left live.
  size_t bytes_gradients_at_peak = 0;

  /// The device's live bytes outside this cache, when the tensors were at their peak.
  size_t bytes_beside_at_peak = 0;
};

struct PoolUsage {
  Gauge segments;
  size_t bytes_reserved = 0;
  size_t largest_alloc = 0;
  BlockUsage blocks;
};

/// What swapping granules by their heat has done. A pace is in launches a second, and is 0 if it
/// hasn't been measured.
struct Swaps {
  double pace_before = 0;  ///< Just before the first swap.
  double pace_after = 0;   ///< Just after the latest move, while the job did the same kind of work.
  std::uint64_t trials_kept = 0;
  std::uint64_t trials_undone = 0;
};

/// One device's figures at one instant.
struct DeviceUsage {
  size_t bytes_total = 0;
  size_t bytes_free = 0;
  size_t bytes_outside = 0;
  size_t bytes_native = 0;
  size_t bytes_native_cached = 0;
  size_t bytes_headroom = 0;
  size_t bytes_idle = 0;
  size_t bytes_stranded = 0;
  size_t bytes_leaked = 0;  ///< Still live when their context was destroyed.
  size_t bytes_promoted = 0;
  size_t bytes_demoted = 0;
  Swaps swaps;
  size_t largest_free_block = 0;
  std::uint64_t requests = 0;
  std::uint64_t refusals = 0;
  std::uint64_t driver_allocs = 0;
  Gauge bytes_in_use;
  Gauge bytes_reserved;
  Gauge bytes_spilled;
  Gauge bytes_yielded;   ///< The part of `bytes_spilled` that has left for a neighbour's sake.
  bool is_busy = false;  ///< See `Activity`. Only the totals for the live page have it.
  PerPool<PoolUsage> pools{};
  PerCall calls{};
  std::vector<Account> accounts;
  std::vector<SiteUsage> sites;  ///< Empty until a request has had a stack.
  std::vector<Period> periods;
  std::vector<Sample> timeline;
};

struct TracedBlock {
  Address trace_address = 0;  ///< See `NativeBlock::trace_address`.
  Address address = 0;        ///< The block's real address, or 0 if it has none.
  size_t bytes = 0;
  SiteId site = no_site;
};

/// Receives each request, for SPILLWAY_TRACE and for the pytest plugin.
class TraceSink {
 public:
  enum class Action : std::uint8_t { allocate, free, refuse };
  virtual ~TraceSink() = default;

  /// Called under the arena's lock, which orders the trace. It must not block.
  virtual void note(Action action, const TracedBlock& block, const Account& account) noexcept = 0;
};

}  // namespace spillway
