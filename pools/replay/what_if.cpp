#include "pools/replay/what_if.h"

#include "pools/device_allocator.h"

namespace spillway {
namespace {

/// A device that only counts bytes. Like the driver, it packs small allocations into granules.
/// Unlike the driver, it leaves no gaps between them.
class ModelDevice final : public DriverContext {
 public:
  explicit ModelDevice(size_t capacity) : capacity_(capacity) {}

  Status acquire(GrowthPlan& plan) {
    const size_t on_host = plan.granules != nullptr ? plan.granules->host_bytes() : 0;
    for (Extent& extent : plan.extents) {
      extent.size = sizing::footprint(extent.size);
      if (extent.base == 0) extent.base = new_addresses(extent.size);
    }
    const size_t after = used + plan.bytes() - on_host;
    if (round_up(after, sizing::granule) > capacity_) return Status::out_of_memory;
    used = after;
    figures.peak_held = std::max(figures.peak_held, round_up(used, sizing::granule));
    figures.driver_allocs += plan.extents.size();
    return Status::ok;
  }

  Address new_addresses(size_t bytes) {
    return std::exchange(next_, next_ + round_up(bytes, sizing::granule));
  }

  std::uint64_t lifetime() const noexcept override { return 0; }
  Status wait() override { return Status::ok; }
  Status probe_alloc_allowed() override { return Status::ok; }

  std::unique_ptr<Fence> fence(std::uint64_t /*lifetime*/) noexcept override {
    return std::unique_ptr<Fence>(new (std::nothrow) PassedFence);
  }

  Status free_bytes(size_t& bytes, std::optional<std::uint64_t> /*lifetime*/) override {
    bytes = capacity_ - round_up(used, sizing::granule);
    return Status::ok;
  }

  size_t used = 0;
  WhatIf figures{.fits = true};

 private:
  size_t capacity_;
  Address next_ = sizing::granule;
};

struct ModelBackend final : Backend {
  ModelBackend(ModelDevice& device, BackendTraits traits) : Backend(traits), device(device) {}

  Status acquire(GrowthPlan& plan) override { return device.acquire(plan); }
  void release(const Extent& extent) noexcept override { device.used -= extent.size; }
  Status reserve_addresses(size_t bytes, Extent& range) override {
    range = {.base = device.new_addresses(bytes), .size = bytes};
    return Status::ok;
  }

  ModelDevice& device;
};

/// Always serves evictable memory, and serves a spill only if `spills` is set. Any attempt to spill
/// clears `WhatIf::fits`.
struct ModelSpillBackend final : SpillBackend {
  ModelSpillBackend(ModelDevice& device, bool spills) : device(device), spills(spills) {}

  Status acquire(GrowthPlan& plan) override {
    device.figures.fits &= plan.evictable;
    const Status status = plan.evictable || spills ? device.acquire(plan) : Status::out_of_memory;
    if (status == Status::ok) segments[plan.extents.front().base] = plan.granules;
    return status;
  }
  void release(const Extent& extent) noexcept override {
    device.used -= extent.size - segments.extract(extent.base).mapped()->host_bytes();
  }
  bool may_spill() const noexcept override { return true; }
  bool can_move() const noexcept override { return false; }
  bool finish_prefetches() noexcept override { return true; }
  bool start_move(const Transfer& /*transfer*/) noexcept override { return false; }

  ModelDevice& device;
  bool spills;
  std::map<Address, std::shared_ptr<const GranuleMap>> segments;
};

}  // namespace

WhatIf what_if(std::span<const Step> steps, const AllocatorOptions& options, bool may_spill) {
  ModelDevice device(options.device_bytes);
  ModelBackend plain(device, plain_traits);
  ModelBackend virtual_memory(device, virtual_memory_traits);
  ModelSpillBackend spill(device, may_spill);
  DeviceAllocator allocator(options);
  Heap& heap = allocator.add_heap({device, plain, spill, &virtual_memory});
  Account& account = allocator.open_account(1, 1, {});
  std::vector<Address> slots;
  for (const auto& [slot, bytes] : steps) {
    if (slot >= slots.size()) slots.resize(slot + 1);
    if (bytes == 0) {
      allocator.free(slots[slot]);
      continue;
    }
    slots[slot] = allocator.allocate_cached(heap, account, bytes);
    if (slots[slot] == 0) slots[slot] = allocator.allocate_slowly({heap, account, bytes}).address;
    if (slots[slot] == 0 || !(device.figures.fits || may_spill)) return {};
  }
  device.figures.peak_spilled = allocator.totals().bytes_spilled.peak;
  return device.figures;
}

}  // namespace spillway
