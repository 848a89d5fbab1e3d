// Tracks PyTorch's tensors on one device, and the cache that PyTorch allocates them from. Reports
// list tensors apart from the driver's allocations. The use log also gets their address ranges,
// which tell the heat map exactly how far a kernel's pointer reaches.
#pragma once

#include <map>
#include <memory>

#include "interpose/callers/backward_passes.h"
#include "pools/device_allocator.h"
#include "pools/heat/use_log.h"
#include "pools/policy/cache_turnover.h"
#include "pools/stats/ledger.h"

namespace spillway {

class Tensors {
 public:
  /// A unit of PyTorch's cache that PyTorch can give back to the driver: one `cudaMalloc` block, or
  /// one mapping of an expandable segment.
  struct Piece {
    Address base = 0;
    size_t size = 0;
    bool is_mapping = false;
    bool would_return_movable = false;  ///< It is plain memory, but its replacement needn't be.
  };

  /// Returns the piece that contains an address, or a piece of size 0 if there is none.
  using FindPiece = Piece (*)(Address inside);

  explicit Tensors(UseLog& log) : log_(log) {}

  /// Whether any device has had a tensor.
  static bool any() noexcept { return any_.load(std::memory_order_relaxed); }

  /// Records a new tensor, and returns whether the live tensors have reached a new peak. `reserved`
  /// is the current size of PyTorch's cache. If that size has changed, the tensor may lie in new
  /// pieces, which are looked up with `find`.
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
    if (turnover_) turnover_->tensor_allocated(address, live());
    return ledger_->bytes_in_use().now > peak;
  }

  /// Records a tensor's free, and returns whether PyTorch should now empty its cache.
  bool remove(Address address) {
    const bool is_backward = CallSites::is_in_backward_pass();
    const LockGuard locked(lock_);
    if (ledger_ == nullptr) return false;
    backward_.freed(ledger_->remove(address), is_backward);
    if (log_.is_watching()) log({.kind = UseEvent::Kind::tensor_freed, .address = address});
    if (!turnover_) return false;
    turnover_->tensor_freed(address, live());
    return turnover_->is_due();
  }

  /// The device thread calls this in each round after the first spill. See `CacheTurnover`.
  void review_cache(const JobTime& time, const DeviceAllocator::Shortfall& shortfall);
  bool is_emptying_due();
  void note_emptied();

  /// Records how many bytes are live on the device outside PyTorch's cache. Call this when `add`
  /// has reported a new peak.
  void note_bytes_beside(size_t bytes) noexcept { bytes_beside_at_peak_ = bytes; }

  /// Forgets the pieces that start in a range. Call this before the range goes back to the driver.
  void remove_pieces(Address base, size_t size);

  /// Adds all live tensors to the use log if the log lacks them. Tensors are logged only while
  /// launches are being watched, so those that were allocated before watching began have to be
  /// added later. The device thread calls this whenever it wakes.
  void relog_tensors_if_due();

  /// Returns the bytes of the live tensors and those of the rest of PyTorch's cache, or nothing if
  /// the device has never had a tensor.
  std::optional<std::pair<size_t, size_t>> live_and_cached();

  /// Returns the figures for a report, or nothing if the device has never had a tensor.
  std::optional<TensorUsage> describe();

 private:
  void add_pieces(Address address, size_t bytes, size_t reserved, FindPiece find);
  size_t live() const noexcept REQUIRES(lock_) { return ledger_->bytes_in_use().now; }
  void log(const UseEvent& event) REQUIRES(lock_);
  void log_all_if_due() REQUIRES(lock_);

  static inline std::atomic<bool> any_{false};

  UseLog& log_;
  std::atomic<size_t> reserved_seen_{unlimited};  ///< The cache's size at the last `add_pieces`.
  std::atomic<size_t> bytes_beside_at_peak_{0};
  SpinLock lock_;
  BackwardPasses backward_ GUARDED_BY(lock_);
  std::unique_ptr<Ledger> ledger_ GUARDED_BY(lock_);
  std::map<Address, Piece> pieces_ GUARDED_BY(lock_);
  size_t bytes_in_pieces_ GUARDED_BY(lock_) = 0;
  std::unique_ptr<CacheTurnover> turnover_ GUARDED_BY(lock_);  ///< Null until the first spill.

  /// The value of `UseLog::tensor_epoch` when all live tensors were last logged.
  std::uint64_t logged_epoch_ GUARDED_BY(lock_) = 0;
};

}  // namespace spillway
