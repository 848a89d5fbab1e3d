// All the pools of one heap, and the choice among them. The router owns the pools for ordinary
// requests. The other pools serve the persistent and dedicated modes, unpooled requests and spills.
#pragma once

#include "pools/suballoc/exclusive_pool.h"
#include "pools/suballoc/router.h"
#include "pools/suballoc/slice_pool.h"

namespace spillway {

/// The methods that return a block only search the free space that the pools already have, and
/// return null if none fits. The methods that return a `Route` say which pool should grow then.
class PoolSet {
 public:
  /// `router` is null under SPILLWAY_POOL=off. No device memory is pooled then.
  PoolSet(const Backends& backends, BlockStore& store, std::unique_ptr<Router> router);

  /// Gives the heap a second router, for the requests with `AllocOptions::prefers_movable`.
  void add_movable_router(std::unique_ptr<Router> router) noexcept {
    movable_router_ = std::move(router);
  }

  Block* take(size_t request, const sizing::Pressure& device) noexcept {
    return router_ != nullptr ? router_->take(request, device) : nullptr;
  }
  Block* take(size_t request, const AllocOptions& options, const sizing::Pressure& device) noexcept;

  /// The last resort before spilling: takes a free block of the router's, however poor the fit.
  Block* scavenge(size_t request, const AllocOptions& options) noexcept;

  /// Serves a small request from a segment that has already spilled. Larger spills don't share
  /// segments, so they always get null.
  Block* take_spilled(size_t request) noexcept {
    return request <= sizing::largest_small ? small_spills_.take(request) : nullptr;
  }

  Route route(size_t request, const AllocOptions& options, const sizing::Pressure& device) noexcept;

  /// Returns the route that gives the request a `cuMemAlloc` of its own, which is released when the
  /// block is freed.
  Route plain_route(size_t request, Mode mode = Mode::automatic) noexcept {
    return {&plain_[static_cast<size_t>(mode)], request};
  }

  Pool& spill_pool(size_t request) noexcept;

  /// Returns the router's pools, or an empty span if there is no router.
  std::span<Pool* const> routed() const noexcept {
    return router_ != nullptr ? router_->pools : std::span<Pool* const>();
  }
  size_t largest_free_block() const noexcept;

 private:
  /// Returns whether the router's pools may serve a request. Some requests, such as the buffers of
  /// communication libraries, need memory that works with IPC and GPUDirect, and not every
  /// backend's memory does.
  bool may_route(bool must_be_exportable) const noexcept {
    return router_ != nullptr && (!must_be_exportable || routed()[0]->backend.traits.exportable);
  }

  const bool is_always_movable_;  ///< Under SPILLWAY_PLACEMENT=use.
  std::unique_ptr<Router> router_;
  std::unique_ptr<Router> movable_router_;
  ExclusivePool persistent_;
  std::array<ExclusivePool, 3> plain_;  ///< For `plain_route`, indexed by `Mode`.
  ExclusivePool movable_;               ///< For movable memory that isn't pooled.
  SlicePool small_spills_;
  ExclusivePool large_spills_;
};

}  // namespace spillway
