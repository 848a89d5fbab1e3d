// Estimates how much of one device's memory holds PyTorch's gradients. PyTorch runs the backward
// pass in its own autograd threads, so the thread that allocates a tensor shows whether the tensor
// belongs to that pass. Tensors that a pass allocates and that outlive it count as gradients.
#pragma once

#include <utility>
#include <vector>

#include "pools/stats/ledger.h"
#include "report/stacks/call_sites.h"

namespace spillway {

/// In every method, `is_backward` says whether the calling thread is one that runs the backward
/// pass. The class isn't thread-safe: its owner, `Tensors`, holds a lock.
class BackwardPasses {
 public:
  /// Returns the placeholder call site for a tensor whose stack wasn't recorded. It tells whether
  /// the tensor was allocated before the first backward pass, during a pass, or after the first.
  SiteId site_without_a_stack(bool is_backward) const noexcept {
    if (is_backward) return CallSites::unrecorded_in_backward;
    return sites_.empty() ? CallSites::unrecorded : CallSites::unrecorded_after_backward;
  }

  void allocated(SiteId site, size_t bytes, bool is_backward) {
    track_pass(is_backward);
    if (!is_backward) return;
    if (site >= sites_.size()) sites_.resize(size_t{site} + 1);
    sites_[site] = true;
    bytes_live_ += bytes;
  }

  void freed(const Ledger::Removed& tensor, bool is_backward) noexcept {
    track_pass(is_backward);
    if (tensor.site >= sites_.size() || !sites_[tensor.site]) return;
    bytes_live_ = saturating_sub(bytes_live_, tensor.bytes);
    // This tensor was live at the peak, but its own pass has freed it, so it wasn't a gradient.
    if (is_running_ && tensor.number <= peak_in_this_pass_) {
      bytes_at_peak_ = saturating_sub(bytes_at_peak_, tensor.bytes);
    }
  }

  /// Call this when an allocation has brought the bytes of live tensors to their peak. `number` is
  /// that allocation's sequence number in the ledger.
  void note_peak(std::uint64_t number) noexcept {
    bytes_at_peak_ = bytes_live_;
    peak_in_this_pass_ = is_running_ ? number : 0;
  }

  /// The bytes of gradients at the end of the latest finished backward pass, and at the peak of
  /// live tensors.
  size_t bytes_of_gradients() const noexcept { return bytes_of_gradients_; }
  size_t bytes_at_peak() const noexcept { return bytes_at_peak_; }

 private:
  /// Tracks whether a pass is running. The program's thread blocks during `backward()`, so the pass
  /// has ended as soon as any thread other than autograd's allocates or frees a tensor.
  void track_pass(bool is_backward) noexcept {
    if (!std::exchange(is_running_, is_backward) || is_backward) return;
    bytes_of_gradients_ = bytes_live_;
    peak_in_this_pass_ = 0;
  }

  /// Indexed by `SiteId`: whether a backward pass has allocated at that call site.
  std::vector<bool> sites_;
  bool is_running_ = false;

  /// The bytes of live tensors that were allocated by a backward pass.
  size_t bytes_live_ = 0;
  size_t bytes_of_gradients_ = 0;
  size_t bytes_at_peak_ = 0;

  /// The sequence number of the allocation that set the peak, or 0 if the peak wasn't in the pass
  /// that is running.
  std::uint64_t peak_in_this_pass_ = 0;
};

}  // namespace spillway
