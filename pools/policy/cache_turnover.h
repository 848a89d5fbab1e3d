// Decides when PyTorch should empty its cache, in a job that has spilled. PyTorch keeps the pieces
// of its cache for ever, and that slows such a job in two ways.
//
// The pieces from before the first spill are plain memory, which can't move. Once they have been
// released, PyTorch asks for them again, and they come back movable. That "turns the cache over".
//
// After a spike, such as an evaluation with a large batch, the cache keeps the spike's pieces. So a
// job that fits its device again goes on using the host.
#pragma once

#include <map>
#include <optional>

#include "pools/base/sizes.h"
#include "pools/heat/pace_meter.h"

namespace spillway {

/// It only keeps figures, and isn't thread-safe. `live` is always the bytes of the live tensors.
class CacheTurnover {
 public:
  /// What the device's budget says of the cache.
  struct Fit {
    bool has_spilled_memory = false;
    size_t room = 0;  ///< How large the cache could be, if all of it lay on the device.
  };

  CacheTurnover(size_t device_bytes, const JobTime& now, size_t live)
      : least_worth_releasing_(device_bytes / 64), fits_since_(now), unspilled_since_(now) {
    low_ = high_ = live;
  }

  /// Adds a plain piece, with no tensor in it. Only pieces from before the first spill are added,
  /// so the turning over ends even if new pieces are plain too.
  void add_plain_piece(Address base, size_t size);
  void remove_pieces(Address base, size_t size) noexcept;

  void tensor_allocated(Address address, size_t live) noexcept;
  void tensor_freed(Address address, size_t live) noexcept;

  /// Call this several times a second. It notices that a spike has passed.
  void review(const JobTime& now, Fit fit, size_t live) noexcept;

  bool is_due() const noexcept { return has_idle_plain_pieces() || is_at_low_point_; }

  /// Records that the cache has been emptied, or that this has failed.
  void emptied() noexcept;

 private:
  struct PlainPiece {
    size_t size = 0;
    size_t tensors = 0;
  };

  bool has_idle_plain_pieces() const noexcept { return idle_plain_bytes_ > least_worth_releasing_; }
  PlainPiece* plain_piece_around(Address address) noexcept;

  std::map<Address, PlainPiece> plain_pieces_;
  size_t idle_plain_bytes_ = 0;  ///< In the plain pieces that have no tensor.
  size_t least_worth_releasing_;

  JobTime fits_since_;  ///< The tensors have fitted the device since then.
  size_t low_;          ///< The least and the most that has been live since `fits_since_`.
  size_t high_;
  JobTime unspilled_since_;

  /// For how many seconds and steps the tensors must have fitted. It doubles each time that the
  /// cache is emptied for a spike, until that has proved to help.
  unsigned patience_ = 1;

  /// Once a spike has passed, the cache is emptied when no more than this is live.
  std::optional<size_t> low_point_;
  bool is_at_low_point_ = false;
};

}  // namespace spillway
