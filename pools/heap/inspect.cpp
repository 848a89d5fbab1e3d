#include "pools/heap/inspect.h"

#include <utility>

namespace spillway {
namespace {

/// Returns the live block whose requested bytes contain `address`, or null. Two searches take
/// turns. Walking up the segment's blocks is quick if the blocks are large. Looking up each aligned
/// address below `address` in the table of live blocks is quick if they are small.
const Block* live_block_around(const Segment& segment, Address address) {
  const Block* block = segment.pool->block_up_to(segment, address);
  for (Address step = round_down(address, sizing::small_alignment); address >= block->end();
       step -= sizing::small_alignment) {
    if (const Block* found = segment.heap->blocks.find(step)) {
      block = found;
      break;
    }
    block = block->above;
  }
  const bool is_live = block->state == Block::State::live;
  return is_live && address - block->address < block->requested() ? block : nullptr;
}

/// Returns the block that `location` describes, or null if that block has been freed since.
Block* still_live(const Arena& arena, const Location& location) ARENA_LOCKED {
  const Segment* segment = arena.segments.find(location.base);
  Block* block = segment != nullptr ? segment->heap->blocks.find(location.base) : nullptr;
  return block != nullptr && block->id == location.id ? block : nullptr;
}

}  // namespace

std::optional<Location> locate(Arena& arena, Address address) {
  if (!arena.segments.may_contain(address)) return std::nullopt;
  const Arena::Lock locked(arena);
  const Segment* segment = arena.segments.find(address);
  if (segment == nullptr) return std::nullopt;
  Location location{.segment = segment->extent,
                    .context = &segment->heap->backends.context,
                    .traits = segment->pool->backend.traits,
                    .listed_as = segment->listed_as,
                    .shared = segment->pool->traits.shared,
                    .evictable = segment->evictable};
  if (const Block* block = live_block_around(*segment, address)) {
    location.base = block->address;
    location.size = block->requested();
    location.id = block->id;
    location.synchronous = block->synchronous;
    location.stream_ordered = block->stream_ordered;
  }
  return location;
}

bool claim_segment_handle(Arena& arena, const Location& location) {
  const Arena::Lock locked(arena);
  Block* block = still_live(arena, location);
  if (block == nullptr || (location.shared && block->size < block->segment->extent.size))
    return false;
  if (location.shared) return !std::exchange(block->segment->handle_exported, true);
  block->segment->cached = false;
  return true;
}

void set_synchronous(Arena& arena, const Location& location, bool synchronous) {
  const Arena::Lock locked(arena);
  Block* block = still_live(arena, location);
  if (block == nullptr) return;
  block->synchronous = synchronous;
  if (synchronous && !location.shared) block->segment->cached = false;
}

/// There may be millions of segments and blocks, so the lock is held only to copy a batch of them.
std::vector<SegmentUse> map_fragmentation(Arena& arena) {
  constexpr size_t batch = 1024;
  std::vector<FragmentationMap::SegmentFacts> segments;
  for (Address from = 0; from != unlimited; arena.yield_to_waiters()) {
    if (segments.capacity() < segments.size() + batch)
      segments.reserve(2 * segments.size() + batch);
    const Arena::Lock locked(arena);
    for (size_t count = 0; count < batch; ++count) {
      const Segment* each = arena.segments.first_from(from);
      from = each != nullptr ? each->extent.end() : unlimited;
      if (each == nullptr) break;
      segments.push_back(
          {each->extent, each->listed_as, each->pool->traits.shared, each->blocks_in_use == 0});
    }
  }

  FragmentationMap map(std::move(segments));
  std::vector<FragmentationMap::Range> blocks;
  blocks.reserve(batch);
  for (BlockStore::Cursor cursor;; blocks.clear(), arena.yield_to_waiters()) {
    {
      const Arena::Lock locked(arena);
      const std::span<const Block> records = arena.store.next_records(cursor, batch);
      if (records.empty()) break;
      for (const Block& block : records) {
        if (block.state != Block::State::free) blocks.push_back({block.address, block.size});
      }
    }
    for (const FragmentationMap::Range& block : blocks) map.mark(block);
  }
  return map.segments();
}

}  // namespace spillway
