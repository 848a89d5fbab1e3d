// A pool divides the segments that it is given into blocks. It takes no lock and calls no backend.
#pragma once

#include "pools/core/block_store.h"
#include "pools/suballoc/free_index.h"

namespace spillway {

/// All that a policy may know about a pool.
struct PoolTraits {
  PoolKind listed_as = PoolKind::unpooled;
  bool shared = false;     ///< A segment may hold several blocks.
  bool cached = true;      ///< Its idle segments are worth keeping, if its backend's are.
  bool reserved = false;   ///< Its idle segments are released last, and only on a full device.
  bool set_apart = false;  ///< Its segments have no influence on the size of other pools'.
  bool one_off = false;    ///< Once released, its segments don't count in the peak that is cached.
};

/// `BlockStore::prepare` comes before each call that makes blocks.
class Pool {
 public:
  Pool(BlockStore& store, Backend& backend, PoolTraits traits)
      : backend(backend), traits(traits), store_(store) {}
  Pool(Pool&&) = delete;
  virtual ~Pool() = default;

  /// What to ask the backend for, to serve `request` and grow by about `size` bytes.
  virtual GrowthPlan plan(size_t /*request*/, size_t size, const sizing::Pressure&) const {
    return {.extents = {{.size = size}}};
  }

  /// Takes over a new segment, as free space.
  virtual void add(Segment& segment) noexcept {
    segment.first = &store_.make(segment, segment.extent.base, segment.extent.size);
    release(*segment.first);
  }

  /// Serves `request` from the free space that has just been added at `start`.
  virtual Block* take_at(Segment& segment, Address /*start*/, size_t request) noexcept = 0;

  virtual void release(Block& block) noexcept = 0;

  /// Forgets a segment and all its blocks, free or not.
  virtual void remove(Segment& segment) noexcept {
    for (Block* block = segment.first; block != nullptr; block = block->above) {
      if (is_free(block) && (traits.shared || segment.cached)) free_.erase(*block);
      store_.recycle(*block);
    }
  }

  /// A block at or below `address`, from which `Block::above` leads to the one that holds it.
  virtual const Block* block_up_to(const Segment& segment, Address /*address*/) const noexcept {
    return segment.first;
  }

  // The rest is for a pool that picks its own addresses. See mapped_pool.h.

  /// How much `plan` would ask for at the least, where that can be less than `size`.
  virtual size_t least_growth(size_t /*request*/, size_t size, const sizing::Pressure&) const {
    return size;
  }
  virtual void add_addresses(const Extent& /*range*/) {}
  virtual void forget_addresses() noexcept {}

  /// No plan uses an extent's addresses from before it is acquired until after it is released.
  virtual void claim(const Extent& /*extent*/) {}
  virtual void unclaim(const Extent& /*extent*/) noexcept {}

  /// How much of its segments among `idle` new blocks may keep busy without filling.
  virtual size_t likely_overhang(const std::list<Segment>& /*idle*/) const noexcept { return 0; }

  size_t largest_free_block() const noexcept { return free_.largest(); }

  Backend& backend;
  const PoolTraits traits;
  size_t bytes_held = 0;       ///< The heap keeps these two, for the sizing rules.
  size_t largest_request = 0;  ///< The largest footprint that the pool has had to grow for.

 protected:
  static bool is_free(const Block* block) noexcept {
    return block != nullptr && block->state == Block::State::free;
  }

  /// Leaves `block` with `size` bytes, and returns the rest.
  Block& split(Block& block, size_t size) noexcept {
    Block& rest = store_.make(*block.segment, block.address + size, block.size - size);
    rest.below = &block;
    rest.above = block.above;
    if (rest.above != nullptr) rest.above->below = &rest;
    block.above = &rest;
    block.size = size;
    return rest;
  }

  void absorb_above(Block& block) noexcept {
    Block& gone = *block.above;
    block.size += gone.size;
    block.above = gone.above;
    if (block.above != nullptr) block.above->below = &block;
    store_.recycle(gone);
  }

  /// Frees a block and joins it with its free neighbours. `merge` works as `absorb_above` does.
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
