// The importing side of legacy CUDA IPC: the handles that this process has opened with
// `cuIpcOpenMemHandle`.
//
// A handle may name a "slice", a block that shares its segment with others in the exporter
// (records.h). The driver maps whole segments and reference-counts each mapping, so all the slices
// of one segment share a mapping.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <optional>

#include "interpose/driver/driver.h"
#include "pools/base/spin_lock.h"

namespace spillway {

/// One successful call of `cuIpcOpenMemHandle`.
struct Import {
  /// The pointer that the program was given.
  Address base = 0;

  /// The pointer that the driver returned, which is the start of the mapped segment.
  Address segment = 0;

  /// The size of the slice, or 0 if the handle was the driver's own and not a token.
  size_t size = 0;
  CUipcMemHandle handle{};
  CUcontext context = nullptr;

  /// Shared by all open imports of one handle. A slice's buffer id (CU_POINTER_ATTRIBUTE_BUFFER_ID)
  /// is derived from it.
  std::uint64_t id = 0;
};

class Imports {
 public:
  /// Records an import and assigns its `id`. Call this for every open, even of the same handle.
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

  /// Removes and returns one import at `base`, preferring one that `context` opened. Returns
  /// nothing if there is none.
  std::optional<Import> take(Address base, CUcontext context) {
    const LockGuard locked(lock_);
    const auto [first, end] = imports_.equal_range(base);
    if (first == end) return std::nullopt;
    const auto own = std::find_if(
        first, end, [&](const auto& entry) { return entry.second.context == context; });
    return imports_.extract(own != end ? own : first).mapped();
  }

  /// Undoes `take`, after the driver has failed to close the handle.
  void put_back(const Import& import) {
    const LockGuard locked(lock_);
    imports_.emplace(import.base, import);
  }

  /// Returns whether any open import lies in the segment that is mapped at `segment`.
  bool has_segment(Address segment) {
    const LockGuard locked(lock_);
    const auto first = imports_.lower_bound(segment);
    return first != imports_.end() && first->second.segment == segment;
  }

  /// Returns the imported slice that contains `address`, if any.
  ///
  /// Slices can overlap, if the exporter has freed one and reused its memory while it is still open
  /// here, as happens with UCX's cache of mappings. The most recently opened slice is the live one.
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

  /// Drops the imports of a context that has been destroyed.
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
