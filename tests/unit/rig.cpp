#include "tests/unit/rig.h"

namespace spillway::test {
namespace {

bool is_free(const Block& block) { return block.state == Block::State::free; }

bool adjoins_the_next(const Block& block) {
  return block.above->address == block.end() && block.above->below == &block &&
         !(is_free(block) && is_free(*block.above));
}

/// `block` comes as the one that holds the segment's base, if a run of segments goes on there, and
/// is left as the one that holds its end.
bool is_tiled(const Segment& segment, const Block*& block, size_t& live) {
  const Extent& extent = segment.extent;
  if (block == nullptr) {
    block = segment.first;
    if (block == nullptr || block->address != extent.base || block->below != nullptr) return false;
  }
  size_t in_use = 0;
  const Block* first = nullptr;
  for (; block != nullptr && block->address < extent.end(); block = block->above) {
    in_use += is_free(*block) ? 0 : 1;
    if (block->address >= extent.base) {
      const bool is_live = block->state == Block::State::live;
      if (block->segment != &segment) return false;
      if (segment.heap->blocks.find(block->address) != (is_live ? block : nullptr)) return false;
      if (first == nullptr) first = block;
      live += is_live ? 1 : 0;
    }
    if (block->end() > extent.end()) break;
    if (block->above == nullptr ? block->end() != extent.end() : !adjoins_the_next(*block)) {
      return false;
    }
  }
  return in_use == segment.blocks_in_use && first == segment.first &&
         (block != nullptr) == (segment.next != nullptr);
}

bool do_segments_add_up(Arena& arena, size_t live_blocks) {
  const Arena::Lock locked(arena);
  Occupancy seen;
  size_t idle_segments = 0;
  size_t live = 0;
  const Block* block = nullptr;
  for (Address from = 0; const Segment* segment = arena.segments.first_from(from);) {
    from = segment->extent.end();
    if (!is_tiled(*segment, block, live)) return false;
    if (segment->next != nullptr && segment->next != arena.segments.find(from)) return false;
    if (segment->blocks_in_use > 0) seen.busy.now += segment->device_bytes();
    if (segment->blocks_in_use == 0) ++idle_segments;
  }
  for (const Heap& heap : arena.heaps) {
    for (const auto* list : {&heap.idle, &heap.idle_reserved, &heap.idle_on_host}) {
      for (const Segment& segment : *list) {
        if (segment.blocks_in_use > 0) return false;
        seen.idle += segment.device_bytes();
        if (list == &heap.idle_reserved) seen.reserved_idle += segment.extent.size;
        --idle_segments;
      }
    }
  }
  const Occupancy& kept = arena.occupancy;
  return idle_segments == 0 && live == live_blocks && seen.busy.now == kept.busy.now &&
         seen.idle == kept.idle && seen.reserved_idle == kept.reserved_idle;
}

}  // namespace

bool Rig::invariant() {
  const DeviceUsage usage = allocator.usage();
  size_t blocks = 0;
  size_t reserved = 0;
  for (const PoolUsage& pool : usage.pools) {
    blocks += pool.blocks.number_allocs;
    reserved += pool.bytes_reserved;
  }
  return do_segments_add_up(allocator.arena(), blocks) && reserved == usage.bytes_reserved.now &&
         reserved <= allocator.limit();
}

}  // namespace spillway::test
