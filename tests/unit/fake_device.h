// A device for the allocator's tests: addresses without bytes, a capacity, and refusals on demand.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <utility>

#include "pools/core/sizing.h"

namespace spillway::test {

/// The context and the memory that the backends of fake_backends.h share.
class FakeDevice final : public DriverContext {
 public:
  explicit FakeDevice(size_t capacity) : capacity(capacity) {}

  std::uint64_t lifetime() const noexcept override { return contexts_ended; }

  Status wait() override {
    ++waits;
    return while_waiting ? while_waiting() : Status::ok;
  }

  Status probe_alloc_allowed() override { return verdict; }
  std::unique_ptr<Fence> fence(std::uint64_t lifetime) noexcept override;

  /// Nothing is ever touched here, so bytes promised to the device never show.
  Status free_bytes(size_t& bytes, std::optional<std::uint64_t> /*lifetime*/) override {
    {
      const std::lock_guard locked(mutex);
      bytes = capacity - used - slack;
    }
    if (while_answering) std::exchange(while_answering, {})();
    return Status::ok;
  }

  /// Returns the switch that ends it. Later work doesn't end it.
  std::shared_ptr<bool> queue_work() { return work_has_ended = std::make_shared<bool>(false); }

  /// As a driver does, it takes back all but the spilled segments.
  void end_context() {
    ++contexts_ended;
    std::erase_if(extents, [&](const auto& entry) { return !spills.contains(entry.first); });
    used = slack = in_pool_blocks = pool_size = 0;
  }

  Status allocate(Extent& extent) {
    if (while_allocating) std::exchange(while_allocating, {})();
    const std::lock_guard locked(mutex);
    const size_t size = sizing::footprint(extent.size);
    const Address gap = packs && size < sizing::granule ? gap_for(size) : 0;
    const size_t cost = !packs ? size : gap != 0 ? 0 : round_up(size, sizing::granule);
    if (const Status status = check(cost); status != Status::ok) return status;
    extent = gap != 0 ? extents[gap] = {gap, size, lifetime()} : make(size);
    slack += cost - size;
    charge(size);
    ++acquired;
    return Status::ok;
  }

  void free(const Extent& extent) noexcept {
    if (!still_owns(extent)) return;
    const std::lock_guard locked(mutex);
    bad_releases += 1 - extents.erase(extent.base);
    used -= extent.size;
    if (!packs || extent.size >= sizing::granule) return;
    const Address granule = round_down(extent.base, sizing::granule);
    slack += extent.size;
    if (extents.lower_bound(granule) == extents.lower_bound(granule + sizing::granule)) {
      slack -= sizing::granule;
    }
  }

  // These need the mutex.
  Status check(size_t bytes) {
    if (next_error != Status::ok) return std::exchange(next_error, Status::ok);
    return bytes > capacity - used - slack ? Status::out_of_memory : Status::ok;
  }

  void charge(size_t bytes) {
    used += bytes;
    peak = std::max(peak, used);
  }

  Extent make(size_t size) {
    const Extent extent{next_base, size, lifetime(), next_base};
    next_base += round_up(size, sizing::granule);
    return extents[extent.base] = extent;
  }

  static constexpr Address first_in_pool = Address{1} << 56;

  size_t capacity;
  size_t host_capacity = 0;
  size_t chunk = sizing::granule;  ///< The step in which the driver's pool grows.
  Status next_error = Status::ok;
  Status verdict = Status::ok;
  std::function<Status()> while_waiting;
  std::function<void()> while_mapping;
  std::function<void()> while_allocating;  ///< These five run once.
  std::function<void()> while_answering;
  std::function<void()> while_querying;
  std::function<void()> while_unmapping;
  std::function<void()> while_moving;
  bool packs = false;  ///< Small segments share granules, as in the driver.
  bool has_fences = true;
  bool spills_move = true;
  size_t moves_to_fail = 0;
  std::shared_ptr<bool> moves_have_arrived;  ///< If this is null, each move arrives at once.
  std::shared_ptr<bool> work_has_ended;

  std::mutex mutex;
  std::uint64_t contexts_ended = 0;
  Address next_base = Address{1} << 40;
  std::map<Address, Extent> extents;
  std::map<Address, std::vector<bool>> spills;  ///< Whether each granule is on the host.
  size_t used = 0;
  size_t slack = 0;  ///< In granules of packed segments, beyond `used`.
  size_t peak = 0;
  size_t on_host = 0;
  size_t promised = 0;
  size_t in_pool_blocks = 0;
  std::atomic<size_t> pool_size = 0;
  size_t acquired = 0;
  size_t ranges = 0;
  size_t trims = 0;
  size_t moves = 0;
  size_t bad_releases = 0;
  std::atomic<size_t> waits = 0;

 private:
  /// Room for a small segment in a granule that holds others, or 0.
  Address gap_for(size_t size) const {
    for (auto each = extents.begin(); each != extents.end(); ++each) {
      if (each->second.size >= sizing::granule || each->first >= first_in_pool) continue;
      const Address granule = round_down(each->first, sizing::granule);
      const auto next = std::next(each);
      const Address end =
          std::min(granule + sizing::granule, next != extents.end() ? next->first : unlimited);
      if (each == extents.lower_bound(granule) && each->first - granule >= size) return granule;
      if (end - each->second.end() >= size) return each->second.end();
    }
    return 0;
  }
};

/// Passes when the test says so, or when it is waited for.
class FakeFence final : public Fence {
 public:
  FakeFence(FakeDevice& device, std::shared_ptr<bool> passed)
      : device_(device), passed_(std::move(passed)) {}

  bool passed() noexcept override {
    if (device_.while_querying) std::exchange(device_.while_querying, {})();
    return *passed_;
  }
  bool wait() noexcept override { return *passed_ = true; }
  bool release_behind(const Extent& extent) noexcept override {
    device_.free(extent);
    return true;
  }

 private:
  FakeDevice& device_;
  std::shared_ptr<bool> passed_;
};

inline std::unique_ptr<Fence> FakeDevice::fence(std::uint64_t lifetime) noexcept try {
  if (!has_fences || lifetime != contexts_ended) return nullptr;
  return std::make_unique<FakeFence>(
      *this, work_has_ended ? work_has_ended : std::make_shared<bool>(true));
} catch (const std::bad_alloc&) {
  return nullptr;
}

}  // namespace spillway::test
