// What the program's threads have seen, in order, for the background thread to work through.
#pragma once

#include <array>
#include <atomic>
#include <cstring>
#include <span>
#include <vector>

#include "pools/base/spin_lock.h"
#include "pools/core/use_sink.h"
#include "report/base/background_thread.h"

namespace spillway {

struct UseEvent {
  enum class Kind : std::uint8_t {
    launch,
    range,
    tensor,
    tensor_freed,
    added,
    removed,
    moved,
    tensors_void
  };

  Kind kind{};
  Region::Kind region_kind{};
  SiteId site = no_site;
  int device = 0;
  Address address = 0;  ///< For a launch, its kernel.
  size_t size = 0;      ///< For a launch, how many of the batch's pointers are its own.
  size_t host_bytes = 0;
  std::uint64_t serial = 0;
};

struct UseBatch {
  void clear() noexcept {
    events.clear();
    pointers.clear();
    has_lost_tensors = false;
  }

  std::vector<UseEvent> events;
  std::vector<Address> pointers;
  bool has_lost_tensors = false;
};

/// The addresses that any region has ever had.
class WatchedAddresses {
 public:
  void include(const Region& region) noexcept {
    low_ = std::min(low_, region.base);
    high_ = std::max(high_, region.base + region.size);
  }

  /// Adds each aligned word that falls among them. The bytes lie at `offset` in their struct.
  void scan(const void* bytes, size_t size, size_t offset, std::vector<Address>& found) const {
    for (size_t at = -offset % sizeof(Address); at + sizeof(Address) <= size;
         at += sizeof(Address)) {
      Address word = 0;
      std::memcpy(&word, static_cast<const char*>(bytes) + at, sizeof word);
      if (word >= low_ && word < high_) found.push_back(word);
    }
  }

 private:
  Address low_ = unlimited;
  Address high_ = 0;
};

/// A launch never waits for the background thread, and never fails for the log: it is left out.
class UseLog {
 public:
  static constexpr size_t most_events = 65536;

  /// Whether any device is so full that launches are worth looking at.
  static bool is_watching() noexcept { return watched_devices.load(std::memory_order_relaxed) > 0; }
  static inline std::atomic<int> watched_devices{0};

  void add(const UseEvent& event) noexcept try {
    const LockGuard locked(lock_);
    if (event.kind == UseEvent::Kind::added) addresses_.include({event.address, event.size});
    const bool is_watched = is_watching();
    if (!is_watched && hold_back(event)) return;
    if (event.kind < UseEvent::Kind::added && is_full()) {
      batch_.has_lost_tensors |= event.kind != UseEvent::Kind::range;
    } else {
      if (event.kind != UseEvent::Kind::removed || is_watched) release_held_back();
      push(event);
    }
  } catch (const std::exception&) {
    // A region that was missed doesn't move, and one whose end was is replaced by the next.
  }

  /// `find(addresses, pointers)` appends the kernel's pointers. It runs under the log's lock.
  void add_launch(std::uint64_t kernel, auto find) noexcept try {
    const LockGuard locked(lock_);
    if (is_full()) return;
    release_held_back();
    const size_t before = batch_.pointers.size();
    find(addresses_, batch_.pointers);
    if (batch_.pointers.size() == before) return;
    push({.kind = UseEvent::Kind::launch,
          .address = kernel,
          .size = batch_.pointers.size() - before});
  } catch (const std::exception&) {
    // Later launches of this batch get the wrong pointers, which misleads one round at most.
  }

  /// Changes whenever the heat map forgets its tensors, which must then all be logged again.
  std::uint64_t tensor_epoch() const noexcept { return tensor_epoch_; }
  void forget_tensors() noexcept {
    add({.kind = UseEvent::Kind::tensors_void});
    ++tensor_epoch_;
  }

  WatchedAddresses addresses() {
    const LockGuard locked(lock_);
    return addresses_;
  }

  /// Hands over all that has been added, in exchange for the memory of a batch that is done with.
  void take(UseBatch& batch) {
    batch.clear();
    const LockGuard locked(lock_);
    release_held_back();
    std::swap(batch, batch_);
  }

 private:
  bool is_full() const noexcept REQUIRES(lock_) {
    return batch_.events.size() >= most_events || batch_.pointers.size() >= 8 * most_events;
  }

  /// A stream-ordered block may come and go a million times a second. So while nothing is watched,
  /// a new region waits in a slot, and is never logged if it ends there. False for other events.
  bool hold_back(const UseEvent& event) REQUIRES(lock_) {
    UseEvent& slot = held_back_[event.address / MiB % held_back_.size()];
    if (event.kind == UseEvent::Kind::added && event.serial != 0) {
      if (slot.serial != 0) push(slot);
      slot = event;
      has_held_back_ = true;
      return true;
    }
    const bool ends_it = event.kind == UseEvent::Kind::removed && slot.serial != 0 &&
                         slot.serial == event.serial && slot.address == event.address;
    if (ends_it) slot.serial = 0;
    return ends_it;
  }

  void release_held_back() REQUIRES(lock_) {
    if (!has_held_back_) return;
    for (UseEvent& slot : held_back_) {
      if (slot.serial != 0) push(slot);
      slot.serial = 0;
    }
    has_held_back_ = false;
  }

  void push(const UseEvent& event) REQUIRES(lock_) {
    batch_.events.push_back(event);
    if (batch_.events.size() == most_events / 4) background::wake();
  }

  std::atomic<std::uint64_t> tensor_epoch_{1};
  SpinLock lock_;
  UseBatch batch_ GUARDED_BY(lock_);
  WatchedAddresses addresses_ GUARDED_BY(lock_);
  bool has_held_back_ GUARDED_BY(lock_) = false;
  std::array<UseEvent, 1021> held_back_ GUARDED_BY(lock_);  ///< A serial of 0 marks a free slot.
};

}  // namespace spillway
