// The figures that an allocator keeps. docs/reports.md defines each of them.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "pools/core/block.h"

namespace spillway {

/// A figure and the most that it has been.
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

/// Live allocations.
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

/// What one thread, or one CUDA stream, has allocated on one device.
struct Account {
  bool is_cuda_stream() const noexcept { return id != 0 && thread_id == 0; }

  std::uint64_t id = 0;       ///< 0 for the entry that sums the streams which aren't listed.
  int thread_id = 0;          ///< The kernel's. 0 for a CUDA stream.
  Address stream_handle = 0;  ///< For a CUDA stream other than the default one.
  std::string name;
  bool ended = false;
  std::uint64_t requests = 0;
  Gauge bytes_in_use;
  PerPool<BlockUsage> pools{};
};

/// An allocation that the program has from the driver itself, and that lies in no segment.
struct NativeBlock {
  /// Managed memory is not known to be on the device.
  size_t device_bytes() const noexcept { return call == Call::managed ? 0 : bytes - host_bytes; }

  Account* account = nullptr;
  size_t bytes = 0;
  Call call = Call::physical;
  SiteId site = no_site;
  size_t host_bytes = 0;
  Address address = 0;   ///< Set for a stream-ordered block.
  Address in_trace = 0;  ///< An array or a handle has no address, so `Stats` makes one up.
};

/// What one family of calls has allocated on one device.
struct CallUsage {
  std::uint64_t requests = 0;
  size_t bytes_in_use = 0;
  Gauge bytes_spilled;
};
using PerCall = std::array<CallUsage, call_names.size()>;

/// The run is cut into periods of equally many allocations, which merge in pairs at this number.
inline constexpr size_t most_periods = 32;

struct Period {
  std::uint64_t allocations = 0;  ///< From the start of the run to the period's end.
  size_t bytes_peak = 0;          ///< Of all sites together.
  std::chrono::steady_clock::time_point end;
};

/// What one call site held during one period.
struct PeriodUsage {
  void operator+=(const PeriodUsage& more) noexcept {
    bytes_low += more.bytes_low;
    blocks_low += more.blocks_low;
    bytes_at_peak += more.bytes_at_peak;
  }

  size_t bytes_low = 0;
  size_t blocks_low = 0;
  size_t bytes_at_peak = 0;  ///< When all sites together held the most in this period.
};

/// How a call site came to hold its bytes, at the last moment when the total was near its peak. A
/// later step may be a little smaller than the first, and only a later one may have had stacks.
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
  size_t rises = 0;  ///< The requests that have raised its bytes to a new high during its climb.

  // These count the allocations of all sites, up to that moment.
  std::uint64_t climb_length = 0;   ///< From the start of its climb.
  std::uint64_t repeat_length = 0;  ///< From its last request but one. 0 if it hadn't made two.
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
  size_t bytes_at_peak = 0;        ///< When the device last had its most in use.
  size_t bytes_leaked = 0;         ///< By contexts that have ended.
  size_t bytes_kept = 0;           ///< What the program itself hasn't freed.
  std::uint64_t last_request = 0;  ///< Its number among the allocations of all sites.
  NearPeak near_peak;
  std::array<PeriodUsage, most_periods> periods{};
};

/// A stretch of a device's run, from the end of the sample before it.
struct Sample {
  using Clock = std::chrono::steady_clock;

  Gauge bytes_in_use;  ///< At the stretch's end, and the most within it.
  size_t bytes_in_use_low = 0;
  std::uint64_t allocations = 0;  ///< These two count from the start of the run.
  size_t bytes_allocated = 0;
  Gauge bytes_reserved;
  Gauge bytes_spilled;
  Clock::time_point end;
};

/// Blocks that Spillway counts but doesn't serve.
struct LedgerUsage {
  std::uint64_t requests() const noexcept { return timeline.back().allocations; }
  size_t bytes_reserved() const noexcept { return timeline.back().bytes_reserved.now; }

  size_t number_allocs = 0;
  Gauge bytes_in_use;
  size_t bytes_leaked = 0;       ///< By contexts that have ended.
  std::vector<SiteUsage> sites;  ///< Those without a stack are among them.
  std::vector<Period> periods;
  std::vector<Sample> timeline;
};

/// PyTorch's cache on one device, whose bytes are either live, cached or fragmented.
struct TensorUsage : LedgerUsage {
  size_t bytes_cached = 0;      ///< In segments without a tensor, which it can give back.
  size_t bytes_fragmented = 0;  ///< Free, but in a segment with a tensor.
  bool is_expandable = false;
  size_t bytes_gradients = 0;  ///< What the latest backward pass made and left behind.
  size_t bytes_gradients_at_peak = 0;
  size_t bytes_beside_at_peak = 0;  ///< The device's live bytes outside this cache, at its peak.
};

struct PoolUsage {
  Gauge segments;
  size_t bytes_reserved = 0;
  size_t largest_alloc = 0;
  BlockUsage blocks;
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
  size_t bytes_leaked = 0;  ///< By contexts that have ended.
  size_t bytes_promoted = 0;
  size_t bytes_demoted = 0;
  size_t largest_free_block = 0;
  std::uint64_t requests = 0;
  std::uint64_t refusals = 0;
  std::uint64_t driver_allocs = 0;
  Gauge bytes_in_use;
  Gauge bytes_reserved;
  Gauge bytes_spilled;
  PerPool<PoolUsage> pools{};
  PerCall calls{};
  std::vector<Account> accounts;
  std::vector<SiteUsage> sites;  ///< Empty until a request has had a stack.
  std::vector<Period> periods;
  std::vector<Sample> timeline;
};

/// Receives each request, for SPILLWAY_TRACE.
class TraceSink {
 public:
  enum class Action : std::uint8_t { allocate, free, refuse };
  virtual ~TraceSink() = default;

  /// Called under the arena's lock, which orders the trace. It must not block.
  virtual void note(Action action, Address address, size_t bytes,
                    const Account& account) noexcept = 0;
};

}  // namespace spillway
