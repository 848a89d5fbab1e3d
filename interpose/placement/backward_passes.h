// Follows PyTorch's backward passes on one device, by which thread makes and frees each tensor.
#pragma once

#include <utility>
#include <vector>

#include "report/stacks/call_sites.h"

namespace spillway {

/// `is_backward` is always whether the calling thread runs the backward pass.
class BackwardPasses {
 public:
  SiteId site_without_a_stack(bool is_backward) const noexcept {
    if (is_backward) return CallSites::unrecorded_in_backward;
    return sites_.empty() ? CallSites::unrecorded : CallSites::unrecorded_after_backward;
  }

  void allocated(SiteId site, size_t bytes, bool is_backward) {
    follow(is_backward);
    if (!is_backward) return;
    if (site >= sites_.size()) sites_.resize(size_t{site} + 1);
    sites_[site] = true;
    bytes_live_ += bytes;
  }

  void freed(SiteId site, size_t bytes, bool is_backward) noexcept {
    follow(is_backward);
    if (site < sites_.size() && sites_[site]) bytes_live_ = saturating_sub(bytes_live_, bytes);
  }

  /// What the latest pass that has ended made and didn't free. Those are the gradients.
  size_t bytes_left_behind() const noexcept { return bytes_left_behind_; }

 private:
  /// The program waits for a pass, so the next tensor that another thread makes or frees ends it.
  void follow(bool is_backward) noexcept {
    if (std::exchange(is_running_, is_backward) && !is_backward) bytes_left_behind_ = bytes_live_;
  }

  std::vector<bool> sites_;  ///< Whether each is a backward pass's.
  bool is_running_ = false;
  size_t bytes_live_ = 0;
  size_t bytes_left_behind_ = 0;
};

}  // namespace spillway
