#include "pools/suballoc/address_space.h"

namespace spillway {

/// The last granule of each range stays unused. Otherwise a block could extend into another range
/// that the driver happened to reserve directly after this one.
void AddressSpace::add_range(const Extent& range) {
  ranges_.emplace_back(range).size -= sizing::granule;
}

void AddressSpace::unclaim(const Extent& extent) noexcept {
  const auto found = claimed_.find(extent.base);
  if (found != claimed_.end() && found->second.extent.lifetime == extent.lifetime) {
    claimed_.erase(found);
  }
}

Segment* AddressSpace::segment_at(Address address) const noexcept {
  const auto above = claimed_.upper_bound(address);
  if (above == claimed_.begin()) return nullptr;
  const auto& [extent, segment] = std::prev(above)->second;
  return address < extent.end() ? segment : nullptr;
}

Block* AddressSpace::block_up_to(Address address) const noexcept {
  // Walk down, because no block starts in a segment that lies wholly inside a large block.
  for (auto each = claimed_.upper_bound(address);;) {
    Block* first = (--each)->second.segment->first;
    if (first != nullptr && first->address <= address) return first;
  }
}

Block& AddressSpace::block_at(Address address) const noexcept {
  Block* block = block_up_to(address);
  while (address >= block->end()) block = block->above;
  return *block;
}

GrowthPlan AddressSpace::place(size_t size, size_t ahead, size_t segment_size) const {
  Span best;
  std::uint64_t lifetime = 0;
  size_t fewest_unmapped_bytes = unlimited;
  for (const Extent& range : ranges_) {
    for (const Span& span : unused_in(range)) {
      if (span.end - span.start < size) continue;
      size_t bytes = 0;
      for (const Span& hole :
           unmapped_in({span.start, round_up(span.start + size, sizing::granule)})) {
        bytes += hole.end - hole.start;
      }
      if (bytes >= fewest_unmapped_bytes) continue;
      fewest_unmapped_bytes = bytes;
      best = span;
      lifetime = range.lifetime;
    }
  }

  GrowthPlan plan{.block = best.start};
  const size_t repeats = fewest_unmapped_bytes > 0 ? 1 + ahead / size : 1;
  const Address end = std::min(round_up(best.start + repeats * size, sizing::granule), best.end);
  for (const Span& hole : unmapped_in({best.start, end})) {
    for (Address at = hole.start; at < hole.end; at = plan.extents.back().end()) {
      const size_t bytes = std::min(segment_size, hole.end - at);
      plan.extents.push_back({.base = at, .size = bytes, .lifetime = lifetime});
    }
  }
  return plan;
}

/// A free block that neither covers a whole segment nor touches a hole is left out, because the
/// pool has already searched its free blocks before it plans to grow.
std::vector<AddressSpace::Span> AddressSpace::unused_in(const Extent& range) const {
  const auto gap_at = [this](Address address) -> const Block* {
    const Block* block = segment_at(address) != nullptr ? &block_at(address) : nullptr;
    return block != nullptr && block->state == Block::State::free ? block : nullptr;
  };
  std::vector<Span> spans;
  Address start = range.base;
  const auto end_span_at = [&](Address end) {
    if (start >= end) return;
    const Block* below = gap_at(start - 1);
    const Block* above = gap_at(end);
    spans.push_back({below ? below->address : start, above ? above->end() : end});
  };
  const auto last = claimed_.lower_bound(range.end());
  for (auto each = claimed_.lower_bound(range.base); each != last; ++each) {
    const auto& [extent, segment] = each->second;
    if (segment != nullptr && segment->blocks_in_use == 0) continue;
    end_span_at(extent.base);
    start = extent.end();
  }
  end_span_at(range.end());
  return spans;
}

std::vector<AddressSpace::Span> AddressSpace::unmapped_in(Span span) const {
  std::vector<Span> holes;
  const Segment* first = segment_at(span.start);
  Address at = first != nullptr ? first->extent.end() : span.start;
  for (auto next = claimed_.lower_bound(at); at < span.end; at = (next++)->second.extent.end()) {
    const Address end = next == claimed_.end() ? span.end : std::min(next->first, span.end);
    if (at < end) holes.push_back({at, end});
    if (end == span.end) break;
  }
  return holes;
}

}  // namespace spillway
