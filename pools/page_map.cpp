#include "pools/page_map.h"

#include <algorithm>

#include "pools/allocator.h"

namespace spillway {
namespace {

Address base_of(const auto& page) { return page.extent.base; }

char digit_for(size_t used, size_t size) {
  if (used == 0) return '0';
  return used >= size ? '9' : static_cast<char>('1' + used * 8 / size);
}

/// Leaves those with the greatest `rank`.
void keep_the_most(auto& pages, auto rank) {
  if (pages.size() <= PageMap::most_pages) return;
  std::ranges::nth_element(pages, pages.begin() + PageMap::most_pages, std::greater(), rank);
  pages.resize(PageMap::most_pages);
}

}  // namespace

PageMap::PageMap(std::vector<PageFacts> pages) : whole_(std::move(pages)) {
  const auto has_gaps = [](const PageFacts& page) { return page.shared && !page.idle; };
  std::ranges::copy_if(whole_, std::back_inserter(shared_), has_gaps);
  std::erase_if(whole_, has_gaps);
  keep_the_most(whole_, [](const PageFacts& page) { return page.extent.size; });
  std::ranges::sort(shared_, {}, base_of<PageFacts>);
  used_.resize(shared_.size());
}

void PageMap::mark(Range block) noexcept {
  auto page = std::ranges::upper_bound(shared_, block.start, {},
                                       [](const PageFacts& each) { return each.extent.end(); });
  for (; page != shared_.end() && page->extent.base < block.start + block.size; ++page) {
    mark(block, page->extent, used_[static_cast<size_t>(page - shared_.begin())]);
  }
}

void PageMap::mark(Range block, const Extent& page, Parts& used) noexcept {
  const size_t part_size = page.size / used.size();
  const size_t end = std::min(block.start + block.size - page.base, part_size * used.size());
  for (size_t at = left_after(block.start, page.base); at < end;) {
    const size_t part = at / part_size;
    const size_t next = std::min(end, (part + 1) * part_size);
    used[part] = std::min(part_size, used[part] + next - at);
    at = next;
  }
}

std::vector<PageUse> PageMap::pages() const {
  std::vector<PageUse> pages;
  pages.reserve(whole_.size() + shared_.size());
  for (const PageFacts& page : whole_) {
    pages.push_back(
        {page.extent, page.kind, page.idle ? 0 : page.extent.size, page.idle ? "0" : "9"});
  }
  for (size_t at = 0; at < shared_.size(); ++at) {
    PageUse& page = pages.emplace_back(PageUse{shared_[at].extent, shared_[at].kind});
    for (const size_t used : used_[at]) {
      page.bytes_used += used;
      page.map += digit_for(used, page.extent.size / parts_of_a_shared_page);
    }
  }
  keep_the_most(pages, [](const PageUse& page) {
    return std::pair(page.bytes_used == 0 ? 0 : page.extent.size - page.bytes_used,
                     page.extent.size);
  });
  std::ranges::sort(pages, {}, base_of<PageUse>);
  return pages;
}

/// There may be millions of pages and blocks, so the lock is held only to copy a batch of them.
std::vector<PageUse> Allocator::map_pages() {
  constexpr size_t batch = 1024;
  std::vector<PageMap::PageFacts> pages;
  for_each_heap([&](const Heap& heap) {
    for (Address from = 0; from != unlimited;) {
      if (pages.capacity() < pages.size() + batch) pages.reserve(2 * pages.size() + batch);
      {
        const std::lock_guard locked(lock_);
        from = heap.visit_pages(from, batch, [&](const Page& page) {
          pages.push_back(
              {page.extent, page.listed_as, heap.is_shared(page), page.blocks_in_use == 0});
        });
      }
      lock_.give_way();
    }
  });

  PageMap map(std::move(pages));
  std::vector<PageMap::Range> blocks;
  blocks.reserve(batch);
  for (BlockStore::Cursor cursor;; blocks.clear()) {
    {
      const std::lock_guard locked(lock_);
      const std::span<const Block> records = store_.next_records(cursor, batch);
      if (records.empty()) break;
      for (const Block& block : records) {
        if (block.state != Block::State::free) blocks.push_back({block.address, block.size});
      }
    }
    for (const PageMap::Range& block : blocks) map.mark(block);
    lock_.give_way();
  }
  return map.pages();
}

}  // namespace spillway
