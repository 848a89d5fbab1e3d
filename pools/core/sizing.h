// The allocator's sizing rules, as pure functions: which pool serves a request, how large a new
// segment is, and how much memory is kept cached or free. docs/pools.md and docs/spilling.md give
// the reasons.
#pragma once

#include <algorithm>
#include <optional>

#include "pools/base/sizes.h"
#include "pools/core/block.h"

namespace spillway::sizing {

inline constexpr size_t small_alignment = 512;
inline constexpr size_t large_alignment = 64 * KiB;  // GPUDirect needs it
inline constexpr size_t largest_small = 1 * MiB;
inline constexpr size_t granule = GranuleMap::granule;

/// The driver grows a stream-ordered pool in steps of up to this size.
inline constexpr size_t driver_pool_step = 32 * MiB;

/// More than any machine can address, and small enough that no rule here overflows.
inline constexpr size_t largest_request = size_t{1} << 48;

/// A quote is an answer to `cuMemGetInfo`, after which the program may allocate all that it was
/// told is free. `Pressure::quoted` stays set until this many frees on a device that is under half
/// full.
inline constexpr unsigned frees_that_end_a_quote = 1024;

/// Under an automatic release threshold, a segment is released after it has been idle for this many
/// sweeps. A sweep runs about once a second.
inline constexpr unsigned sweeps_until_stale = 8;

/// How full a device is, and what else the rules need to know about it.
struct Pressure {
  size_t capacity = 0;  ///< The most device memory that this process could hold.
  size_t held = 0;      ///< Bytes held, without persistent and dedicated segments.

  /// The peak of `held`, plus the current size of the persistent and dedicated segments.
  size_t peak_held = 0;

  /// The program has recently called `cuMemGetInfo`, and may ask for all the free memory.
  bool quoted = false;

  /// The program may export blocks by IPC, and the driver exports only whole segments.
  bool exports = false;

