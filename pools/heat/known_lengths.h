// The lengths that other buffers have seemed to have, as hints at a buffer's own.
//
// A job runs the same kernels in the same order for each of its layers, on buffers of the same
// sizes at other addresses. So a length that one layer's neighbours reveal holds for the others.
#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "pools/base/sizes.h"

namespace spillway {

/// Stands for one parameter of one kernel, after one sequence of kernels.
using OperandRole = std::uint64_t;

struct LengthHint {
  Address pointer = 0;
  float bytes = 0;
  float confidence = 0;  ///< 1 for a length that is certain.
};

class KnownLengths {
 public:
  /// The hints of other buffers in this role, and of the last two operands, shortest first.
  ///
  /// Those from this pointer or one close by are left out. They rest on the same neighbours, so a
  /// wrong guess would confirm itself at every step.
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
    // An operator's operands often have one shape, and just two of them stand against a role's
    // many.
    keep(latest_, {hint.pointer, hint.bytes, 3 * hint.confidence}, 2);
  }

 private:
  static constexpr size_t most_roles = 8192;
  static constexpr size_t most_in_a_role = 16;

  /// It takes the place of the same pointer's hint, or else of the oldest.
  static void keep(std::vector<LengthHint>& hints, const LengthHint& hint, size_t most) {
    std::erase_if(hints, [&](const LengthHint& each) { return each.pointer == hint.pointer; });
    if (hints.size() == most) hints.erase(hints.begin());
    hints.push_back(hint);
  }

  std::unordered_map<OperandRole, std::vector<LengthHint>> by_role_;
  std::vector<LengthHint> latest_;
};

}  // namespace spillway
