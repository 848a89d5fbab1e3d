// PyTorch's tensors on one device, and the cache that they lie in. Reports list them as a layer of
// their own, and placement by use takes their extents.
#pragma once

#include <map>
#include <memory>

#include "interpose/callers/backward_passes.h"
#include "pools/heat/use_log.h"
#include "pools/stats/ledger.h"

namespace spillway {

class Tensors {
 public:
  /// What PyTorch has from the driver and can give back: a segment, or one mapping of an expandable
  /// one.
  struct Piece {
    Address base = 0;
    size_t size = 0;
    bool is_mapping = false;
  };
  using FindPiece = Piece (*)(Address inside);

  explicit Tensors(UseLog& log) : log_(log) {}

  /// Whether any device has had a tensor.
  static bool any() noexcept { return any_.load(std::memory_order_relaxed); }

  /// `reserved` is the size of PyTorch's cache. If it has changed, the tensor lies in new pieces.
  /// Returns whether the live tensors have reached a new peak.
  bool add(Address address, size_t bytes, SiteId site, size_t reserved, FindPiece find) {
    if (reserved != reserved_seen_.load(std::memory_order_relaxed)) [[unlikely]] {
      add_pieces(address, bytes, reserved, find);
    }
    const bool is_backward = CallSites::is_in_backward_pass();
    const LockGuard locked(lock_);
    const size_t peak = ledger_->bytes_in_use().peak;
    if (site == no_site) site = backward_.site_without_a_stack(is_backward);
    backward_.allocated(site, bytes, is_backward);
    ledger_->add(address, bytes, site);
    if (ledger_->bytes_in_use().now >= peak) backward_.note_peak(ledger_->allocations());
    if (log_.is_watching())
      log({.kind = UseEvent::Kind::tensor, .address = address, .size = bytes});
    return ledger_->bytes_in_use().now > peak;
  }

  void remove(Address address) {
    const bool is_backward = CallSites::is_in_backward_pass();
    const LockGuard locked(lock_);
    if (ledger_ == nullptr) return;
    backward_.freed(ledger_->remove(address), is_backward);
    if (log_.is_watching()) log({.kind = UseEvent::Kind::tensor_freed, .address = address});
  }

  /// For a new peak: what the device has live outside PyTorch's cache.
  void note_bytes_beside(size_t bytes) noexcept { bytes_beside_at_peak_ = bytes; }

  /// For memory that is about to go back to the driver.
  void remove_pieces(Address base, size_t size);

  /// Tensors are logged only while launches are watched, so those from before must follow.
  void keep_log_whole();

  /// Empty if the device has had no tensor.
  std::optional<TensorUsage> describe();

 private:
  void add_pieces(Address address, size_t bytes, size_t reserved, FindPiece find);
  void log(const UseEvent& event) REQUIRES(lock_);
  void log_all_if_due() REQUIRES(lock_);

  static inline std::atomic<bool> any_{false};

  UseLog& log_;
  std::atomic<size_t> reserved_seen_{unlimited};
  std::atomic<size_t> bytes_beside_at_peak_{0};
  SpinLock lock_;
  BackwardPasses backward_ GUARDED_BY(lock_);
  std::unique_ptr<Ledger> ledger_ GUARDED_BY(lock_);
  std::map<Address, Piece> pieces_ GUARDED_BY(lock_);
  std::uint64_t logged_in_ GUARDED_BY(lock_) = 0;  ///< An epoch of the log's.
};

}  // namespace spillway
