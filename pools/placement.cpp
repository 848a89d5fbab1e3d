// Where a mapped pool maps more, for a request that none of its gaps can serve.
#include "pools/mapped_pool.h"

namespace spillway {

std::optional<Placement> MappedPool::place(size_t request, size_t ahead,
                                           const sizing::Pressure& device) const {
  const size_t size = round_up(request, alignment_);
  const size_t granule_size = sizing::granule_size(request, device);
  const auto unmapped = [&](Address start) {
    size_t bytes = 0;
    for (const Span& hole : holes_in({start, round_up(start + size, sizing::granule)})) {
      bytes += hole.end - hole.start;
    }
    return bytes;
  };

  const Extent* best_range = nullptr;
  Span best;
  size_t least = unlimited;
  for (const Extent& range : ranges_) {
    for (const Span& span : spans_in(range)) {
      if (span.end - span.start < size) continue;
      if (const size_t bytes = unmapped(span.start); bytes < least) {
        least = bytes;
        best = span;
        best_range = &range;
      }
    }
  }
  if (best_range == nullptr) return std::nullopt;

  Placement placement{.start = best.start};
  const size_t repeats = least > 0 ? 1 + ahead / size : 1;
  const Address end = std::min(round_up(best.start + repeats * size, sizing::granule), best.end);
  for (const Span& hole : holes_in({best.start, end})) {
    for (Address at = hole.start; at < hole.end; at = placement.granules.back().end()) {
      const size_t bytes = std::min(granule_size, hole.end - at);
      placement.granules.push_back({.base = at, .size = bytes, .lifetime = best_range->lifetime});
      placement.bytes += bytes;
    }
  }
  return placement;
}

/// Only those with a whole idle granule or a hole in them, as `take` has looked at other gaps.
std::vector<MappedPool::Span> MappedPool::spans_in(const Extent& range) const {
  const auto gap_at = [this](const Page* granule, Address address) -> const Block* {
    if (granule == nullptr || granule->pool == nullptr) return nullptr;
    const Block& block = block_at(*granule, address);
    return is_free(&block) ? &block : nullptr;
  };
  std::vector<Span> spans;
  const Page* lower = nullptr;
  const auto close = [&](const Page* upper) {
    Span span{lower != nullptr ? lower->extent.end() : range.base,
              upper != nullptr ? upper->extent.base : range.end()};
    if (span.start < span.end) {
      if (const Block* gap = gap_at(lower, span.start - 1)) span.start = gap->address;
      if (const Block* gap = gap_at(upper, span.end)) span.end = gap->end();
      spans.push_back(span);
    }
    lower = upper;
  };
  const auto end = granules_.lower_bound(range.end());
  for (auto each = granules_.lower_bound(range.base); each != end; ++each) {
    if (each->second->blocks_in_use > 0 || each->second->pool == nullptr) close(each->second);
  }
  close(nullptr);
  return spans;
}

std::vector<MappedPool::Span> MappedPool::holes_in(Span span) const {
  std::vector<Span> holes;
  const Page* first = granule_at(span.start);
  Address at = first != nullptr ? first->extent.end() : span.start;
  for (auto next = granules_.lower_bound(at); at < span.end; at = (next++)->second->extent.end()) {
    const Address end = next == granules_.end() ? span.end : std::min(next->first, span.end);
    if (at < end) holes.push_back({at, end});
    if (end == span.end) break;
  }
  return holes;
}

}  // namespace spillway
