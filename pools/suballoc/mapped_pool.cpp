#include "pools/suballoc/mapped_pool.h"

namespace spillway {

/// Removing a segment from the middle of a free block splits that block twice, which takes two
/// block records. `remove` must not fail, so `add` sets those records aside in advance.
static constexpr size_t records_for_removal = 2;

Block* MappedPool::take(size_t request, FreeIndex::Search search) noexcept {
  const size_t size = round_up(request, alignment_);
  Block* gap = free_.find(size, unlimited, search);
  if (gap == nullptr) return nullptr;
  // Put a large block next to the older of the gap's two neighbours (the lower id). That neighbour
  // is more likely to stay, so the rest of the gap can merge when the younger one is freed.
  const bool at_the_top = request > sizing::largest_small && gap->above != nullptr &&
                          (gap->below == nullptr || gap->above->id < gap->below->id);
  return &carve(*gap, at_the_top ? gap->end() - size : gap->address, size);
}

GrowthPlan MappedPool::plan(size_t request, size_t size, const sizing::Pressure& device) const {
  GrowthPlan plan = space_.place(round_up(request, alignment_), size - request,
                                 sizing::mapped_segment_size(request, device));
  if (plan.block == 0) plan.addresses_needed = sizing::range_size(device_bytes_);
  return plan;
}

size_t MappedPool::least_growth(size_t request, size_t /*size*/,
                                const sizing::Pressure& device) const {
  const GrowthPlan least = plan(request, request, device);
  return least.block != 0 ? least.bytes() : request;
}

void MappedPool::add(Segment& segment) noexcept {
  Block& block = store_.make(segment, segment.extent.base, segment.extent.size);
  store_.set_aside(records_for_removal);
  if (Segment* lower = space_.segment_at(block.address - 1)) {
    block.below = &space_.block_at(block.address - 1);
    block.below->above = &block;
    lower->next = &segment;
  }
  if (Segment* upper = space_.segment_at(block.end())) {
    block.above = upper->first;
    block.above->below = &block;
    segment.next = upper;
  }
  segment.first = &block;
  space_.set_segment(segment.extent.base, &segment);
  release(block);
}

Block* MappedPool::take_at(Segment& /*segment*/, Address start, size_t request) noexcept {
  const size_t size = round_up(request, alignment_);
  Block& gap = space_.block_at(start);
  return is_free(&gap) && gap.end() - start >= size ? &carve(gap, start, size) : nullptr;
}

void MappedPool::release(Block& block) noexcept {
  coalesce(block, [this](Block& lower) { merge_with_above(lower); });
}

void MappedPool::remove(Segment& segment) noexcept {
  store_.put_back(records_for_removal);
  const Address base = segment.extent.base;
  Block& gone = carve(space_.block_at(base), base, segment.extent.size);
  if (gone.below != nullptr) gone.below->above = nullptr;
  if (gone.above != nullptr) gone.above->below = nullptr;
  store_.recycle(gone);
  if (Segment* lower = space_.segment_at(base - 1)) lower->next = nullptr;
  space_.set_segment(base, nullptr);
}

/// Assumes the worst case for each run of adjacent idle segments: the last block placed in the run
/// reaches only one granule into the run's largest segment, and keeps all of that segment mapped.
size_t MappedPool::likely_overhang(const std::list<Segment>& idle) const noexcept {
  const auto is_idle = [](const Segment* each) { return each && each->blocks_in_use == 0; };
  size_t bytes = 0;
  for (const Segment& first : idle) {
    if (first.pool != this || is_idle(space_.segment_at(first.extent.base - 1))) continue;
    size_t largest = 0;
    for (const Segment* each = &first; is_idle(each); each = each->next) {
      largest = std::max(largest, each->extent.size);
    }
    bytes += largest - sizing::granule;
  }
  return bytes;
}

Block& MappedPool::carve(Block& gap, Address start, size_t size) noexcept {
  free_.erase(gap);
  Block& block = start == gap.address ? gap : cut(gap, start - gap.address);
  if (&block != &gap) free_.insert(gap);
  if (block.size > size) free_.insert(cut(block, size));
  return block;
}

Block& MappedPool::cut(Block& block, size_t size) noexcept {
  Block& rest = split(block, size);
  while (rest.address >= rest.segment->extent.end()) rest.segment = rest.segment->next;
  if (rest.segment != block.segment) rest.segment->first = &rest;
  return rest;
}

void MappedPool::merge_with_above(Block& block) noexcept {
  const Block& gone = *block.above;
  if (gone.segment->first == &gone) {
    const bool followed = gone.above != nullptr && gone.above->segment == gone.segment;
    gone.segment->first = followed ? gone.above : nullptr;
  }
  absorb_above(block);
}

}  // namespace spillway
