// Spillway's state for one CUDA context: the context's heap in its device's allocator, and the
// backends that the heap gets its segments from.
#pragma once

#include "interpose/backends/async_backend.h"
#include "interpose/backends/cuda_context.h"
#include "interpose/backends/stand_in_context.h"
#include "interpose/backends/vmm_backend.h"
#include "interpose/callers/callers.h"
#include "interpose/callers/mode_scopes.h"
#include "interpose/ipc/exporters.h"
#include "interpose/process/device.h"
#include "interpose/spill/tier_backend.h"
#include "interpose/sync/captures.h"

namespace spillway {

/// This object is never destroyed, because other threads may still be using it when the CUDA
/// context is destroyed. It is emptied instead, and serves the next context that gets the same
/// handle on the same device.
class Context {
 public:
  Context(CUcontext handle, Device& device, HostBudget& budget, Callers& callers,
          Exporters& exporters, EventCaches& events, const Settings& settings);

  /// Serves `cuMemAlloc`. In the common case, where no setting or state needs attention, a cached
  /// block is returned without a driver call or a stack walk.
  CUresult allocate(Account& account, size_t bytes, CUdeviceptr& pointer) {
    const bool is_fast_path = !Captures::any() && !mode_scopes.any() && !callers_.needs_caller() &&
                              !call_sites_.is_recording() && !may_exporters_have_changed() &&
                              faults_seen.load(std::memory_order_relaxed) == 0;
    Address address = is_fast_path ? allocator_.allocate_cached(heap_, account, bytes) : 0;
    if (address == 0) [[unlikely]] {
      if (const CUresult result = allocate_with_options(account, bytes, is_fast_path, address))
        return result;
    }
    if (fill_ != Fill::off) [[unlikely]] {
      if (const CUresult result = fill(address, bytes)) return result;
    }
    pointer = address;
    return CUDA_SUCCESS;
  }

  /// Sets `bytes` to the free memory that `cuMemGetInfo` should report.
  CUresult quote_free_bytes(size_t& bytes) {
    callers_.note_free_memory_query();
    return to_result(
        allocator_.quote_free_bytes(heap_, bytes, device_.reported_capacity().on_host));
  }

  /// Asks the driver how much of the device is used outside Spillway's pools, and returns whether
  /// that worked. This context must be current.
  bool observe() { return allocator_.observe(heap_) == Status::ok; }

  void finish_deferred_frees() { allocator_.finish_deferred_frees(heap_); }

  /// Drops the context's memory after the driver has destroyed the context. The caller must hold
  /// `context_lifetimes` exclusively.
  void end();

  /// Lets the device `peer` access this context's memory. `cuCtxEnablePeerAccess` doesn't cover the
  /// memory of SPILLWAY_POOL=async or mapped, and managed segments need advice for the peer. The
  /// caller must hold `context_lifetimes`.
  CUresult grant_access(CUdevice peer);

  Device& device() const noexcept { return device_; }
  Heap& heap() const noexcept { return heap_; }
  CudaContext& cuda() noexcept { return cuda_; }

 private:
  bool may_exporters_have_changed() const noexcept {
    return exporters_seen_.load(std::memory_order_acquire) !=
           Exporters::changes.load(std::memory_order_relaxed);
  }
  void follow_exporters();

  /// Returns the sticky error that a kernel's fault has left in this context, or CUDA_SUCCESS. It
  /// calls the driver only if Spillway has seen a fault since this context last proved healthy.
  CUresult sticky_error();

  /// Serves every request that `allocate` can't serve at once. `has_missed` says that the cache has
  /// already been tried.
  CUresult allocate_with_options(Account& account, size_t bytes, bool has_missed, Address& address);

  /// Fills a new block as SPILLWAY_FILL asks, and waits for that. On failure it frees the block.
  CUresult fill(Address address, size_t bytes);

  Device& device_;
  DeviceAllocator& allocator_;
  CallSites& call_sites_;
  Callers& callers_;
  Exporters& exporters_;
  std::atomic<std::uint64_t> exporters_seen_{0};  ///< `Exporters::changes` when last followed.
  std::atomic<Exporters::Evidence> evidence_of_exports_;

  /// The value of `faults_seen` when this context last proved to have no sticky error.
  std::atomic<std::uint64_t> faults_ruled_out_{0};

  Fill fill_;
  OwnStream fill_stream_;
  CudaContext cuda_;
  PlainBackend plain_{cuda_};
  TierBackend spills_;
  MovableBackend movable_{spills_};
  StandInContext stand_in_context_{cuda_};
  TierBackend stand_in_spills_;
  MovableBackend stand_in_movable_{stand_in_spills_};
  std::unique_ptr<VmmBackend> mapped_;
  std::unique_ptr<AsyncBackend> async_;
  Heap& heap_;
};

}  // namespace spillway
