// What the program's threads have seen on one device, in order: launches, copies, tensors, and the
// regions that they fall in. Adding to the log is quick. `UseTracker` reads it later.
#pragma once

#include <array>
#include <atomic>
#include <cstring>
#include <vector>

#include "pools/base/clock.h"
#include "pools/base/spin_lock.h"
#include "pools/heat/region.h"

namespace spillway {

struct UseEvent {
  /// A full log drops the kinds before `added`. It never drops the others.
  enum class Kind : std::uint8_t {
    launch,
    unread_graph,  ///< The launch of a graph whose kernels Spillway hasn't read.
    range,         ///< A copy or a set.
    upload,        ///< A large copy that may be from the host. It is logged even while nothing is
                   ///< watched.
    tensor,
    tensor_freed,
    added,  ///< A new region.
    removed,
    moved_to_host,
    moved_to_device,
    tensors_forgotten  ///< Watching has begun, or the log has been full.
  };

  Kind kind{};
  Region::Kind region_kind{};
  SiteId site = no_site;
  bool has_map = false;      ///< For a new region: the batch's next granule map is the region's.
  Address address = 0;       ///< For a launch, its kernel.
  size_t size = 0;           ///< For a launch, how many of the batch's pointers are its own.
  std::uint64_t serial = 0;  ///< A region's serial, or an upload's source address.
  Instant time;              ///< Only for the kinds up to `range`.
};

/// The events that one reading takes from the log.
struct UseBatch {
  void clear() noexcept {
    events.clear();
    pointers.clear();
    maps.clear();
    has_lost_tensors = false;
  }

  std::vector<UseEvent> events;
  std::vector<Address> pointers;
  std::vector<std::shared_ptr<const GranuleMap>> maps;
  bool has_lost_tensors = false;  ///< The log was full, and dropped an event of a tensor.
};

/// The lowest and highest address that any region of the device has had. A word of a kernel's
/// parameters that falls between them may be a pointer.
class WatchedAddresses {
 public:
  void include(Address base, size_t size) noexcept {
    low_ = std::min(low_, base);
    high_ = std::max(high_, base + size);
  }

  void include(const WatchedAddresses& other) noexcept {
    low_ = std::min(low_, other.low_);
    high_ = std::max(high_, other.high_);
  }

  /// Adds each aligned word that may be a pointer to `found`. The bytes lie at `offset` in the
  /// kernel's parameters, which decides their alignment.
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

/// A launch never waits for the log's reader, and never fails because of the log. If the log is
/// full, the launch is left out. Every call may be made under the arena's lock.
class UseLog {
 public:
  static constexpr size_t most_events = 65536;

  /// `reader` rings when watching begins, and when the log is filling up.
  UseLog(Alarm& reader, Clock& clock) : reader_(reader), clock_(clock) {}

  /// Launches and tensors are logged only while the device is so full that they matter. Each launch
  /// asks the static function first, which costs it a single load.
  static bool is_any_watching() noexcept {
    return watching_logs_.load(std::memory_order_relaxed) > 0;
  }
  bool is_watching() const noexcept { return is_watching_.load(std::memory_order_relaxed); }

  void set_watching(bool is_wanted) noexcept {
    if (is_wanted == is_watching()) return;
    is_watching_ = is_wanted;
    watching_logs_ += is_wanted ? 1 : -1;
    if (!is_wanted) return;
    forget_tensors();  // Tensors have come and gone without being logged.
    reader_.ring();
  }

  void add_region(const Region& region) noexcept {
    add({UseEvent::Kind::added, region.kind, region.site, region.places != nullptr, region.base,
         region.size, region.serial},
        region.places);
  }

  void remove_region(Address base, std::uint64_t serial) noexcept {
    add({.kind = UseEvent::Kind::removed, .address = base, .serial = serial});
  }

  void add_move(const Move& move) noexcept {
    add({.kind = move.to_host ? UseEvent::Kind::moved_to_host : UseEvent::Kind::moved_to_device,
         .address = move.base + move.run.offset,
         .size = move.run.bytes});
  }

  void add(const UseEvent& event, const std::shared_ptr<const GranuleMap>& map = {}) noexcept try {
    const LockGuard locked(lock_);
    if (event.kind == UseEvent::Kind::added) addresses_.include(event.address, event.size);
    const bool is_watched = is_watching();
    if (!is_watched && hold_back(event)) return;
    if (event.kind < UseEvent::Kind::added && is_full()) {
      batch_.has_lost_tensors |= event.kind >= UseEvent::Kind::tensor;
      return;
    }
    if (event.kind != UseEvent::Kind::removed || is_watched) release_held_back();
    UseEvent& logged = push(event);
    if (!event.has_map) return;
    logged.has_map = false;  // The next line may throw.
    batch_.maps.push_back(map);
    logged.has_map = true;
  } catch (const std::exception&) {
    // A region that was missed counts as cold. If its end was missed, the next region at that
    // address replaces it.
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
    add({.kind = UseEvent::Kind::tensors_forgotten});
    ++tensor_epoch_;
  }

  WatchedAddresses addresses() {
    const LockGuard locked(lock_);
    return addresses_;
  }

  /// Hands over all that has been added. The log goes on in the memory that `batch` had.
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
  /// its region waits in a slot, and is never logged if the block is freed there. Returns whether
  /// the event has been dealt with.
  bool hold_back(const UseEvent& event) REQUIRES(lock_) {
    UseEvent& slot = held_back_[event.address / MiB % held_back_.size()];
    if (event.kind == UseEvent::Kind::added && event.serial != 0 && !event.has_map) {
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

  UseEvent& push(const UseEvent& event) REQUIRES(lock_) {
    UseEvent& logged = batch_.events.emplace_back(event);
    if (event.kind <= UseEvent::Kind::range) logged.time = clock_.coarse_now();
    if (batch_.events.size() == most_events / 4) reader_.ring();
    return logged;
  }

  static inline std::atomic<int> watching_logs_{0};

  Alarm& reader_;
  Clock& clock_;
  std::atomic<bool> is_watching_{false};
  std::atomic<std::uint64_t> tensor_epoch_{1};
  SpinLock lock_;
  UseBatch batch_ GUARDED_BY(lock_);
  WatchedAddresses addresses_ GUARDED_BY(lock_);
  bool has_held_back_ GUARDED_BY(lock_) = false;
  std::array<UseEvent, 1021> held_back_ GUARDED_BY(lock_);  ///< A serial of 0 marks a free slot.
};

}  // namespace spillway