  /// Whether a block above `largest_small` may share its segment with others.
  constexpr bool may_share_large() const { return !quoted && !exports; }
};

/// Returns the device memory that a request takes when it has a driver allocation to itself.
constexpr size_t footprint(size_t request) {
  return round_up(request, request <= largest_small ? small_alignment : granule);
}

/// Whether the process has held over 60% of its capacity. The rules then waste less memory, at the
/// cost of more driver calls.
constexpr bool crowded(const Pressure& device) {
  return device.peak_held * 5 > device.capacity * 3;
}

constexpr bool is_large(size_t request, const Pressure& device) {
  return request > 8 * MiB && request > device.capacity / 64;
}

/// Returns the pool that serves a request. A live block in a shared segment keeps the free space
/// around it from going back to the driver. So a large block gets its own segment wherever that
/// waste could cause a spill.
constexpr PoolKind route(size_t request, const Pressure& device) {
  if (request <= largest_small) return PoolKind::small;
  if (!device.may_share_large()) return PoolKind::exclusive;
  if (is_large(request, device) || (request > 8 * MiB && crowded(device))) {
    return PoolKind::exclusive;
  }
  return PoolKind::adaptive;
}

/// Returns the size of a new segment of the small pool. Segments grow with the pool, up to a cap,
/// so that a growing pool needs few of them.
constexpr size_t small_segment_size(size_t in_small_segments, const Pressure& device) {
  if (device.quoted) return granule;
  const size_t share = std::min({in_small_segments / 4, 32 * MiB, device.capacity / 64});
  return std::max(granule, round_down(share, granule));
}

/// Returns the size of a new segment of the adaptive pool. It is about as large as the largest
/// request so far, and grows with the memory held. Programs repeat their sizes, so the segment
/// holds a whole number of blocks of this request's size. More blocks are added while rounding up
/// to a granule would waste over 1/32 of the segment.
constexpr size_t adaptive_segment_size(size_t request, size_t largest_so_far,
                                       const Pressure& device) {
  const size_t share = std::min(std::max(32 * MiB, device.held / 16), device.capacity / 64);
  const size_t wanted = std::max(share, largest_so_far);
  const size_t slice = round_up(request, large_alignment);
  size_t size = std::max(slice, wanted / slice * slice);
  while (round_up(size, granule) - size > size / 32 &&
         size + slice <= 2 * std::max(wanted, 8 * MiB)) {
    size += slice;
  }
  return round_up(size, granule);
}

/// Returns the size of the largest idle exclusive segment that may be reused for a request. The
/// rest of that segment is wasted while the block lives.
constexpr size_t largest_exclusive_segment(size_t request, const Pressure& device) {
  if (device.quoted) return footprint(request);
  const size_t padding = std::min(crowded(device) ? request / 16 : request / 8, 1 * GiB);
  return std::max(footprint(request), request + padding);
}

/// Returns the size of the largest freed block that a stream may reuse for a request while the
/// block's earlier work is still queued in that stream.
constexpr size_t largest_reused_in_stream(size_t request) {
  const size_t size = footprint(request);
  return size + std::min(size, 1 * GiB);
}

/// Returns the size of a new block for a stream whose freed block of `outgrown` bytes was too small
/// for the request. The size doubles, so that a temporary buffer that keeps growing leaves only a
/// few blocks behind.
constexpr size_t block_after_outgrowing(size_t request, size_t outgrown) {
  const size_t most = request <= largest_small ? largest_small : largest_reused_in_stream(request);
  return std::max(request, std::min(2 * outgrown, most));
}

/// Returns how much the mapped pool maps beyond a request, so that the next few requests need no
/// driver call.
constexpr size_t mapped_ahead(size_t request, const Pressure& device) {
  if (request <= largest_small) return 2 * granule;
  return std::min(std::max(32 * MiB, device.held / 32), device.capacity / 64);
}

/// Returns the size of the mapped pool's segments. A segment can be unmapped only whole, so small
/// segments let more of a gap go back to the driver, but they take more driver calls to map.
constexpr size_t mapped_segment_size(size_t request, const Pressure& device) {
  return std::max(granule, round_down(std::min(request, device.capacity / 2048), granule));
}

/// Returns the size of the address range that the mapped pool reserves. It is twice the device's
/// size, because addresses cost nothing and the gaps between live blocks can't be compacted.
constexpr size_t range_size(size_t device_bytes) {
  return round_up(2 * device_bytes, granule) + granule;
}

/// Returns how much the pools may hold, under an automatic release threshold, before they release
/// idle segments. Segments that were once in use together are likely to be needed again, and
/// keeping them sets no new peak.
constexpr size_t reserve_budget(size_t peak_live, size_t peak_in_busy_segments) {
  return std::max(peak_live + peak_live / 20 + 64 * MiB, peak_in_busy_segments);
}

/// Returns the default headroom: the device memory that is left free for modules and kernels' local
/// memory, which can't spill.
constexpr size_t automatic_headroom(size_t device_bytes, bool spilling) {
  return spilling ? std::min(1 * GiB, device_bytes / 20) : std::min(512 * MiB, device_bytes / 100);
}

/// Returns how much of the device should remain free or movable after a large request, for modules
/// that load later. Lazily loaded modules need about the same on any card, and llama.cpp itself
/// leaves 1 GiB when it fits a model to a card. A card below 8 GiB keeps an eighth of its memory.
constexpr size_t room_for_modules(size_t device_bytes) {
  return std::min(1 * GiB, device_bytes / 8);
}

/// Returns by how much evictable segments may take a process beyond its device's capacity. Small
/// evictable blocks can't share the driver's granules with plain ones, and this makes up for the
/// memory lost that way.
constexpr size_t most_overcommitted(size_t device_bytes) {
  return std::max(4 * granule, automatic_headroom(device_bytes, true));
}

/// Whether a caller with its own cache, such as PyTorch, should be refused before its request
/// spills. `mark` is how much was spilled when the caller last emptied its cache and still had to
/// spill. Emptying the cache at every request would be slow, so the next refusal waits until
/// another 5% of the capacity has spilled.
constexpr bool refusal_is_due(size_t spilled, std::optional<size_t> mark, const Pressure& device) {
  return !mark || (spilled > *mark && spilled - *mark >= device.capacity / 20);
}

/// Returns for how many sweeps no spilled memory is moved back to the device, after memory that was
/// moved back has had to leave again `times` times. The exponential back-off prevents thrashing.
constexpr unsigned sweeps_before_promoting(unsigned times) {
  return times <= 1 ? 0 : 1U << std::min(times - 1, 6U);
}

/// Returns how many bytes at the start of a spilled request's segment should lie on the device,
/// which has `room` bytes left.
constexpr size_t device_share(size_t request, size_t room) {
  if (request <= largest_small) return 0;
  return std::min(footprint(request), round_down(room, granule));
}

}  // namespace spillway::sizing
