#include "pools/what_if.h"

#include <vector>

namespace spillway {
namespace {

/// As the driver does, it packs small allocations into granules. Unlike it, it leaves no gaps.
class ModelDevice final : public PageSource, public SpillSource, public GranuleSource {
 public:
  explicit ModelDevice(size_t capacity) : capacity_(capacity) {}

  Status acquire(size_t bytes, Extent& extent) override {
    const size_t size = sizing::footprint(bytes);
    return charge(size, 1) ? reserve(size, extent) : Status::out_of_memory;
  }

  Status reserve(size_t bytes, Extent& range) override {
    range = {.base = next_, .size = bytes};
    next_ += round_up(bytes, sizing::granule);
    return Status::ok;
  }

  Status map(std::span<const Extent> granules) override {
    size_t bytes = 0;
    for (const Extent& granule : granules) bytes += granule.size;
    return charge(bytes, granules.size()) ? Status::ok : Status::out_of_memory;
  }

  void unmap(const Extent& granule) noexcept override { release(granule); }

  void release(const Extent& extent) noexcept override { used_ -= extent.size; }
  Status wait() override { return Status::ok; }
  Status rehearse() override { return Status::ok; }
  bool still_owns(const Extent& /*extent*/) const noexcept override { return true; }

  std::unique_ptr<Fence> fence(const Extent& /*page*/) noexcept override {
    return std::unique_ptr<Fence>(new (std::nothrow) Passed);
  }

  Status free_bytes(size_t& bytes) override {
    bytes = capacity_ - round_up(used_, sizing::granule);
    return Status::ok;
  }

  bool may_spill() const noexcept override { return true; }
  bool finish_prefetches() noexcept override { return true; }
  void remove(const Extent& extent) noexcept override { release(extent); }
  bool place_evictable(size_t bytes, Extent& extent) override {
    return acquire(bytes, extent) == Status::ok;
  }
  bool place(size_t /*bytes*/, size_t /*device_bytes*/, Extent& /*extent*/,
             std::string& /*why_not*/) override {
    return figures.fits = false;
  }

  WhatIf figures{.fits = true};

 private:
  struct Passed final : Fence {
    bool passed() noexcept override { return true; }
    bool wait() noexcept override { return true; }
  };

  bool charge(size_t bytes, size_t allocations) {
    if (round_up(used_ + bytes, sizing::granule) > capacity_) return false;
    used_ += bytes;
    figures.peak_held = std::max(figures.peak_held, round_up(used_, sizing::granule));
    figures.driver_allocs += allocations;
    return true;
  }

  size_t capacity_;
  size_t used_ = 0;
  Address next_ = sizing::granule;
};

}  // namespace

WhatIf what_if(std::span<const Step> steps, const AllocatorOptions& options) {
  ModelDevice device(options.device_bytes);
  Allocator allocator(options);
  Heap& heap = allocator.add_heap({device, device, &device});
  StreamUsage& stream = allocator.open_stream(1, 1, {});
  std::vector<Address> slots;
  for (const auto& [slot, bytes] : steps) {
    if (slot >= slots.size()) slots.resize(slot + 1);
    if (bytes == 0) {
      allocator.free(slots[slot]);
      continue;
    }
    slots[slot] = allocator.allocate_cached(heap, stream, bytes);
    if (slots[slot] == 0) slots[slot] = allocator.allocate_fresh(heap, stream, bytes).address;
    if (slots[slot] == 0 || !device.figures.fits) return {};
  }
  return device.figures;
}

}  // namespace spillway
