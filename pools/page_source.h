// What the pools need from whoever owns the memory. No pool lock is held during these calls,
// except where one says so.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "pools/sizes.h"

namespace spillway {

/// Any other value is a source's own error, and reaches the caller unchanged.
enum class Status : int {
  ok = 0,
  out_of_memory = 2,
  cannot_wait = -1,    ///< See `PageSource::wait`.
  no_such_block = -2,  ///< The address is in one of the pools' pages, and starts no live block.
  not_ours = -3        ///< The address is in none of them.
};

/// A range of memory that a source has handed out.
struct Extent {
  Address base = 0;
  size_t size = 0;
  size_t host_bytes = 0;       ///< How much of it, at its end, lies on the host.
  std::uint64_t lifetime = 0;  ///< The source's own mark; see `PageSource::still_owns`.
  std::uint8_t tier = 0;       ///< A spill source's own mark, for the kind of memory.

  Address end() const { return base + size; }
  size_t device_bytes() const { return size - host_bytes; }
};

/// A place in queued work.
class Fence {
 public:
  virtual ~Fence() = default;

  /// Both say whether the work before it has ended. Only `wait` waits for that.
  virtual bool passed() noexcept = 0;
  virtual bool wait() noexcept = 0;

  /// Has the source take back a device page once that work has ended. False if it won't.
  virtual bool release_behind(const Extent& /*extent*/) noexcept { return false; }
};

/// Device memory for one context.
class PageSource {
 public:
  virtual ~PageSource() = default;

  /// The extent's size is the footprint of `bytes`.
  virtual Status acquire(size_t bytes, Extent& extent) = 0;

  /// Waits for the device, so it is only for when the program waits anyway or the device is short.
  virtual void release(const Extent& extent) noexcept = 0;

  /// Waits for all queued work that could touch this context's memory. Gives `cannot_wait`, and
  /// does nothing, at a time when such a wait would do harm.
  virtual Status wait() = 0;

  /// For such a time: allocates and frees a trifle, so that the source itself judges whether the
  /// program may. It waits as far as a free does then, which vouches for no other memory.
  virtual Status rehearse() = 0;

  /// Marks the end of the work that `wait` would wait for, and doesn't wait. Null if that can't be
  /// done now, or if the context has ended since `page` was made.
  virtual std::unique_ptr<Fence> fence(const Extent& page) noexcept = 0;

  /// Whether a fence shows that there is no such work. Even then a new one takes a moment to pass.
  bool is_quiet(const Extent& page) noexcept {
    const std::unique_ptr<Fence> mark = fence(page);
    if (mark == nullptr) return false;
    const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
    for (bool late = false; !mark->passed(); late = std::chrono::steady_clock::now() > end) {
      if (late) return false;
    }
    return true;
  }

  virtual Status free_bytes(size_t& bytes) = 0;

  /// The same outside the context's own calls. Fails if it has ended since `page` was made.
  virtual Status free_bytes_beside(const Extent& /*page*/, size_t& bytes) {
    return free_bytes(bytes);
  }

  /// False if the context has ended since the extent was made. Called under the pool lock.
  virtual bool still_owns(const Extent& extent) const noexcept = 0;
};

/// Memory for one context that lies on the host, wholly or in part.
class SpillSource {
 public:
  virtual ~SpillSource() = default;

  /// False once it is known that nothing can spill. Never waits.
  virtual bool may_spill() const noexcept = 0;

  /// Places `bytes`, at most the first `device_bytes` of them on the device, or says why not.
  virtual bool place(size_t bytes, size_t device_bytes, Extent& extent, std::string& why_not) = 0;

  /// Places all of `bytes` on the device, in memory that the driver evicts if it needs the room.
  /// Never waits for the program's work. False if there is no such memory.
  virtual bool place_evictable(size_t /*bytes*/, Extent& /*extent*/) { return false; }

  /// Waits until what was sent to the device has arrived, and says whether that is known.
  virtual bool finish_prefetches() noexcept { return false; }

  /// Also takes the extents of a context that has ended, since some memory outlives it.
  virtual void remove(const Extent& extent) noexcept = 0;

  /// Whether what has been placed can move. Called under the pool lock.
  virtual bool can_move() const noexcept { return false; }

  /// Moves the border between an extent's two parts. Memory that leaves the device has left when
  /// this returns. False if nothing moved, as when the extent has just been removed.
  virtual bool move(const Extent& /*extent*/, size_t /*host_bytes*/) noexcept { return false; }
};

/// Virtual memory for one context. When that ends, the source takes everything back by itself.
class GranuleSource {
 public:
  virtual ~GranuleSource() = default;

  /// Addresses, with no memory behind them.
  virtual Status reserve(size_t bytes, Extent& range) = 0;

  /// All of them or none. They are in order, in one range, and have its lifetime.
  virtual Status map(std::span<const Extent> granules) = 0;

  /// May wait for the device, but vouches for nothing.
  virtual void unmap(const Extent& granule) noexcept = 0;
};

/// One context's way to a pool of the source's own, which its device's contexts share. That pool
/// keeps what is put back. When the context ends, the source puts back all that it has drawn.
class Reservoir {
 public:
  virtual ~Reservoir() = default;

  /// Out of memory too if the pool would grow to hold more than `most_held`.
  virtual Status draw(size_t bytes, size_t most_held, Extent& extent) = 0;

  /// For memory that no work can use any more. Never waits.
  virtual void put_back(const Extent& extent) noexcept = 0;

  /// May wait for the device. How far it gets depends on where the live blocks lie.
  virtual void trim_to(size_t bytes) noexcept = 0;

  /// Whether a trim would find no work to wait for. False once the context has ended.
  virtual bool is_quiet() noexcept = 0;

  /// What the pool held after the last of these calls or `refresh`. Called under the pool lock.
  virtual size_t held() const noexcept = 0;
  virtual void refresh() noexcept = 0;
};

/// All that one context's memory comes from. Only the value of SPILLWAY_POOL that uses one of the
/// last two needs it.
struct Sources {
  PageSource& pages;
  SpillSource& spills;
  GranuleSource* granules = nullptr;
  Reservoir* reservoir = nullptr;
};

}  // namespace spillway
