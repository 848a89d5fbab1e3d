// One context's memory: its heap in the device's allocator, and the backends behind that.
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

/// Never destroyed, as other threads may be using it when the context ends. It is emptied instead,
/// and serves the next context that gets the same handle on the same device.
class Context {
 public:
  Context(CUcontext handle, Device& device, HostBudget& budget, Callers& callers,
          Exporters& exporters, EventCaches& events, const Settings& settings);

  CUresult allocate(Account& account, size_t bytes, CUdeviceptr& pointer) {
    const bool is_plain = !Captures::any() && !mode_scopes.any() && !callers_.needs_caller() &&
                          !call_sites_.is_recording() && !may_exporters_have_changed() &&
                          faults_seen.load(std::memory_order_relaxed) == 0;
    Address address = is_plain ? allocator_.allocate_cached(heap_, account, bytes) : 0;
    if (address == 0) [[unlikely]] {
      if (const CUresult result = allocate_with_options(account, bytes, is_plain, address))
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
    return to_result(
        allocator_.quote_free_bytes(heap_, bytes, device_.reported_capacity().on_host));
  }

  /// Brings the device's figure of what others use up to date. It must be the current context.
  bool observe() { return allocator_.observe(heap_) == Status::ok; }

  void finish_deferred_frees() { allocator_.finish_deferred_frees(heap_); }
  void end();

  /// Peer access covers neither async nor mapped memory by itself. Needs `context_lifetimes`.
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

  /// The error that a kernel's fault has left in the context, if Spillway has seen one anywhere.
  CUresult sticky_error();

  CUresult allocate_with_options(Account& account, size_t bytes, bool has_missed, Address& address);

  /// For SPILLWAY_FILL. It frees the block if it fails.
  CUresult fill(Address address, size_t bytes);

  Device& device_;
  DeviceAllocator& allocator_;
  CallSites& call_sites_;
  Callers& callers_;
  Exporters& exporters_;
  std::atomic<std::uint64_t> exporters_seen_{0};  ///< A value of `Exporters::changes`.
  std::atomic<Exporters::Evidence> evidence_of_exports_;
  std::atomic<std::uint64_t> faults_ruled_out_{0};  ///< A value of `faults_seen`.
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
