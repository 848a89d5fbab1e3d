// `CudaContext` gives the allocator, which knows nothing of CUDA, its operations on one CUDA
// context: synchronizing, recording fences and querying free memory. `PlainBackend` supplies that
// context's segments from the driver's own `cuMemAlloc`.
#pragma once

#include <atomic>
#include <vector>

#include "interpose/sync/context_lifetimes.h"
#include "interpose/sync/events.h"
#include "interpose/sync/own_stream.h"
#include "pools/core/backend.h"

namespace spillway {

/// Allocates and frees one byte in `context`, to learn whether the driver would accept an
/// allocation from this thread now. Returns the driver's error, as during a stream capture or after
/// a kernel's fault. Running out of memory counts as success. The caller must hold
/// `context_lifetimes`.
CUresult probe_allocation(CUcontext context);

/// This object outlives the CUDA context, because the driver may reuse a destroyed context's
/// handle. `lifetime` tells the contexts that have had the same handle apart.
class CudaContext final : public DriverContext {
 public:
  CudaContext(CUcontext context, EventCaches& events, bool defers_frees)
      : context_(context), events_(events), defers_frees_(defers_frees) {}

  std::uint64_t lifetime() const noexcept override { return lifetime_; }
  bool is_live() const noexcept override { return is_live_; }
  Status wait() override;
  Status probe_alloc_allowed() override;
  std::unique_ptr<Fence> fence(std::uint64_t lifetime) noexcept override;
  Status free_bytes(size_t& bytes, std::optional<std::uint64_t> lifetime) override;

  /// Sets CU_CTX_SYNC_MEMOPS on the whole context. This replaces the pointer attribute SYNC_MEMOPS,
  /// which the driver doesn't offer for the memory of the async and mapped pools.
  CUresult make_copies_synchronous();

  /// A peer is a context that has enabled peer access to this one. Its kernels can use this
  /// context's memory, so `wait` and `fence` cover the peers' work too.
  void add_peer(CUcontext peer);
  void remove_peer(CUcontext peer) noexcept;

  /// Call `end` when the context has been destroyed, and `begin` when its handle is in use again.
  void end() noexcept;
  void begin() noexcept { is_live_ = true; }

  /// Returns Spillway's private stream for prefetches and frees, creating it on first use. Returns
  /// null if the stream can't be created, as on a full device or in a destroyed context. The caller
  /// must hold `context_lifetimes`.
  CUstream own_stream() noexcept;

  /// Synchronizes the private stream. Returns false if there is no such stream, or on an error. The
  /// caller must hold `context_lifetimes`.
  bool synchronize_own_stream() const noexcept {
    return stream_.exists() && stream_.wait() == CUDA_SUCCESS;
  }

  CUcontext handle() const noexcept { return context_; }

 private:
  /// Calls `visit(peer)` for each peer, and returns the first status that isn't `ok`.
  /// `peers_mutex_` is not held during a visit. The caller must hold `context_lifetimes`.
  template <class Visit>
  Status for_each_peer(Visit visit);
  Status wait_for_peers();

  CUcontext context_;
  EventCaches& events_;
  bool defers_frees_;
  std::atomic<std::uint64_t> lifetime_{0};

  std::atomic<bool> is_live_{true};
  OwnStream stream_;
  std::atomic<size_t> peer_slots_{0};  ///< `peers_.size()`, readable without the mutex.
  Mutex peers_mutex_;

  /// A removed peer leaves a null slot, because `for_each_peer` walks the list by index and would
  /// skip a peer that moved.
  std::vector<CUcontext> peers_ GUARDED_BY(peers_mutex_);
};

/// Ordinary device memory from `cuMemAlloc`. The context must be current for `acquire`.
class PlainBackend final : public Backend {
 public:
  explicit PlainBackend(CudaContext& context) : Backend(plain_traits), context_(context) {}

  Status acquire(GrowthPlan& plan) override;
  void release(const Extent& extent) noexcept override;
  void release_at_once(const Extent& extent) noexcept override;

 private:
  CudaContext& context_;
};

}  // namespace spillway
