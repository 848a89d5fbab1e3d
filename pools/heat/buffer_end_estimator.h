// Estimates where the buffer behind a kernel's pointer ends. A launch shows only where each operand
// starts, but `HeatMap` has to know which granules the kernel uses.
#pragma once

#include <span>

#include "pools/heat/known_lengths.h"
#include "pools/heat/pointer_history.h"
#include "pools/heat/region.h"
#include "pools/heat/uploads.h"

namespace spillway {

class BufferEndEstimator {
 public:
  using Time = PointerHistory::Time;

  struct Stretch {
    Address from = 0;
    Address to = 0;
    float chance = 1;  ///< The probability that the buffer covers this stretch.
    bool is_guess = false;
  };

  /// These record the tensors that a framework reports. A pointer into a tensor needs no guess.
  void add_tensor(Address base, size_t bytes) { tensors_[base] = base + bytes; }
  void remove_tensor(Address base) noexcept { tensors_.erase(base); }
  void forget_tensors() noexcept { tensors_.clear(); }

  /// Records a copy from the host. A pointer to its start needs no guess either.
  void add_upload(Address start, size_t bytes) { uploads_.add(start, bytes); }

  /// Records that a pointer is in use. Call this for all pointers of a launch before calling
  /// `follow` for any, as each may mark the end of another's buffer.
  void note(Address pointer, Time now) {
    if (end_of_tensor(pointer) != 0) return;
    history_.note(pointer, now);
    uploads_.note(pointer);
  }

  void set_step(Time step) noexcept { history_.set_step(step); }
  void forget(Address from, Address to) noexcept {
    history_.forget(from, to);
    uploads_.forget(from, to);
  }

  /// Returns the stretches that the pointer's buffer may cover, in rising order from the pointer.
  /// The result is valid until the next call. A guess ends inside the region, but a tensor may
  /// continue into the next region.
  std::span<const Stretch> follow(Address pointer, OperandRole role, const Region& region,
                                  Time now);

 private:
  /// A place where the buffer may end.
  struct End {
    Address address = 0;
    float odds = 0;
    bool is_marked = false;  ///< Another pointer in use, or the region's end, lies here.
  };

  /// Returns the end of the tensor that contains `pointer`, or 0 if there is none.
  Address end_of_tensor(Address pointer) const noexcept;

  void find_ends(Address pointer, const Region& region, Time now);
  void merge_close_ends(Address pointer);

  std::map<Address, Address> tensors_;  ///< Maps each tensor's base to its end.
  Uploads uploads_;
  PointerHistory history_;
  KnownLengths lengths_;

  // Scratch space for one call of `follow`. These are members so that their memory is reused.
  std::vector<LengthHint> hints_;
  std::vector<End> ends_;
  std::vector<Stretch> stretches_;
};

}  // namespace spillway
