#include "pools/suballoc/pool_set.h"

namespace spillway {

using enum PoolKind;

PoolSet::PoolSet(const Backends& backends, BlockStore& store, std::unique_ptr<Router> router)
    : is_always_movable_(backends.movable != nullptr),
      router_(std::move(router)),
      persistent_(store, backends.plain, {.listed_as = persistent, .set_apart = true}),
      plain_{
          {{store, backends.plain, {.listed_as = unpooled, .cached = false}},
           {store, backends.plain, {.listed_as = persistent, .cached = false, .set_apart = true}},
           {store,
            backends.plain,
            {.listed_as = dedicated, .cached = false, .set_apart = true, .one_off = true}}}},
      movable_(store,
               backends.movable_after_spill != nullptr ? *backends.movable_after_spill
                                                       : backends.ordinary(),
               {.listed_as = unpooled, .cached = false}),
      small_spills_(store, backends.spill, {.listed_as = spill, .shared = true},
                    sizing::small_alignment),
      large_spills_(store, backends.spill, {.listed_as = spill}) {}

Block* PoolSet::take(size_t request, const AllocOptions& options,
                     const sizing::Pressure& device) noexcept {
  if (options.unpooled || options.mode == Mode::dedicated) return nullptr;
  if (options.mode == Mode::persistent) return persistent_.take_exact(request);
  Block* block = may_route(options.resident) ? router_->take(request, device) : nullptr;
  if (block != nullptr || !options.prefers_movable || movable_router_ == nullptr) return block;
  return movable_router_->take(request, device);
}

Block* PoolSet::scavenge(size_t request, const AllocOptions& options) noexcept {
  const bool must_be_exportable = options.resident || options.mode != Mode::automatic;
  Block* block = may_route(must_be_exportable) ? router_->scavenge(request) : nullptr;
  if (block != nullptr || must_be_exportable || movable_router_ == nullptr) return block;
  return movable_router_->scavenge(request);
}

Route PoolSet::route(size_t request, const AllocOptions& options,
                     const sizing::Pressure& device) noexcept {
  if (!options.unpooled && options.mode == Mode::persistent && router_ != nullptr) {
    return {&persistent_, sizing::footprint(request)};
  }
  if (!options.unpooled && options.mode == Mode::automatic && may_route(options.resident)) {
    const bool is_movable = options.prefers_movable && movable_router_ != nullptr;
    return (is_movable ? movable_router_ : router_)->route(request, device);
  }
  if (options.resident || options.mode != Mode::automatic)
    return plain_route(request, options.mode);
  // Movable memory comes in whole granules, so a small request still uses `cuMemAlloc`, which packs
  // small allocations together.
  const bool is_movable =
      options.prefers_movable || (is_always_movable_ && request > sizing::largest_small);
  return is_movable ? Route{&movable_, request} : plain_route(request);
}

Pool& PoolSet::spill_pool(size_t request) noexcept {
  if (request <= sizing::largest_small) return small_spills_;
  return large_spills_;
}

size_t PoolSet::largest_free_block() const noexcept {
  size_t largest = persistent_.largest_free_block();
  for (const Pool* pool : routed()) largest = std::max(largest, pool->largest_free_block());
  if (movable_router_ == nullptr) return largest;
  for (const Pool* pool : movable_router_->pools) {
    largest = std::max(largest, pool->largest_free_block());
  }
  return largest;
}

}  // namespace spillway
