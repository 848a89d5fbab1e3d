// An allocator on a fake device, with one context and one stream.
#pragma once

#include <stdexcept>

#include "pools/device_allocator.h"
#include "pools/heap/inspect.h"
#include "tests/unit/fake_backends.h"

namespace spillway::test {

struct Rig : FakeDriver {
  explicit Rig(const AllocatorOptions& options, size_t host_capacity = 0,
               const Arena::MakeRouter& router = {})
      : FakeDriver(options.device_bytes),
        allocator(options),
        heap(allocator.add_heap(backends(options.pooling), router,
                                for_stand_ins(options.placement))),
        account(allocator.open_account(1, 1, "main")) {
    device.host_capacity = host_capacity;
  }

  /// 0 if the request is refused.
  Address allocate(size_t bytes, Account& owner) {
    const Address cached = allocator.allocate_cached(heap, owner, bytes);
    return cached != 0 ? cached : allocator.allocate_slowly({heap, owner, bytes}).address;
  }
  Address allocate(size_t bytes) { return allocate(bytes, account); }

  Address allocate(size_t bytes, Mode mode) {
    const Address cached = allocator.allocate_cached({heap, account, bytes, {mode}});
    return cached != 0 ? cached : ask(bytes, {mode}).address;
  }

  Outcome ask(size_t bytes, const AllocOptions& options = {}) {
    return allocator.allocate_slowly({heap, account, bytes, options});
  }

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

  void sweep(unsigned times = 1) {
    while (times-- > 0) {
      allocator.sweep([] { return true; });
      meet_limit();
    }
  }

  /// These two return how many bytes the allocator still holds beyond its limit.
  size_t set_limit(size_t bytes) {
    allocator.set_limit(bytes);
    return meet_limit();
  }
  size_t meet_limit() {
    while (allocator.limit_state().is_due) allocator.work_towards_limit();
    return saturating_sub(allocator.limit_state().on_device, allocator.limit());
  }

  size_t quote() {
    size_t bytes = 0;
    allocator.quote_free_bytes(heap, bytes);
    return bytes;
  }

  PoolUsage pool(PoolKind kind) { return allocator.usage().pools.of(kind); }
  std::optional<Location> locate(Address address) {
    return spillway::locate(allocator.arena(), address);
  }

  /// Whether blocks tile the segments, free neighbours are merged, and every count adds up.
  bool invariant();

  DeviceAllocator allocator;
  Heap& heap;
  Account& account;
};

}  // namespace spillway::test
