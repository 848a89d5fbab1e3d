// A backend of each kind, on a fake device.
#pragma once

#include "pools/core/options.h"
#include "tests/unit/fake_device.h"

namespace spillway::test {

struct FakePlain final : Backend {
  explicit FakePlain(FakeDevice& device) : Backend(plain_traits), device(device) {}

  Status acquire(GrowthPlan& plan) override { return device.allocate(plan.extents.front()); }
  void release(const Extent& extent) noexcept override { device.free(extent); }

  FakeDevice& device;
};

struct FakeVirtualMemory final : Backend {
  explicit FakeVirtualMemory(FakeDevice& device) : Backend(virtual_memory_traits), device(device) {}

  Status reserve_addresses(size_t bytes, Extent& range) override {
    const std::lock_guard locked(device.mutex);
    range = {.base = device.next_base, .size = bytes, .lifetime = device.lifetime()};
    device.next_base += bytes;
    ++device.ranges;
    return Status::ok;
  }

  Status acquire(GrowthPlan& plan) override {
    if (device.while_mapping) device.while_mapping();
    const std::lock_guard locked(device.mutex);
    std::map<Address, Extent> made;
    for (const Extent& extent : plan.extents) {
      const auto above = device.extents.lower_bound(extent.end());
      if (above != device.extents.begin() && std::prev(above)->second.end() > extent.base) {
        return Status{1};
      }
      made[extent.base] = extent;
    }
    if (const Status status = device.check(plan.bytes()); status != Status::ok) return status;
    device.extents.merge(made);
    device.charge(plan.bytes());
    device.acquired += plan.extents.size();
    return Status::ok;
  }

  void release(const Extent& extent) noexcept override {
    if (device.while_unmapping) std::exchange(device.while_unmapping, {})();
    device.free(extent);
  }

  FakeDevice& device;
};

/// It holds whole chunks. A quarter of a granule is stranded for each large live block.
struct FakeDriverPool final : Backend, BackendCache {
  explicit FakeDriverPool(FakeDevice& device)
      : Backend({.has_own_cache = true, .most_extra = sizing::driver_pool_step}), device(device) {}

  BackendCache* cache() noexcept override { return this; }

  Status acquire(GrowthPlan& plan) override {
    const std::lock_guard locked(device.mutex);
    Extent& extent = plan.extents.front();
    const size_t needed = device.in_pool_blocks + cost_of(extent.size);
    const size_t growth = saturating_sub(round_up(needed, device.chunk), held());
    if (const Status status = device.check(growth); status != Status::ok) return status;
    if (held() + growth > plan.most_held) return Status::out_of_memory;
    extent = device.extents[next] = {next, extent.size, device.lifetime()};
    next += round_up(extent.size, sizing::granule);
    device.in_pool_blocks = needed;
    device.pool_size += growth;
    device.charge(growth);
    return Status::ok;
  }

  void release(const Extent& extent) noexcept override {
    if (!device.still_owns(extent)) return;
    const std::lock_guard locked(device.mutex);
    device.bad_releases += 1 - device.extents.erase(extent.base);
    device.in_pool_blocks -= cost_of(extent.size);
  }

  void trim_to(size_t bytes) noexcept override {
    const std::lock_guard locked(device.mutex);
    const size_t kept = round_up(std::max(bytes, device.in_pool_blocks), device.chunk);
    const size_t gone = saturating_sub(held(), kept);
    device.pool_size -= gone;
    device.used -= gone;
    ++device.trims;
  }

  bool is_idle() noexcept override { return device.is_idle(device.lifetime()); }
  size_t held() const noexcept override { return device.pool_size; }
  void refresh() noexcept override {}

  static size_t cost_of(size_t bytes) {
    return std::min(bytes + sizing::granule / 4, sizing::footprint(bytes));
  }

  FakeDevice& device;
  Address next = FakeDevice::first_in_pool;
};

/// It has no evictable memory.
struct FakeSpill final : SpillBackend {
  explicit FakeSpill(FakeDevice& device) : device(device) {}

  bool may_spill() const noexcept override { return device.host_capacity > 0; }
  bool can_move() const noexcept override { return device.spills_move; }
  bool finish_prefetches() noexcept override { return false; }

  Status acquire(GrowthPlan& plan) override {
    const std::lock_guard locked(device.mutex);
    Extent& extent = plan.extents.front();
    if (plan.evictable) return Status::out_of_memory;
    const size_t host_bytes = plan.granules->host_bytes();
    if (!may_spill() || host_bytes > device.host_capacity - device.on_host) {
      plan.why_not = "the host is full";
      return Status::out_of_memory;
    }
    std::vector<bool> on_host((extent.size - host_bytes) / sizing::granule);
    on_host.resize(extent.size / sizing::granule, true);
    decltype(device.spills) entry{{device.next_base, std::move(on_host)}};
    extent = device.make(extent.size);
    device.spills.merge(entry);
    device.on_host += host_bytes;
    device.promised += extent.size - host_bytes;
    return Status::ok;
  }

  void release(const Extent& extent) noexcept override {
    const std::lock_guard locked(device.mutex);
    const auto entry = device.spills.extract(extent.base);
    device.bad_releases += entry ? 0 : 1;
    if (!entry) return;
    const size_t host_bytes = std::ranges::count(entry.mapped(), true) * sizing::granule;
    device.extents.erase(extent.base);
    device.on_host -= host_bytes;
    device.promised -= extent.size - host_bytes;
  }

  bool start_move(const Transfer& transfer) noexcept override {
    if (device.while_moving) std::exchange(device.while_moving, {})();
    const std::lock_guard locked(device.mutex);
    if (device.moves_to_fail > 0) {
      --device.moves_to_fail;
      return false;
    }
    const size_t more = transfer.to_host ? transfer.run.bytes : -transfer.run.bytes;
    const auto placed = device.spills.find(transfer.segment.base);
    if (placed == device.spills.end() || device.on_host + more > device.host_capacity) return false;
    for (size_t at = transfer.run.first(); at < transfer.run.end(); ++at) {
      placed->second[at] = transfer.to_host;
    }
    device.on_host += more;
    device.promised -= more;
    ++device.moves;
    return true;
  }

  std::unique_ptr<Fence> fence_moves() noexcept override {
    if (device.moves_have_arrived == nullptr) return nullptr;
    return std::unique_ptr<Fence>(new (std::nothrow) FakeFence(device, device.moves_have_arrived));
  }

  FakeDevice& device;
};

/// A fake device with all its backends.
struct FakeDriver {
  explicit FakeDriver(size_t capacity) : device(capacity) {}

  Backends backends(Pooling pooling = Pooling::adaptive) {
    return {device, plain, spill, &virtual_memory,
            pooling == Pooling::async ? &driver_pool : nullptr};
  }

  Backends for_stand_ins(Placement placement) {
    return {device, plain, spill, nullptr, nullptr, placement == Placement::use ? &plain : nullptr};
  }

  FakeDevice device;
  FakePlain plain{device};
  FakeSpill spill{device};
  FakeVirtualMemory virtual_memory{device};
  FakeDriverPool driver_pool{device};
};

}  // namespace spillway::test
