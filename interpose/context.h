// One context's memory: its heap in the device's allocator, and the sources behind that.
#pragma once

#include "interpose/callers.h"
#include "interpose/device.h"
#include "interpose/driver/async_pages.h"
#include "interpose/driver/captures.h"
#include "interpose/driver/device_pages.h"
#include "interpose/driver/filler.h"
#include "interpose/driver/mapped_pages.h"
#include "interpose/driver/spill_pages.h"
#include "interpose/windows.h"

namespace spillway {

/// Never destroyed, as other threads may be using it when the context ends. It is emptied instead,
/// and serves the next context that gets the same handle on the same device.
class Context {
 public:
  Context(CUcontext handle, Device& device, HostBudget& budget, Callers& callers,
          EventStocks& events, const Settings& settings);

  CUresult allocate(StreamUsage& stream, size_t bytes, CUdeviceptr& pointer) {
    const SiteId site = call_sites_.here();
    const bool ordinary = !Captures::any() && !callers_.always_matter() && !windows.any();
    Address address =
        ordinary ? device_.allocator().allocate_cached(heap_, stream, bytes, site) : 0;
    if (address == 0) [[unlikely]] {
      if (const CUresult result = allocate_on_terms(stream, site, bytes, ordinary, address))
        return result;
    }
    if (fill_ != Fill::off) [[unlikely]] {
      if (const CUresult result = fill(address, bytes)) return result;
    }
    pointer = address;
    return CUDA_SUCCESS;
  }

  CUresult quote_free_bytes(size_t& bytes) {
    callers_.note_free_memory_query();
    return to_result(device_.allocator().quote_free_bytes(heap_, bytes));
  }

  /// Brings the device's figure of what others use up to date. It must be the current context.
  bool look_at_device() { return device_.allocator().look_at_device(heap_) == Status::ok; }

  void finish_deferred_frees() { device_.allocator().finish_deferred_frees(heap_); }
  void end();

  /// Peer access covers neither async nor mapped memory by itself. Needs `context_lifetimes`.
  CUresult grant_access(CUdevice peer);

  Device& device() const noexcept { return device_; }
  DevicePages& pages() noexcept { return pages_; }

 private:
  CUresult allocate_on_terms(StreamUsage& stream, SiteId site, size_t bytes, bool has_missed,
                             Address& address);

  /// Frees the block if it fails.
  CUresult fill(Address address, size_t bytes);

  Device& device_;
  Callers& callers_;
  CallSites& call_sites_;
  Fill fill_;
  Filler filler_;
  DevicePages pages_;
  SpillPages spills_;
  std::unique_ptr<MappedPages> mapped_;
  std::unique_ptr<AsyncPages> async_;
  Heap& heap_;
};

}  // namespace spillway
