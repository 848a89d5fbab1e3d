// The pages of one context that are smaller than a granule. The driver packs those side by side, so
// a new one takes a whole granule from the device or nothing at all. Their addresses show which.
#pragma once

#include <map>

#include "pools/sizing.h"

namespace spillway {

class PackedPages {
 public:
  using Entry = std::map<Address, size_t>;

  /// Made apart, so that `add` can't fail.
  static Entry entry_for(const Extent& page) { return {{page.base, page.size}}; }

  void add(Entry entry) noexcept {
    const auto [base, size] = *entry.begin();
    if (!has_page_in_granule_of(base)) {
      slack_ += sizing::granule;
      note_new_gap(base);
    }
    slack_ -= size;
    pages_.merge(entry);
  }

  /// Does nothing for a page that was never added.
  void remove(const Extent& page) noexcept {
    if (pages_.erase(page.base) == 0) return;
    slack_ += page.size;
    if (!has_page_in_granule_of(page.base)) slack_ -= sizing::granule;
    note_new_gap(page.base);
  }

  /// What the driver holds in these pages' granules beyond the pages themselves.
  size_t slack() const noexcept { return slack_; }

  /// Whether a page of this size fits between the others.
  bool has_gap_for(size_t size) noexcept {
    if (size > largest_gap_bound_) return false;
    const auto likeliest = pages_.lower_bound(likeliest_granule_);
    if (find_gap(likeliest, pages_.end(), size) || find_gap(pages_.begin(), likeliest, size)) {
      return true;
    }
    largest_gap_bound_ = size - 1;
    return false;
  }

 private:
  bool has_page_in_granule_of(Address address) const noexcept {
    const Address granule = round_down(address, sizing::granule);
    const auto next = pages_.lower_bound(granule);
    return next != pages_.end() && next->first < granule + sizing::granule;
  }

  void note_new_gap(Address near) noexcept {
    likeliest_granule_ = round_down(near, sizing::granule);
    largest_gap_bound_ = sizing::granule;
  }

  /// `page` is the first of its granule.
  bool find_gap(Entry::const_iterator page, Entry::const_iterator last, size_t size) noexcept {
    while (page != last) {
      const Address granule = round_down(page->first, sizing::granule);
      size_t largest = 0;
      Address end = granule;
      for (; page != last && page->first < granule + sizing::granule; ++page) {
        largest = std::max(largest, page->first - end);
        end = page->first + page->second;
      }
      if (std::max(largest, left_after(granule + sizing::granule, end)) >= size) {
        likeliest_granule_ = granule;
        return true;
      }
    }
    return false;
  }

  Entry pages_;
  size_t slack_ = 0;

  // These two save most searches from visiting every page.
  Address likeliest_granule_ = 0;
  size_t largest_gap_bound_ = 0;
};

}  // namespace spillway
