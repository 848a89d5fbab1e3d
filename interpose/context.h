// One context's memory: its heap in the device's allocator, and the sources behind that.
#pragma once

#include "interpose/device.h"
#include "interpose/driver/device_pages.h"
#include "interpose/driver/spill_pages.h"

namespace spillway {

/// Never destroyed, as other threads may be using it when the context ends. It is emptied instead,
/// and serves the next context that gets the same handle on the same device.
class Context {
 public:
  Context(CUcontext handle, Device& device, HostBudget& budget)
      : device_(device),
        pages_(handle),
        spills_(pages_, device.tiers(), budget),
        heap_(device.allocator().add_heap(pages_, spills_)) {}

  CUresult allocate(StreamUsage& stream, size_t bytes, CUdeviceptr& pointer) {
    const Address cached = device_.allocator().allocate_cached(heap_, stream, bytes);
    if (cached == 0) [[unlikely]] {
      return allocate_fresh(stream, bytes, pointer);
    }
    pointer = cached;
    return CUDA_SUCCESS;
  }

  CUresult quote_free_bytes(size_t& bytes) {
    return to_result(device_.allocator().quote_free_bytes(heap_, bytes));
  }

  void end() {
    pages_.end();
    device_.allocator().drop(heap_);
  }

  Device& device() const noexcept { return device_; }
  DevicePages& pages() noexcept { return pages_; }

 private:
  [[gnu::noinline]] CUresult allocate_fresh(StreamUsage& stream, size_t bytes,
                                            CUdeviceptr& pointer) {
    const Outcome outcome = device_.allocator().allocate_fresh(heap_, stream, bytes);
    device_.announce(outcome, bytes);
    if (outcome.status == Status::ok) pointer = outcome.address;
    return to_result(outcome.status);
  }

  Device& device_;
  DevicePages pages_;
  SpillPages spills_;
  Heap& heap_;
};

}  // namespace spillway
