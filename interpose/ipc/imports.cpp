#include "interpose/ipc/imports.h"

#include <algorithm>
#include <cstring>

namespace spillway {

void Imports::add(Import import) {
  const LockGuard locked(lock_);
  const auto [first, end] = imports_.equal_range(import.base);
  const auto twin = std::find_if(first, end, [&](const auto& entry) {
    return std::memcmp(&entry.second.handle, &import.handle, sizeof import.handle) == 0;
  });
  import.id = twin != end ? twin->second.id : ++last_id_;
  imports_.emplace(import.base, import);
  if (import.size > 0) any_slice_ = true;
}

std::optional<Import> Imports::take(Address base, CUcontext context) {
  const LockGuard locked(lock_);
  const auto [first, end] = imports_.equal_range(base);
  if (first == end) return std::nullopt;
  const auto own =
      std::find_if(first, end, [&](const auto& entry) { return entry.second.context == context; });
  return imports_.extract(own != end ? own : first).mapped();
}

void Imports::put_back(const Import& import) {
  const LockGuard locked(lock_);
  imports_.emplace(import.base, import);
}

bool Imports::has_segment(Address segment) {
  const LockGuard locked(lock_);
  const auto first = imports_.lower_bound(segment);
  return first != imports_.end() && first->second.segment == segment;
}

/// Slices overlap where the exporter has freed one that is still open here, as it does under UCX's
/// cache of mappings. The one opened last is the one that is live.
std::optional<Import> Imports::slice_around(Address address) {
  if (!any_slice_.load(std::memory_order_acquire)) return std::nullopt;
  const LockGuard locked(lock_);
  const Import* newest = nullptr;
  const auto nearest = std::make_reverse_iterator(imports_.upper_bound(address));
  for (auto each = nearest; each != imports_.rend(); ++each) {
    const Import& import = each->second;
    if (import.segment != nearest->second.segment) break;
    const bool newer = newest == nullptr || import.id > newest->id;
    if (newer && address - import.base < import.size) newest = &import;
  }
  return newest != nullptr ? std::optional(*newest) : std::nullopt;
}

void Imports::forget(CUcontext ended) {
  const LockGuard locked(lock_);
  std::erase_if(imports_, [&](const auto& entry) { return entry.second.context == ended; });
}

}  // namespace spillway
