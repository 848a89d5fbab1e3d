// A device for the pools' tests: addresses without bytes, a capacity, and refusals on demand.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "pools/allocator.h"

namespace spillway::test {

/// Passes when the test says so, or when it is waited for.
class FakeFence final : public Fence {
 public:
  FakeFence(PageSource& device, std::shared_ptr<bool> passed)
      : device_(device), passed_(std::move(passed)) {}

  bool passed() noexcept override { return *passed_; }
  bool wait() noexcept override { return *passed_ = true; }
  bool release_behind(const Extent& extent) noexcept override {
    device_.release(extent);
    return true;
  }

 private:
  PageSource& device_;
  std::shared_ptr<bool> passed_;
};

class FakeDevice final : public PageSource,
                         public SpillSource,
                         public GranuleSource,
                         public Reservoir {
 public:
  explicit FakeDevice(size_t capacity) : capacity(capacity) {}

  Status acquire(size_t bytes, Extent& extent) override {
    const std::lock_guard locked(mutex_);
    const size_t size = sizing::footprint(bytes);
    const Address gap = packs && size < sizing::granule ? gap_for(size) : 0;
    const size_t cost = !packs ? size : gap != 0 ? 0 : round_up(size, sizing::granule);
    if (const Status status = check(cost); status != Status::ok) return status;
    extent = gap != 0 ? extents[gap] = {gap, size, 0, lifetime} : make(size, 0);
    slack += cost - size;
    charge(size);
    ++acquired;
    return Status::ok;
  }

  Status reserve(size_t bytes, Extent& range) override {
    const std::lock_guard locked(mutex_);
    range = {.base = next_base_, .size = bytes, .lifetime = lifetime};
    next_base_ += bytes;
    ++ranges;
    return Status::ok;
  }

  Status map(std::span<const Extent> granules) override {
    if (while_mapping) while_mapping();
    const std::lock_guard locked(mutex_);
    size_t bytes = 0;
    std::map<Address, Extent> made;
    for (const Extent& granule : granules) {
      const auto above = extents.lower_bound(granule.end());
      if (above != extents.begin() && std::prev(above)->second.end() > granule.base)
        return Status{1};
      bytes += (made[granule.base] = granule).size;
    }
    if (const Status status = check(bytes); status != Status::ok) return status;
    extents.merge(made);
    charge(bytes);
    acquired += granules.size();
    return Status::ok;
  }

  void unmap(const Extent& granule) noexcept override {
    if (while_unmapping) std::exchange(while_unmapping, {})();
    release(granule);
  }

  /// The reservoir holds whole chunks. A quarter of a granule is stuck for each large live block.
  Status draw(size_t bytes, size_t most_held, Extent& extent) override {
    const std::lock_guard locked(mutex_);
    const size_t needed = drawn_ + cost_of_drawing(bytes);
    const size_t growth = left_after(round_up(needed, chunk), held_);
    if (const Status status = check(growth); status != Status::ok) return status;
    if (held_ + growth > most_held) return Status::out_of_memory;
    extent = extents[next_drawn_] = {next_drawn_, bytes, 0, lifetime};
    next_drawn_ += round_up(bytes, sizing::granule);
    drawn_ = needed;
    held_ += growth;
    charge(growth);
    return Status::ok;
  }

  void put_back(const Extent& extent) noexcept override {
    const std::lock_guard locked(mutex_);
    bad_releases += 1 - extents.erase(extent.base);
    drawn_ -= cost_of_drawing(extent.size);
  }

  void trim_to(size_t bytes) noexcept override {
    const std::lock_guard locked(mutex_);
    const size_t gone = left_after(held_, round_up(std::max(bytes, drawn_), chunk));
    held_ -= gone;
    used -= gone;
    ++trims;
  }

  bool is_quiet() noexcept override { return PageSource::is_quiet({.lifetime = lifetime}); }
  size_t held() const noexcept override { return held_; }
  void refresh() noexcept override {}

  /// As a driver does, it takes back all but the spilled pages.
  void end_context() {
    ++lifetime;
    std::erase_if(extents, [&](const auto& entry) { return !spills_.contains(entry.first); });
    used = slack = drawn_ = held_ = 0;
  }

  void release(const Extent& extent) noexcept override {
    const std::lock_guard locked(mutex_);
    bad_releases += 1 - extents.erase(extent.base);
    used -= extent.size;
    if (!packs || extent.size >= sizing::granule) return;
    const Address granule = round_down(extent.base, sizing::granule);
    slack += extent.size;
    if (extents.lower_bound(granule) == extents.lower_bound(granule + sizing::granule)) {
      slack -= sizing::granule;
    }
  }

  Status wait() override {
    ++waits;
    return while_waiting ? while_waiting() : Status::ok;
  }

  Status rehearse() override { return verdict; }

  std::unique_ptr<Fence> fence(const Extent& page) noexcept override try {
    if (!has_fences || !still_owns(page)) return nullptr;
    return std::make_unique<FakeFence>(
        *this, work_has_ended ? work_has_ended : std::make_shared<bool>(true));
  } catch (const std::bad_alloc&) {
    return nullptr;
  }

  /// Returns the switch that ends it. Later work doesn't end it.
  std::shared_ptr<bool> queue_work() { return work_has_ended = std::make_shared<bool>(false); }

  /// Nothing is ever touched here, so bytes promised to the device never show.
  Status free_bytes(size_t& bytes) override {
    const std::lock_guard locked(mutex_);
    bytes = capacity - used - slack;
    return Status::ok;
  }

  bool still_owns(const Extent& extent) const noexcept override {
    return extent.lifetime == lifetime;
  }

  bool may_spill() const noexcept override { return host_capacity > 0; }

  bool place(size_t bytes, size_t device_bytes, Extent& extent, std::string& why_not) override {
    const std::lock_guard locked(mutex_);
    if (!may_spill() || bytes - device_bytes > host_capacity - on_host) {
      why_not = "the host is full";
      return false;
    }
    extent = make(bytes, bytes - device_bytes);
    try {
      spills_.insert(extent.base);
    } catch (...) {
      extents.erase(extent.base);
      throw;
    }
    on_host += extent.host_bytes;
    promised += device_bytes;
    return true;
  }

  void remove(const Extent& extent) noexcept override {
    const std::lock_guard locked(mutex_);
    bad_releases += 1 - spills_.erase(extent.base);
    const Extent placed = extents.extract(extent.base).mapped();
    on_host -= placed.host_bytes;
    promised -= placed.device_bytes();
  }

  bool can_move() const noexcept override { return spills_move; }

  bool move(const Extent& extent, size_t host_bytes) noexcept override {
    if (while_moving) std::exchange(while_moving, {})();
    const std::lock_guard locked(mutex_);
    if (moves_to_fail > 0) {
      --moves_to_fail;
      return false;
    }
    const size_t more = host_bytes - extent.host_bytes;
    if (!spills_.contains(extent.base) || on_host + more > host_capacity) return false;
    extents[extent.base].host_bytes = host_bytes;
    on_host += more;
    promised -= more;
    ++moves;
    return true;
  }

  size_t capacity;
  size_t host_capacity = 0;
  size_t chunk = sizing::granule;
  Status next_error = Status::ok;
  Status verdict = Status::ok;
  std::function<Status()> while_waiting;
  std::function<void()> while_mapping;
  std::function<void()> while_unmapping;  ///< These two run once.
  std::function<void()> while_moving;
  bool packs = false;  ///< Small pages share granules, as in the driver. Else each costs its size.
  bool has_fences = true;
  bool spills_move = true;
  size_t moves_to_fail = 0;
  std::shared_ptr<bool> work_has_ended;
  std::uint64_t lifetime = 0;

  std::map<Address, Extent> extents;
  size_t used = 0;
  size_t slack = 0;  ///< In granules of packed pages, beyond `used`.
  size_t peak = 0;
  size_t on_host = 0;
  size_t promised = 0;
  size_t acquired = 0;
  size_t ranges = 0;
  size_t trims = 0;
  size_t moves = 0;
  size_t bad_releases = 0;
  std::atomic<size_t> waits = 0;

 private:
  Status check(size_t bytes) {
    if (next_error != Status::ok) return std::exchange(next_error, Status::ok);
    return bytes > capacity - used - slack ? Status::out_of_memory : Status::ok;
  }

  void charge(size_t bytes) {
    used += bytes;
    peak = std::max(peak, used);
  }

  static size_t cost_of_drawing(size_t bytes) {
    return std::min(bytes + sizing::granule / 4, sizing::footprint(bytes));
  }

  /// Room for a small page in a granule that holds others, or 0.
  Address gap_for(size_t size) const {
    for (auto page = extents.begin(); page != extents.end(); ++page) {
      if (page->second.size >= sizing::granule || page->first >= first_drawn) continue;
      const Address granule = round_down(page->first, sizing::granule);
      const auto next = std::next(page);
      const Address end =
          std::min(granule + sizing::granule, next != extents.end() ? next->first : unlimited);
      if (page == extents.lower_bound(granule) && page->first - granule >= size) return granule;
      if (end - page->second.end() >= size) return page->second.end();
    }
    return 0;
  }

  Extent make(size_t size, size_t host_bytes) {
    const Extent extent{next_base_, size, host_bytes, lifetime};
    next_base_ += round_up(size, sizing::granule);
    return extents[extent.base] = extent;
  }

  std::mutex mutex_;
  std::set<Address> spills_;
  size_t drawn_ = 0;
  std::atomic<size_t> held_ = 0;
  static constexpr Address first_drawn = Address{1} << 56;
  Address next_base_ = Address{1} << 40;
  Address next_drawn_ = first_drawn;
};

/// An allocator on a fake device, with one context and one stream.
struct Rig {
  explicit Rig(const AllocatorOptions& options, size_t host_capacity = 0)
      : device(options.device_bytes),
        allocator(options),
        heap(allocator.add_heap(
            {device, device, &device, options.pooling == Pooling::async ? &device : nullptr})),
        stream(allocator.open_stream(1, 1, "main")) {
    device.host_capacity = host_capacity;
  }

