#include "pools/stats/fragmentation_map.h"

#include <algorithm>

namespace spillway {
namespace {

Address base_of(const auto& segment) { return segment.extent.base; }

char digit_for(size_t used, size_t size) {
  if (used == 0) return '0';
  return used >= size ? '9' : static_cast<char>('1' + used * 8 / size);
}

/// Keeps at most `most_segments` segments, those with the greatest `rank`.
void keep_the_most(auto& segments, auto rank) {
  if (segments.size() <= FragmentationMap::most_segments) return;
  std::ranges::nth_element(segments, segments.begin() + FragmentationMap::most_segments,
                           std::greater(), rank);
  segments.resize(FragmentationMap::most_segments);
}

}  // namespace

FragmentationMap::FragmentationMap(std::vector<SegmentFacts> segments)
    : whole_(std::move(segments)) {
  const auto has_gaps = [](const SegmentFacts& segment) { return segment.shared && !segment.idle; };
  std::ranges::copy_if(whole_, std::back_inserter(shared_), has_gaps);
  std::erase_if(whole_, has_gaps);
  keep_the_most(whole_, [](const SegmentFacts& segment) { return segment.extent.size; });
  std::ranges::sort(shared_, {}, base_of<SegmentFacts>);
  used_.resize(shared_.size());
}

void FragmentationMap::mark(Range block) noexcept {
  auto segment = std::ranges::upper_bound(
      shared_, block.start, {}, [](const SegmentFacts& each) { return each.extent.end(); });
  for (; segment != shared_.end() && segment->extent.base < block.start + block.size; ++segment) {
    mark(block, segment->extent, used_[static_cast<size_t>(segment - shared_.begin())]);
  }
}

void FragmentationMap::mark(Range block, const Extent& segment, Parts& used) noexcept {
  const size_t part_size = segment.size / used.size();
  const size_t end = std::min(block.start + block.size - segment.base, part_size * used.size());
  for (size_t at = saturating_sub(block.start, segment.base); at < end;) {
    const size_t part = at / part_size;
    const size_t next = std::min(end, (part + 1) * part_size);
    used[part] = std::min(part_size, used[part] + next - at);
    at = next;
  }
}

std::vector<SegmentUse> FragmentationMap::segments() const {
  std::vector<SegmentUse> segments;
  segments.reserve(whole_.size() + shared_.size());
  for (const SegmentFacts& segment : whole_) {
    segments.push_back({segment.extent, segment.kind, segment.idle ? 0 : segment.extent.size,
                        segment.idle ? "0" : "9"});
  }
  for (size_t at = 0; at < shared_.size(); ++at) {
    SegmentUse& segment = segments.emplace_back(SegmentUse{shared_[at].extent, shared_[at].kind});
    for (const size_t used : used_[at]) {
      segment.bytes_used += used;
      segment.map += digit_for(used, segment.extent.size / parts_of_a_shared_segment);
    }
  }
  keep_the_most(segments, [](const SegmentUse& segment) {
    return std::pair(segment.bytes_used == 0 ? 0 : segment.extent.size - segment.bytes_used,
                     segment.extent.size);
  });
  std::ranges::sort(segments, {}, base_of<SegmentUse>);
  return segments;
}

}  // namespace spillway
