// Where each 2 MiB granule of a movable segment lies. This is the only record of that: the budget,
// the planners, the heat map and the host's budget all read it. Once its segment exists, only the
// `Mover` changes it.
#pragma once

#include <atomic>
#include <vector>

#include "pools/base/sizes.h"

namespace spillway {

/// How many bytes of some memory count against the device, and how many lie on the host.
struct Split {
  size_t device = 0;
  size_t host = 0;
};

/// One thread at a time changes a map, under the arena's lock. Any thread may read it without the
/// lock, and then sees each granule as it was a moment ago.
class GranuleMap {
 public:
  /// The unit in which the driver takes device memory, and in which Spillway moves memory.
  static constexpr size_t granule = 2 * MiB;

  /// A granule that is on its way counts against the device, whichever way it goes. So room is
  /// taken when a move to the device starts, and is free again only when a move to the host ends.
  enum class Place : std::uint8_t { device, host, on_the_way_to_device, on_the_way_to_host };

  /// Whole granules that lie side by side, in bytes from the start of the segment.
  struct Run {
    /// The index of its first granule, and the index after its last.
    size_t first() const noexcept { return offset / granule; }
    size_t end() const noexcept { return (offset + bytes) / granule; }

    size_t offset = 0;
    size_t bytes = 0;
  };

  /// A new segment has its first part on the device, and its last `host_bytes` on the host.
  GranuleMap(size_t bytes, size_t host_bytes) : states_(round_up(bytes, granule) / granule) {
    start_with(host_bytes);
  }

  /// Changes the split of a segment that the driver has yet to make.
  void start_with(size_t host_bytes) noexcept {
    const size_t on_device = count() - host_bytes / granule;
    for (size_t at = 0; at < count(); ++at) {
      write(at,
            at < on_device ? State{Place::device, true, false} : State{Place::host, false, true});
    }
    host_bytes_ = host_bytes;
  }

  size_t count() const noexcept { return states_.size(); }
  Place place(size_t index) const noexcept { return read(index).place; }
  bool is_on_host(size_t index) const noexcept { return place(index) == Place::host; }
  size_t host_bytes() const noexcept { return host_bytes_.load(std::memory_order_relaxed); }

  /// A promoted granule has come from the host, and counts against the device now.
  bool is_promoted(size_t index) const noexcept {
    return !is_on_host(index) && read(index).has_been_on_host;
  }
  size_t promoted_bytes() const noexcept { return promoted_bytes_.load(std::memory_order_relaxed); }

  /// Whether the run lies inside the segment, and every granule of it is in that place.
  bool is_all_in(Place wanted, Run run) const noexcept {
    const size_t size = count() * granule;
    if (run.bytes == 0 || run.offset % granule != 0 || run.bytes % granule != 0 ||
        run.offset >= size || run.bytes > size - run.offset) {
      return false;
    }
    size_t at = run.first();
    while (at < run.end() && place(at) == wanted) ++at;
    return at == run.end();
  }

  /// How much of a run has never been on the host, or with `!to_host` never on the device. NVIDIA's
  /// driver keeps a managed page's memory on the side that it leaves, so only a first visit costs.
  size_t bytes_on_first_visit(Run run, bool to_host) const noexcept {
    size_t bytes = 0;
    for (size_t at = run.first(); at < run.end(); ++at) {
      const State state = read(at);
      bytes += (to_host ? state.has_been_on_host : state.has_been_on_device) ? 0 : granule;
    }
    return bytes;
  }

  /// Records that the driver has accepted a move of a run, all of which lay on the other side.
  void begin_move(Run run, bool to_host) noexcept {
    for (size_t at = run.first(); at < run.end(); ++at) {
      set_place(at, to_host ? Place::on_the_way_to_host : Place::on_the_way_to_device);
    }
  }

  /// Records that the run has arrived.
  void end_move(Run run, bool to_host) noexcept {
    for (size_t at = run.first(); at < run.end(); ++at)
      set_place(at, to_host ? Place::host : Place::device);
  }

 private:
  struct State {
    Place place : 2;
    bool has_been_on_device : 1;
    bool has_been_on_host : 1;
  };

  State read(size_t index) const noexcept { return states_[index].load(std::memory_order_relaxed); }
  void write(size_t index, State state) noexcept {
    states_[index].store(state, std::memory_order_relaxed);
  }

  void set_place(size_t index, Place place) noexcept {
    host_bytes_ -= is_on_host(index) ? granule : 0;
    promoted_bytes_ -= is_promoted(index) ? granule : 0;
    const State old = read(index);
    const bool is_host = place == Place::host;
    write(index, State{place, old.has_been_on_device || !is_host, old.has_been_on_host || is_host});
    host_bytes_ += is_host ? granule : 0;
    promoted_bytes_ += is_promoted(index) ? granule : 0;
  }

  std::vector<std::atomic<State>> states_;
  std::atomic<size_t> host_bytes_{0};
  std::atomic<size_t> promoted_bytes_{0};
};

/// A run of one segment's granules that is to change sides.
struct Move {
  Address base = 0;          ///< The segment's first address.
  std::uint64_t serial = 0;  ///< The segment's `Extent::serial`.
  GranuleMap::Run run;
  bool to_host = false;
};

}  // namespace spillway