  /// 0 if the request is refused.
  Address allocate(size_t bytes, StreamUsage& owner) {
    const Address cached = allocator.allocate_cached(heap, owner, bytes);
    return cached != 0 ? cached : allocator.allocate_fresh(heap, owner, bytes).address;
  }
  Address allocate(size_t bytes) { return allocate(bytes, stream); }

  void free(Address address) {
    if (allocator.free(address) != Status::ok) throw std::runtime_error("the free failed");
  }

  /// Returns the switch that lets the fence pass.
  std::shared_ptr<bool> free_behind_fence(Address address) {
    auto passed = std::make_shared<bool>();
    if (allocator.free_behind(address, std::make_unique<FakeFence>(device, passed)) != Status::ok) {
      throw std::runtime_error("the free failed");
    }
    return passed;
  }

  void forbid_waits(bool forbidden) {
    device.while_waiting = [=] { return forbidden ? Status::cannot_wait : Status::ok; };
  }

  Address allocate(size_t bytes, Mode mode) {
    const Address cached = allocator.allocate_cached(heap, stream, bytes, Terms{mode});
    return cached != 0 ? cached : ask(bytes, {mode}).address;
  }

  Outcome ask(size_t bytes, const Terms& terms) {
    return allocator.allocate_fresh(heap, stream, bytes, terms);
  }

  void sweep(unsigned times = 1) {
    while (times-- > 0) allocator.sweep([] { return true; });
  }

  size_t quote() {
    size_t bytes = 0;
    allocator.quote_free_bytes(heap, bytes);
    return bytes;
  }

  PoolUsage pool(PoolKind kind) { return allocator.usage().pools.of(kind); }

  FakeDevice device;
  Allocator allocator;
  Heap& heap;
  StreamUsage& stream;
};

}  // namespace spillway::test
