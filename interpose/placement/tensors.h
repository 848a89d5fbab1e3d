// PyTorch's tensors on one device, and the cache that they lie in. Reports list them as a layer of
// their own, and placement by use takes their extents.
#pragma once

#include <map>
#include <memory>

#include "interpose/placement/use_log.h"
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
  void add(Address address, size_t bytes, SiteId site, size_t reserved, FindPiece find) {
    if (reserved != reserved_seen_.load(std::memory_order_relaxed)) [[unlikely]] {
      add_pieces(address, bytes, reserved, find);
    }
    const LockGuard locked(lock_);
    ledger_->add(address, bytes, site);
    if (UseLog::is_watching())
      log({.kind = UseEvent::Kind::tensor, .address = address, .size = bytes});
  }

  void remove(Address address) {
    const LockGuard locked(lock_);
    if (ledger_ == nullptr) return;
    ledger_->remove(address);
    if (UseLog::is_watching()) log({.kind = UseEvent::Kind::tensor_freed, .address = address});
  }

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
  SpinLock lock_;
  std::unique_ptr<Ledger> ledger_ GUARDED_BY(lock_);
  std::map<Address, Piece> pieces_ GUARDED_BY(lock_);
  std::uint64_t logged_in_ GUARDED_BY(lock_) = 0;  ///< An epoch of the log's.
};

}  // namespace spillway
