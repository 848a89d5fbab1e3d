// How much of one device is free, held and promised.
//
// The driver's free figure isn't enough. The part of a spilled page that prefers the device shows
// there only once it has arrived, so by that figure the same bytes could be promised twice.
#pragma once

#include <algorithm>

#include "pools/block.h"
#include "pools/sizing.h"
#include "pools/usage.h"

namespace spillway {

class Ledger {
 public:
  Ledger(size_t total, size_t limit) : total_(total), limit_(limit) {}

  /// Takes in the driver's free figure. Promised bytes may have arrived or not, which only
  /// brackets what others use, so the estimate moves no further than it must.
  void observe(size_t driver_free, bool promises_have_arrived = false) noexcept {
    const size_t used = left_after(total_, driver_free);
    // On a full device some may have been evicted since.
    const size_t unseen = promises_have_arrived && driver_free >= sizing::granule ? 0 : promised_;
    outside_ = std::clamp(outside_, left_after(used, reserved_.now),
                          left_after(used, reserved_.now - unseen));
  }

  /// A page that comes or goes is empty on one side.
  void change(PoolKind kind, const Extent& before, const Extent& after) noexcept {
    reserved_.replace(before.device_bytes(), after.device_bytes());
    spilled_.replace(before.host_bytes, after.host_bytes);
    if (kind != PoolKind::persistent && kind != PoolKind::dedicated) {
      shaping_.replace(before.device_bytes(), after.device_bytes());
    }
    if (kind == PoolKind::spill) promised_ += after.device_bytes() - before.device_bytes();
  }

  /// What the driver holds around packed pages is among the bytes outside the pools, and changes as
  /// those pages come and go.
  void set_slack(size_t bytes) noexcept {
    outside_ = std::min(total_, left_after(outside_ + bytes, slack_));
    slack_ = bytes;
  }

  /// Native blocks are among the bytes outside the pools. Until the next `observe`, they are taken
  /// to cost the device just their size.
  void add(const NativeBlock& block) noexcept {
    if (!block.on_device) return;
    native_ += block.bytes;
    outside_ += std::min(block.bytes, free());
  }

  void remove(const NativeBlock& block) noexcept {
    if (!block.on_device) return;
    native_ -= block.bytes;
    outside_ = left_after(outside_, block.bytes);
  }

  /// What more the process may hold within its limit, with `headroom` left free, if it first gave
  /// back `returned` bytes.
  size_t room(size_t headroom, size_t returned = 0) const noexcept {
    const size_t ceiling = std::min(limit_, left_after(left_after(total_, outside_), headroom));
    return left_after(ceiling, reserved_.now - returned);
  }

  /// Whether to ask the driver for `bytes`, which take `cost` from the device's free memory. With
  /// no headroom or promise to guard, it knows best.
  bool admits(size_t bytes, size_t cost, size_t headroom) const noexcept {
    if (bytes > left_after(limit_, reserved_.now)) return false;
    return (headroom == 0 && promised_ == 0) || cost <= left_after(free(), headroom);
  }

  sizing::Pressure pressure(bool quoted) const noexcept {
    return {capacity(), shaping_.now, shaping_.peak + reserved_.now - shaping_.now, quoted};
  }

  size_t total() const noexcept { return total_; }
  size_t limit() const noexcept { return limit_; }
  size_t promised() const noexcept { return promised_; }
  size_t outside() const noexcept { return outside_; }
  size_t slack() const noexcept { return std::min(slack_, outside_); }
  size_t native() const noexcept { return std::min(native_, outside_); }
  size_t capacity() const noexcept { return std::min(limit_, total_ - outside_); }
  size_t free() const noexcept { return left_after(total_ - outside_, reserved_.now); }
  const Gauge& reserved() const noexcept { return reserved_; }
  const Gauge& spilled() const noexcept { return spilled_; }

 private:
  size_t total_;
  size_t limit_;
  size_t outside_ = 0;  ///< Used by other processes, and by calls that no pool serves.
  size_t native_ = 0;
  size_t slack_ = 0;
  Gauge reserved_;       ///< Includes the promised bytes.
  Gauge shaping_;        ///< Without persistent and dedicated pages.
  size_t promised_ = 0;  ///< The parts of spilled pages that prefer the device.
  Gauge spilled_;
};

}  // namespace spillway
