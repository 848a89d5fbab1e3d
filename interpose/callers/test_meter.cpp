#include "interpose/callers/test_meter.h"

#include <utility>

namespace spillway {

TestMeter& TestMeter::create() {
  static auto* const meter = new TestMeter;
  in_use_ = meter;
  return *meter;
}

void TestMeter::restart(size_t bytes_spilled) {
  const LockGuard locked(lock_);
  is_paused_ = false;
  blocks_.clear();
  sites_.clear();
  bytes_ = {};
  bytes_spilled_by_others_ = bytes_spilled;
  most_spilled_ = 0;
}

void TestMeter::set_paused(bool is_paused, size_t bytes_spilled) {
  const LockGuard locked(lock_);
  if (std::exchange(is_paused_, is_paused) == is_paused) return;
  if (is_paused) {
    bytes_spilled_at_pause_ = bytes_spilled;
  } else {
    bytes_spilled_by_others_ += saturating_sub(bytes_spilled, bytes_spilled_at_pause_);
  }
}

TestMeter::Site& TestMeter::caught_up(Site& site) const noexcept {
  if (std::exchange(site.peaks_seen, peaks_) != peaks_) site.bytes_at_peak = site.bytes_live;
  return site;
}

void TestMeter::allocated(Address address, size_t bytes, SiteId site) {
  const LockGuard locked(lock_);
  if (is_paused_) return;
  Site& figures = caught_up(sites_[site]);
  if (!blocks_.try_emplace(address, Block{bytes, site}).second) return;
  figures.bytes_live += bytes;
  if (bytes_.now + bytes > bytes_.peak) ++peaks_;
  bytes_.add(bytes);
}

void TestMeter::freed(Address address) {
  const LockGuard locked(lock_);
  const auto found = blocks_.find(address);
  if (found == blocks_.end()) return;
  const auto [bytes, site] = found->second;
  caught_up(sites_.find(site)->second).bytes_live -= bytes;
  bytes_.subtract(bytes);
  blocks_.erase(found);
}

void TestMeter::note_spilled(size_t bytes_spilled) {
  const LockGuard locked(lock_);
  if (is_paused_) return;
  most_spilled_ = std::max(most_spilled_, saturating_sub(bytes_spilled, bytes_spilled_by_others_));
}

TestMeter::Reading TestMeter::read() {
  const LockGuard locked(lock_);
  for (auto& [id, site] : sites_) caught_up(site);
  Reading reading{.sites = sites_, .bytes_spilled = most_spilled_};
  for (const auto& [address, block] : blocks_)
    reading.live_blocks.emplace_back(address, block.site);
  return reading;
}

}  // namespace spillway
