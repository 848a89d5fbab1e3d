#include "pools/suballoc/pool_set.h"

namespace spillway {

using enum PoolKind;

PoolSet::PoolSet(const Backends& backends, BlockStore& store, std::unique_ptr<Router> router)
    : router_(std::move(router)),
      persistent_(store, backends.plain, {.listed_as = persistent, .set_apart = true}),
      plain_{
          {{store, backends.plain, {.listed_as = unpooled, .cached = false}},
           {store, backends.plain, {.listed_as = persistent, .cached = false, .set_apart = true}},
           {store,
            backends.plain,
            {.listed_as = dedicated, .cached = false, .set_apart = true, .one_off = true}}}},
      ordinary_(store, backends.ordinary(), {.listed_as = unpooled, .cached = false}),
      small_spills_(store, backends.spill, {.listed_as = spill, .shared = true},
                    sizing::small_alignment),
      large_spills_(store, backends.spill, {.listed_as = spill}) {}

Block* PoolSet::take(size_t request, const AllocOptions& options,
                     const sizing::Pressure& device) noexcept {
  if (options.unpooled || options.mode == Mode::dedicated) return nullptr;
  if (options.mode == Mode::persistent) return persistent_.take_exact(request);
  return may_route(options.resident) ? router_->take(request, device) : nullptr;
}

Block* PoolSet::scavenge(size_t request, const AllocOptions& options) noexcept {
  const bool must_be_exportable = options.resident || options.mode != Mode::automatic;
  return may_route(must_be_exportable) ? router_->scavenge(request) : nullptr;
}

Route PoolSet::route(size_t request, const AllocOptions& options,
                     const sizing::Pressure& device) noexcept {
  if (!options.unpooled && options.mode == Mode::persistent && router_ != nullptr) {
    return {&persistent_, sizing::footprint(request)};
  }
  if (!options.unpooled && options.mode == Mode::automatic && may_route(options.resident)) {
    return router_->route(request, device);
  }
  return options.resident || options.mode != Mode::automatic ? plain_route(request, options.mode)
                                                             : unpooled_route(request);
}

Pool& PoolSet::spill_pool(size_t request) noexcept {
  if (request <= sizing::largest_small) return small_spills_;
  return large_spills_;
}

size_t PoolSet::largest_free_block() const noexcept {
  size_t largest = persistent_.largest_free_block();
  for (const Pool* pool : routed()) largest = std::max(largest, pool->largest_free_block());
  return largest;
}

}  // namespace spillway
