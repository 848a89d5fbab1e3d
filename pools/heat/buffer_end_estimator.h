// How far the memory behind a pointer reaches. A launch shows only where each operand starts.
#pragma once

#include <span>

#include "pools/heat/known_lengths.h"
#include "pools/heat/pointer_history.h"
#include "pools/heat/region.h"

namespace spillway {

class BufferEndEstimator {
 public:
  using Time = PointerHistory::Time;

  struct Stretch {
    Address from = 0;
    Address to = 0;
    float chance = 1;  ///< That the buffer covers it.
  };

  /// A framework's own word on its tensors, which makes an extent exact.
  void add_tensor(Address base, size_t bytes) { tensors_[base] = base + bytes; }
  void remove_tensor(Address base) noexcept { tensors_.erase(base); }
  void forget_tensors() noexcept { tensors_.clear(); }

  /// For every pointer of a launch, before any is followed.
  void note(Address pointer, Time now) {
    if (end_of_tensor(pointer) == 0) history_.note(pointer, now);
  }

  void set_step(Time step) noexcept { history_.set_step(step); }
  void forget(Address from, Address to) noexcept { history_.forget(from, to); }

  /// The stretches that the pointer may reach, from the pointer up. They last until the next call.
  /// A guess ends inside the region. A tensor may run on into the next region.
  std::span<const Stretch> follow(Address pointer, OperandRole role, const Region& region,
                                  Time now);

 private:
  /// A place where the buffer may end.
  struct End {
    Address address = 0;
    float odds = 0;
    bool is_marked = false;  ///< By another pointer, or by the region's end.
  };

  Address end_of_tensor(Address pointer) const noexcept;
  void find_ends(Address pointer, const Region& region, Time now);
  void merge_close_ends(Address pointer);

  std::map<Address, Address> tensors_;  ///< From the base to the end.
  PointerHistory history_;
  KnownLengths lengths_;

  // These three are of the pointer that is being followed, and are members to keep their memory.
  std::vector<LengthHint> hints_;
  std::vector<End> ends_;
  std::vector<Stretch> stretches_;
};

}  // namespace spillway
