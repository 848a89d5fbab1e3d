// The sizing rules, as pure functions. docs/pools.md gives the reason for each.
#pragma once

#include <algorithm>
#include <optional>

#include "pools/block.h"
#include "pools/sizes.h"

namespace spillway::sizing {

inline constexpr size_t small_alignment = 512;
inline constexpr size_t large_alignment = 64 * KiB;  // GPUDirect needs it
inline constexpr size_t largest_small = 1 * MiB;
inline constexpr size_t granule = 2 * MiB;  // the unit in which the driver takes device memory

/// More than any machine can address, and small enough that no rule here overflows.
inline constexpr size_t largest_request = size_t{1} << 48;

/// How many frees an answer about free memory outlasts on a device that is under half full.
inline constexpr unsigned frees_that_end_a_quote = 1024;

/// What the rules know about a device.
struct Pressure {
  size_t capacity = 0;   ///< The most that this process could hold.
  size_t peak_held = 0;  ///< The most that it has held.
  bool quoted = false;   ///< The program has been told what is free, and may ask for all of it.
};

/// What a request costs the device when it has a driver allocation to itself.
constexpr size_t footprint(size_t request) {
  return round_up(request, request <= largest_small ? small_alignment : granule);
}

constexpr bool crowded(const Pressure& device) {
  return device.peak_held * 5 > device.capacity * 3;
}

/// Slices strand the space around them, so large blocks stay out where that could cause a spill.
constexpr PoolKind route(size_t request, const Pressure& device) {
  if (request <= largest_small) return PoolKind::small;
  if (device.quoted) return PoolKind::exclusive;
  if (request > 8 * MiB && (request > device.capacity / 64 || crowded(device))) {
    return PoolKind::exclusive;
  }
  return PoolKind::adaptive;
}

/// Pages fit the largest request so far, and are large enough for several of the smaller ones.
constexpr size_t adaptive_page_size(size_t request, size_t size_so_far, const Pressure& device) {
  if (request <= size_so_far) return size_so_far;
  return round_up(std::max(request, std::min(32 * MiB, device.capacity / 64)), granule);
}

/// The largest cached exclusive page that may serve a request.
constexpr size_t largest_exclusive_page(size_t request, const Pressure& device) {
  return device.quoted ? footprint(request) : std::max(footprint(request), request + request / 8);
}

/// Idle pages go back while more than this is reserved.
constexpr size_t reserve_budget(size_t peak_live) { return peak_live + peak_live / 10 + 64 * MiB; }

constexpr size_t automatic_headroom(size_t device_bytes, bool spilling) {
  return spilling ? std::min(1 * GiB, device_bytes / 20) : std::min(512 * MiB, device_bytes / 100);
}

/// Whether a caller with a cache of its own should be refused before it spills. `mark` is what was
/// spilled once it had last emptied that cache in vain, which it must not do at every request.
constexpr bool refusal_is_due(size_t spilled, std::optional<size_t> mark, const Pressure& device) {
  return !mark || (spilled > *mark && spilled - *mark >= device.capacity / 20);
}

/// How much of a spilled request's page, from its start, should prefer the device.
constexpr size_t device_share(size_t request, size_t room) {
  if (request <= largest_small) return 0;
  return std::min(footprint(request), round_down(room, granule));
}

}  // namespace spillway::sizing
