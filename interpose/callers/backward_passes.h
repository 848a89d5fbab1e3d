// Follows PyTorch's backward passes on one device, by which thread makes and frees each tensor.
#pragma once

#include <utility>
#include <vector>

#include "pools/stats/ledger.h"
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

  void freed(const Ledger::Removed& tensor, bool is_backward) noexcept {
    follow(is_backward);
    if (tensor.site >= sites_.size() || !sites_[tensor.site]) return;
    bytes_live_ = saturating_sub(bytes_live_, tensor.bytes);
    if (is_running_ && tensor.number <= peak_in_this_pass_) {
      bytes_at_peak_ = saturating_sub(bytes_at_peak_, tensor.bytes);
    }
  }

  /// For when the tensor of this number has brought the live bytes to their peak.
  void note_peak(std::uint64_t number) noexcept {
    bytes_at_peak_ = bytes_live_;
    peak_in_this_pass_ = is_running_ ? number : 0;
  }

  /// What a pass makes and doesn't free itself are the gradients. These are those of the latest
  /// pass that has ended, and those that had been made at the peak.
  size_t bytes_left_behind() const noexcept { return bytes_left_behind_; }
  size_t bytes_at_peak() const noexcept { return bytes_at_peak_; }

 private:
  /// The program waits for a pass, so the next tensor that another thread makes or frees ends it.
  void follow(bool is_backward) noexcept {
    if (!std::exchange(is_running_, is_backward) || is_backward) return;
    bytes_left_behind_ = bytes_live_;
    peak_in_this_pass_ = 0;
  }

  std::vector<bool> sites_;  ///< Whether each is a backward pass's.
  bool is_running_ = false;
  size_t bytes_live_ = 0;
  size_t bytes_left_behind_ = 0;
  size_t bytes_at_peak_ = 0;
  std::uint64_t peak_in_this_pass_ = 0;  ///< 0 if the peak wasn't in the pass that is running.
};

}  // namespace spillway
