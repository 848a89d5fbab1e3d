// The base class of all pools. A pool is given segments (memory from the driver) and divides them
// into blocks (what the program's requests get). A pool takes no lock and never calls the driver:
// the caller holds the arena's lock, and acquires and releases the segments.
#pragma once

#include "pools/core/block_store.h"
#include "pools/suballoc/free_index.h"

namespace spillway {

/// The properties of a pool that policies may depend on. Policies never test a pool's type.
struct PoolTraits {
  PoolKind listed_as = PoolKind::unpooled;  ///< The pool's name in reports.
  bool shared = false;                      ///< A segment may hold several blocks.

  /// Idle segments are kept for reuse, provided that the backend's memory is `cacheable` too.
  bool cached = true;

  /// Idle segments are released only when the device is full, and after those of other pools.
  bool reserved = false;

  /// The pool's segments are left out of `sizing::Pressure::held`, so they don't make other pools
  /// choose larger segments.
  bool set_apart = false;

  /// Once released, a segment no longer counts towards the peaks that decide how much idle memory
  /// is cached. One huge temporary then doesn't enlarge the cache for the rest of the run.
  bool one_off = false;
};

/// Call `BlockStore::prepare` before any method that can create or split a block. Those methods are
/// `noexcept`, and rely on the store having spare records.
class Pool {
 public:
  Pool(BlockStore& store, Backend& backend, PoolTraits traits)
      : backend(backend), traits(traits), store_(store) {}
  Pool(Pool&&) = delete;
  virtual ~Pool() = default;

  /// Returns the segments to acquire from the backend, so that the pool can serve `request` and
  /// grows by about `size` bytes.
  virtual GrowthPlan plan(size_t /*request*/, size_t size, const sizing::Pressure&) const {
    return {.extents = {{.size = size}}};
  }

  /// Adds a new segment to the pool as free space.
  virtual void add(Segment& segment) noexcept {
    segment.first = &store_.make(segment, segment.extent.base, segment.extent.size);
    release(*segment.first);
  }

  /// Serves `request` from the free space that has just been added at `start`.
  virtual Block* take_at(Segment& segment, Address /*start*/, size_t request) noexcept = 0;

  /// Makes a block's space free again. The segment stays in the pool.
  virtual void release(Block& block) noexcept = 0;

  /// Forgets a segment and all its blocks, free or not.
  virtual void remove(Segment& segment) noexcept {
    for (Block* block = segment.first; block != nullptr; block = block->above) {
      if (is_free(block) && (traits.shared || segment.cached)) free_.erase(*block);
      store_.recycle(*block);
    }
  }

  /// Returns a block that starts at or below `address`, from which `Block::above` leads to the
  /// block that contains the address.
  virtual const Block* block_up_to(const Segment& segment, Address /*address*/) const noexcept {
    return segment.first;
  }

  // The remaining virtual methods matter only to a pool that chooses its own virtual addresses. See
  // mapped_pool.h.

  /// Returns the fewest bytes that the pool has to acquire for `request`, which may be below
  /// `size`.
  virtual size_t least_growth(size_t /*request*/, size_t size, const sizing::Pressure&) const {
    return size;
  }

  /// Gives the pool a range that the backend has reserved for `GrowthPlan::addresses_needed`.
  virtual void add_addresses(const Extent& /*range*/) {}

  /// Drops all reserved ranges, when the context is destroyed.
  virtual void forget_addresses() noexcept {}

  /// Call `claim` before acquiring an extent, and `unclaim` after releasing it or failing to
  /// acquire it. In between, no other plan uses the extent's addresses.
  virtual void claim(const Extent& /*extent*/) {}
  virtual void unclaim(const Extent& /*extent*/) noexcept {}

  /// Estimates how many bytes of this pool's segments in `idle` would be wasted if new blocks were
  /// placed in them. A block that reaches into a segment keeps the whole segment from being
  /// released.
  virtual size_t likely_overhang(const std::list<Segment>& /*idle*/) const noexcept { return 0; }

  size_t largest_free_block() const noexcept { return free_.largest(); }

  Backend& backend;
  const PoolTraits traits;

  // Inputs to the sizing rules. `Heap` and `PooledRequest` update them, and the pool itself
  // doesn't.
  size_t bytes_held = 0;
  size_t largest_request = 0;  ///< The largest footprint that the pool has had to grow for.

 protected:
  static bool is_free(const Block* block) noexcept {
    return block != nullptr && block->state == Block::State::free;
  }

  /// Shrinks `block` to `size` bytes, and returns a new free block for the space above it. The
  /// caller updates the free index.
  Block& split(Block& block, size_t size) noexcept {
    Block& rest = store_.make(*block.segment, block.address + size, block.size - size);
    rest.below = &block;
    rest.above = block.above;
    if (rest.above != nullptr) rest.above->below = &rest;
    block.above = &rest;
    block.size = size;
    return rest;
  }

  /// Extends `block` over its upper neighbour, and recycles the neighbour's record.
  void absorb_above(Block& block) noexcept {
    Block& gone = *block.above;
    block.size += gone.size;
    block.above = gone.above;
    if (block.above != nullptr) block.above->below = &block;
    store_.recycle(gone);
  }

  /// Frees `block`, merges it with its free neighbours, and puts the result in the free index.
  /// `merge(lower)` must join a block with its upper neighbour, as `absorb_above` does.
  void coalesce(Block& block, auto merge) noexcept {
    Block* merged = &block;
    if (is_free(block.above)) {
      free_.erase(*block.above);
      merge(block);
    }
    if (is_free(block.below)) {
      merged = block.below;
      free_.erase(*merged);
      merge(*merged);
    }
    merged->state = Block::State::free;
    free_.insert(*merged);
  }

  BlockStore& store_;
  FreeIndex free_;
};

}  // namespace spillway
