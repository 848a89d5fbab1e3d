#include "pools/suballoc/router.h"

#include "pools/suballoc/exclusive_pool.h"
#include "pools/suballoc/mapped_pool.h"
#include "pools/suballoc/slice_pool.h"

namespace spillway {
namespace {

using enum PoolKind;
using sizing::large_alignment, sizing::largest_small, sizing::Pressure, sizing::small_alignment;
constexpr FreeIndex::Search thorough = FreeIndex::Search::thorough;

/// The router of SPILLWAY_POOL=adaptive. Small and medium requests get slices of shared segments,
/// and each large request gets a segment of its own. See `sizing::route`.
class AdaptiveRouter final : public Router {
 public:
  AdaptiveRouter(BlockStore& store, Backend& backend)
      : small_(store, backend, {.listed_as = small, .shared = true}, small_alignment),
        adaptive_(store, backend, {.listed_as = adaptive, .shared = true}, large_alignment),
        exclusive_(store, backend, {.listed_as = exclusive}),
        initial_(store, backend, {.listed_as = adaptive, .shared = true, .reserved = true},
                 small_alignment) {
    pools = {&small_, &adaptive_, &exclusive_, &initial_};
  }

  [[gnu::flatten]] Block* take(size_t request, const Pressure& device) noexcept override {
    const PoolKind kind = sizing::route(request, device);
    if (kind == exclusive) {
      if (Block* block = exclusive_.take(request, device)) return block;
    }
    // A large request may also take a gap in a shared segment, unless large blocks must not share.
    if (kind != exclusive || device.may_share_large()) {
      if (Block* block = (kind == small ? small_ : adaptive_).take(request)) return block;
    }
    return take_initial(request);
  }

  Block* scavenge(size_t request) noexcept override {
    Block* block = request <= largest_small ? small_.take(request, thorough) : nullptr;
    return block != nullptr ? block : adaptive_.take(request, thorough);
  }

  Route route(size_t request, const Pressure& device) noexcept override {
    const PoolKind kind = sizing::route(request, device);
    if (kind == small) return {&small_, sizing::small_segment_size(small_.bytes_held, device)};
    if (kind == exclusive) return {&exclusive_, sizing::footprint(request)};
    return {&adaptive_, sizing::adaptive_segment_size(request, adaptive_.largest_request, device)};
  }

 private:
  [[gnu::noinline]] Block* take_initial(size_t request) noexcept {
    return initial_.take_aligned(request,
                                 request <= largest_small ? small_alignment : large_alignment);
  }

  SlicePool small_;
  SlicePool adaptive_;
  ExclusivePool exclusive_;

  /// The one segment of SPILLWAY_INITIAL_POOL_SIZE, which serves requests of every size.
  SlicePool initial_;
};

/// The router of SPILLWAY_POOL=exclusive and async, which gives each request a segment of its own.
/// Under `async`, the driver's pool does the caching and packs the segments together.
class ExclusiveRouter final : public Router {
 public:
  ExclusiveRouter(BlockStore& store, Backend& backend, PoolKind listed_as)
      : pool_(store, backend, {.listed_as = listed_as}) {
    pools = {&pool_};
  }

  Block* take(size_t request, const Pressure& device) noexcept override {
    return pool_.take(request, device);
  }

  Route route(size_t request, const Pressure& /*device*/) noexcept override {
    const bool packs = pool_.backend.traits.has_own_cache;
    return {&pool_, packs ? round_up(request, small_alignment) : sizing::footprint(request)};
  }

 private:
  ExclusivePool pool_;
};

/// The router of SPILLWAY_POOL=mapped. Small and large requests have separate pools, each with its
/// own range of addresses.
class MappedRouter final : public Router {
 public:
  MappedRouter(BlockStore& store, Backend& backend, size_t device_bytes)
      : small_(store, backend, small_alignment, device_bytes),
        large_(store, backend, large_alignment, device_bytes) {
    pools = {&small_, &large_};
  }

  Block* take(size_t request, const Pressure& /*device*/) noexcept override {
    return pool_for(request).take(request);
  }

  Block* scavenge(size_t request) noexcept override {
    Block* block = pool_for(request).take(request, thorough);
    return block != nullptr ? block : large_.take(request);
  }

  Route route(size_t request, const Pressure& device) noexcept override {
    return {&pool_for(request), request + sizing::mapped_ahead(request, device)};
  }

 private:
  MappedPool& pool_for(size_t request) noexcept {
    return request <= largest_small ? small_ : large_;
  }

  MappedPool small_;
  MappedPool large_;
};

}  // namespace

std::unique_ptr<Router> make_router(const AllocatorOptions& options, const Backends& backends,
                                    BlockStore& store) {
  switch (options.pooling) {
    case Pooling::adaptive:
      return std::make_unique<AdaptiveRouter>(store, backends.ordinary());
    case Pooling::exclusive:
      return std::make_unique<ExclusiveRouter>(store, backends.ordinary(), exclusive);
    case Pooling::async:
      return std::make_unique<ExclusiveRouter>(store, *backends.driver_pool, async);
    case Pooling::mapped:
      return std::make_unique<MappedRouter>(store, *backends.virtual_memory, options.device_bytes);
    default:
      return nullptr;
  }
}

}  // namespace spillway
