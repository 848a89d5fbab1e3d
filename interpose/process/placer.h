// Works the log of uses into the heat map, and has each device make the moves that follow from it.
#pragma once

#include <chrono>

#include "pools/device_allocator.h"
#include "pools/heat/use_log.h"
#include "pools/residency/plan_by_use.h"

namespace spillway {

class Placer {
 public:
  static constexpr std::chrono::milliseconds between_rounds{100};

  /// Brings the heat map up to date.
  void catch_up();

  /// One round for a device under SPILLWAY_PLACEMENT=use.
  void place(int device, DeviceAllocator& allocator, size_t device_bytes,
             ShouldContinue should_continue);

  /// See `UseSink::demote`.
  size_t demote(int device, DeviceAllocator& allocator, size_t bytes);

  /// It calls no driver function, and waits for none.
  std::optional<Traffic> traffic(int device);

  UseLog log;

 private:
  using Clock = std::chrono::steady_clock;

  void read_log() REQUIRES(map_mutex_);
  void apply(const UseEvent& event, std::span<const Address> pointers) REQUIRES(map_mutex_);
  size_t move(int device, DeviceAllocator& allocator, Room room, size_t most_swapped,
              ShouldContinue should_continue);

  Mutex moving_;  ///< Held from a choice of moves until they are made.
  std::map<int, Clock::time_point> next_look_at_others_;  ///< By device. Only `place` uses it.

  Mutex map_mutex_;
  HeatMap map_ GUARDED_BY(map_mutex_);
  UseBatch batch_ GUARDED_BY(map_mutex_);
  Clock::time_point pace_start_ GUARDED_BY(map_mutex_);
  HeatMap::Time launches_at_pace_start_ GUARDED_BY(map_mutex_) = 0;
};

/// One device's side of the placer.
class DeviceUses final : public UseSink {
 public:
  DeviceUses(Placer& placer, int device, DeviceAllocator& allocator)
      : placer_(placer), device_(device), allocator_(allocator) {}

  void added(const Region& region) noexcept override {
    placer_.log.add({UseEvent::Kind::added, region.kind, region.site, device_, region.base,
                     region.size, region.host_bytes, region.serial});
  }
  void removed(Address base, std::uint64_t serial) noexcept override {
    placer_.log.add({.kind = UseEvent::Kind::removed, .address = base, .serial = serial});
  }
  void moved(Address base, size_t host_bytes) noexcept override {
    placer_.log.add({.kind = UseEvent::Kind::moved, .address = base, .host_bytes = host_bytes});
  }
  void watch(bool is_wanted) noexcept override {
    const int watched = UseLog::watched_devices += is_wanted ? 1 : -1;
    if (is_wanted && watched == 1) placer_.log.forget_tensors();  // Some went unlogged meanwhile.
  }
  size_t demote(size_t bytes) override { return placer_.demote(device_, allocator_, bytes); }

  void place(size_t device_bytes, ShouldContinue should_continue) {
    placer_.place(device_, allocator_, device_bytes, should_continue);
  }
  std::optional<Traffic> traffic() { return placer_.traffic(device_); }

 private:
  Placer& placer_;
  int device_;
  DeviceAllocator& allocator_;
};

}  // namespace spillway
