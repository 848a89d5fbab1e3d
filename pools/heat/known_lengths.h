// Remembers the estimated lengths of buffers that kernels have used, as hints for
// `BufferEndEstimator`. A launch shows where a buffer starts, but not how long it is.
//
// A model runs the same kernels in the same order for each of its layers, on buffers of the same
// sizes at different addresses. So a length that the neighbouring pointers reveal in one layer
// probably holds for the other layers too.
#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "pools/base/sizes.h"

namespace spillway {

/// A hash that identifies one parameter of one kernel, launched after one particular sequence of
/// kernels. The corresponding buffers of a model's layers have the same role.
using OperandRole = std::uint64_t;

/// The estimated length of the buffer that starts at `pointer`.
struct LengthHint {
  Address pointer = 0;
  float bytes = 0;
  float confidence = 0;  ///< 1 for a length that is certain.
};

class KnownLengths {
 public:
  /// Fills `hints` with the lengths of other buffers in this role and of the two most recent
  /// operands, shortest first.
  ///
  /// Hints from `pointer` itself or from a pointer close to it are left out. They were estimated
  /// from the same neighbouring pointers, so a wrong guess would confirm itself at every step.
  void find(OperandRole role, Address pointer, std::vector<LengthHint>& hints) const {
    hints = latest_;
    if (const auto found = by_role_.find(role); found != by_role_.end()) {
      hints.insert(hints.end(), found->second.begin(), found->second.end());
    }
    std::erase_if(hints, [pointer](const LengthHint& each) {
      const size_t distance = std::max(each.pointer, pointer) - std::min(each.pointer, pointer);
      return static_cast<float>(distance) <= each.bytes / 10;
    });
    std::ranges::sort(hints, {}, &LengthHint::bytes);
  }

  void add(OperandRole role, const LengthHint& hint) {
    if (by_role_.size() >= most_roles && !by_role_.contains(role)) by_role_.clear();
    keep(by_role_[role], hint, most_in_a_role);
    // An operator's operands often have the same shape. Their confidence is tripled because these
    // two hints compete with up to `most_in_a_role` hints of the role.
    keep(latest_, {hint.pointer, hint.bytes, 3 * hint.confidence}, 2);
  }

 private:
  static constexpr size_t most_roles = 8192;
  static constexpr size_t most_in_a_role = 16;

  /// Adds `hint` to a list of at most `most` hints. It replaces an earlier hint for the same
  /// pointer, or else the oldest hint if the list is full.
  static void keep(std::vector<LengthHint>& hints, const LengthHint& hint, size_t most) {
    std::erase_if(hints, [&](const LengthHint& each) { return each.pointer == hint.pointer; });
    if (hints.size() == most) hints.erase(hints.begin());
    hints.push_back(hint);
  }

  std::unordered_map<OperandRole, std::vector<LengthHint>> by_role_;
  std::vector<LengthHint> latest_;
};

}  // namespace spillway
