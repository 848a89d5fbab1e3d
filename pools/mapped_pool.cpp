#include "pools/mapped_pool.h"

#include <utility>

namespace spillway {
namespace {

/// Evicting a granule may cut a gap twice, and can't fail.
constexpr size_t records_to_evict = 2;

/// The address is in the block or at its end, and the run goes on there.
Page& granule_in(const Block& block, Address address) noexcept {
  Page* granule = block.page;
  while (address >= granule->extent.end()) granule = granule->next;
  return *granule;
}

}  // namespace

Block* MappedPool::take(size_t request, FreeIndex::Search search) noexcept {
  const size_t size = round_up(request, alignment_);
  Block* gap = free_.find(size, unlimited, search);
  if (gap == nullptr) return nullptr;
  free_.erase(*gap);
  // A large block goes beside its older neighbour, which is the likelier to stay.
  const bool at_the_top = request > sizing::largest_small && gap->above != nullptr &&
                          (gap->below == nullptr || gap->above->id < gap->below->id);
  return &occupy(from(*gap, at_the_top ? gap->end() - size : gap->address), request);
}

Block* MappedPool::take_at(Address start, size_t request) noexcept {
  const Page* granule = granule_at(start);
  if (granule == nullptr) return nullptr;
  Block& gap = block_at(*granule, start);
  if (!is_free(&gap) || gap.end() - start < round_up(request, alignment_)) return nullptr;
  free_.erase(gap);
  return &occupy(from(gap, start), request);
}

void MappedPool::release(Block& block) noexcept {
  coalesce(block, [this](Block& lower) { merge_with_above(lower); });
}

/// Its last granule stays unused, so that no block runs on into a range that happens to follow.
void MappedPool::add_range(const Extent& range) {
  ranges_.push_back(range);
  ranges_.back().size -= sizing::granule;
}

void MappedPool::add(Page& granule) {
  store_.prepare();
  granules_.emplace(granule.extent.base, &granule);
  Block& block = store_.make(granule, granule.extent.base, granule.extent.size);
  store_.set_aside(records_to_evict);
  if (Page* lower = granule_at(block.address - 1)) {
    block.below = &block_at(*lower, block.address - 1);
    block.below->above = &block;
    lower->next = &granule;
  }
  if (Page* upper = granule_at(block.end())) {
    block.above = upper->first;
    block.above->below = &block;
    granule.next = upper;
  }
  granule.pool = this;
  granule.first = &block;
  release(block);
}

size_t MappedPool::likely_overhang() const noexcept {
  size_t bytes = 0;
  size_t largest_in_run = 0;
  for (const auto& [base, granule] : granules_) {
    if (granule->pool == nullptr || granule->blocks_in_use > 0) continue;
    largest_in_run = std::max(largest_in_run, granule->extent.size);
    if (granule->next == nullptr || granule->next->blocks_in_use > 0) {
      bytes += std::exchange(largest_in_run, 0) - sizing::granule;
    }
  }
  return bytes;
}

void MappedPool::evict(Page& granule) noexcept {
  store_.put_back(records_to_evict);
  Block& gap = block_at(granule, granule.extent.base);
  free_.erase(gap);
  Block& gone = from(gap, granule.extent.base);
  if (gone.size > granule.extent.size) free_.insert(cut(gone, granule.extent.size));
  if (gone.below != nullptr) gone.below->above = nullptr;
  if (gone.above != nullptr) gone.above->below = nullptr;
  store_.recycle(gone);
  if (Page* lower = granule_at(granule.extent.base - 1)) lower->next = nullptr;
  granule.pool = nullptr;
}

void MappedPool::vacate(const Page& granule) noexcept {
  const auto found = granules_.find(granule.extent.base);
  if (found != granules_.end() && found->second == &granule) granules_.erase(found);
}

void MappedPool::forget_ranges() noexcept {
  ranges_.clear();
  granules_.clear();
}

Page* MappedPool::granule_at(Address address) const noexcept {
  const auto above = granules_.upper_bound(address);
  if (above == granules_.begin()) return nullptr;
  Page* granule = std::prev(above)->second;
  return address < granule->extent.end() && granule->pool != nullptr ? granule : nullptr;
}

Block* MappedPool::starts_up_to(const Page& granule, Address address) const noexcept {
  auto each = granules_.find(granule.extent.base);
  while (each->second->first == nullptr || each->second->first->address > address) --each;
  return each->second->first;
}

Block& MappedPool::block_at(const Page& granule, Address address) const noexcept {
  Block* block = starts_up_to(granule, address);
  while (address >= block->end()) block = block->above;
  return *block;
}

Block& MappedPool::occupy(Block& block, size_t request) noexcept {
  const size_t size = round_up(request, alignment_);
  if (block.size > size) free_.insert(cut(block, size));
  block.state = Block::State::held;
  return block;
}

Block& MappedPool::from(Block& gap, Address start) noexcept {
  if (start == gap.address) return gap;
  Block& upper = cut(gap, start - gap.address);
  free_.insert(gap);
  return upper;
}

Block& MappedPool::cut(Block& block, size_t size) noexcept {
  Block& rest = split(block, size);
  rest.page = &granule_in(block, rest.address);
  if (rest.page != block.page) rest.page->first = &rest;
  return rest;
}

void MappedPool::merge_with_above(Block& block) noexcept {
  const Block& gone = *block.above;
  if (gone.page->first == &gone) {
    const bool followed = gone.above != nullptr && gone.above->page == gone.page;
    gone.page->first = followed ? gone.above : nullptr;
  }
  absorb_above(block);
}

bool MappedPool::invariant() const {
  const Block* block = nullptr;  // The one that holds the next granule's base, if a run goes on.
  for (const auto& [base, granule] : granules_) {
    if (granule->pool == nullptr) continue;
    if (granule->next != granule_at(granule->extent.end())) return false;
    if (block == nullptr) {
      block = granule->first;
      if (block == nullptr || block->address != base || block->below != nullptr) return false;
    }
    size_t in_use = 0;
    const Block* first = nullptr;
    for (; block != nullptr && block->address < granule->extent.end(); block = block->above) {
      in_use += is_free(block) ? 0 : 1;
      if (block->address >= base && block->page != granule) return false;
      if (block->address >= base && first == nullptr) first = block;
      if (block->end() > granule->extent.end()) break;
      if (block->above == nullptr ? block->end() != granule->extent.end() : !adjoins(*block)) {
        return false;
      }
    }
    if (in_use != granule->blocks_in_use || first != granule->first) return false;
    if ((block != nullptr) != (granule->next != nullptr)) return false;
  }
  return true;
}

}  // namespace spillway
