// All of one context's pools: its router's, and those for modes, unpooled requests and spills.
#pragma once

#include "pools/suballoc/exclusive_pool.h"
#include "pools/suballoc/router.h"
#include "pools/suballoc/slice_pool.h"

namespace spillway {

/// Each call that returns a block returns null if it finds no free space.
class PoolSet {
 public:
  /// Without a router, nothing is pooled.
  PoolSet(const Backends& backends, BlockStore& store, std::unique_ptr<Router> router);

  Block* take(size_t request, const sizing::Pressure& device) noexcept {
    return router_ != nullptr ? router_->take(request, device) : nullptr;
  }
  Block* take(size_t request, const AllocOptions& options, const sizing::Pressure& device) noexcept;
  Block* scavenge(size_t request, const AllocOptions& options) noexcept;

  /// Small requests share spilled segments.
  Block* take_spilled(size_t request) noexcept {
    return request <= sizing::largest_small ? small_spills_.take(request) : nullptr;
  }

  Route route(size_t request, const AllocOptions& options, const sizing::Pressure& device) noexcept;

  /// The route to one `cuMemAlloc`, which is released when its block is freed.
  Route plain_route(size_t request, Mode mode = Mode::automatic) noexcept {
    return {&plain_[static_cast<size_t>(mode)], request};
  }

  /// The same, but in movable memory under SPILLWAY_PLACEMENT=use. That comes in whole granules, so
  /// small requests are left for the driver to pack.
  Route unpooled_route(size_t request) noexcept {
    const bool is_movable = ordinary_.backend.traits.movable && request > sizing::largest_small;
    return is_movable ? Route{&ordinary_, request} : plain_route(request);
  }
  Pool& spill_pool(size_t request) noexcept;

  std::span<Pool* const> routed() const noexcept {
    return router_ != nullptr ? router_->pools : std::span<Pool* const>();
  }
  size_t largest_free_block() const noexcept;

 private:
  /// Whether the router's memory will do. Buffers for communication libraries must be exportable.
  bool may_route(bool must_be_exportable) const noexcept {
    return router_ != nullptr && (!must_be_exportable || routed()[0]->backend.traits.exportable);
  }

  std::unique_ptr<Router> router_;
  ExclusivePool persistent_;
  std::array<ExclusivePool, 3> plain_;  ///< By `Mode`.
  ExclusivePool ordinary_;
  SlicePool small_spills_;
  ExclusivePool large_spills_;
};

}  // namespace spillway
