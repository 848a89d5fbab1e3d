// The IPC handles that this process has opened. The driver maps whole segments, and counts how
// often each has been opened, so the slices of one segment share its mapping.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <optional>

#include "interpose/driver/driver.h"
#include "pools/base/spin_lock.h"

namespace spillway {

struct Import {
  Address base = 0;     ///< What the program was given.
  Address segment = 0;  ///< What the driver gave.
  size_t size = 0;      ///< 0 unless it was opened by a token.
  CUipcMemHandle handle{};
  CUcontext context = nullptr;
  std::uint64_t id = 0;  ///< The same for every opening of one handle.
};

class Imports {
 public:
  /// Once for each opening. Gives it its id.
  void add(Import import) {
    const LockGuard locked(lock_);
    const auto [first, end] = imports_.equal_range(import.base);
    const auto twin = std::find_if(first, end, [&](const auto& entry) {
      return std::memcmp(&entry.second.handle, &import.handle, sizeof import.handle) == 0;
    });
    import.id = twin != end ? twin->second.id : ++last_id_;
    imports_.emplace(import.base, import);
    if (import.size > 0) any_slice_ = true;
  }

  /// Takes out one opening of `base`, the context's own if there is one.
  std::optional<Import> take(Address base, CUcontext context) {
    const LockGuard locked(lock_);
    const auto [first, end] = imports_.equal_range(base);
    if (first == end) return std::nullopt;
    const auto own = std::find_if(
        first, end, [&](const auto& entry) { return entry.second.context == context; });
    return imports_.extract(own != end ? own : first).mapped();
  }

  void put_back(const Import& import) {
    const LockGuard locked(lock_);
    imports_.emplace(import.base, import);
  }

  bool has_segment(Address segment) {
    const LockGuard locked(lock_);
    const auto first = imports_.lower_bound(segment);
    return first != imports_.end() && first->second.segment == segment;
  }

  /// The slice that `address` lies in.
  /// Slices overlap where the exporter has freed one that is still open here, as it does under
  /// UCX's cache of mappings. The one opened last is the one that is live.
  std::optional<Import> slice_around(Address address) {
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

  void forget(CUcontext ended) {
    const LockGuard locked(lock_);
    std::erase_if(imports_, [&](const auto& entry) { return entry.second.context == ended; });
  }

 private:
  std::atomic<bool> any_slice_{false};
  SpinLock lock_;
  std::multimap<Address, Import> imports_ GUARDED_BY(lock_);
  std::uint64_t last_id_ GUARDED_BY(lock_) = 0;
};

}  // namespace spillway
