#include "pools/policy/cache_turnover.h"

#include <algorithm>

namespace spillway {

void CacheTurnover::add_plain_piece(Address base, size_t size) {
  plain_pieces_[base] = {size};
  idle_plain_bytes_ += size;
}

void CacheTurnover::remove_pieces(Address base, size_t size) noexcept {
  auto each = plain_pieces_.lower_bound(base);
  for (; each != plain_pieces_.end() && each->first - base < size;
       each = plain_pieces_.erase(each)) {
    if (each->second.tensors == 0) idle_plain_bytes_ -= each->second.size;
  }
}

void CacheTurnover::tensor_allocated(Address address, size_t live) noexcept {
  high_ = std::max(high_, live);
  PlainPiece* piece = plain_piece_around(address);
  if (piece != nullptr && piece->tensors++ == 0) idle_plain_bytes_ -= piece->size;
}

void CacheTurnover::tensor_freed(Address address, size_t live) noexcept {
  low_ = std::min(low_, live);
  is_at_low_point_ |= low_point_ && live <= *low_point_;
  PlainPiece* piece = plain_piece_around(address);
  if (piece == nullptr || piece->tensors == 0) return;
  if (--piece->tensors == 0) idle_plain_bytes_ += piece->size;
}

void CacheTurnover::review(const JobTime& now, Fit fit, size_t live) noexcept {
  constexpr unsigned proof_of_help = 4;  // In seconds and steps with nothing on the host.
  if (fit.has_spilled_memory) unspilled_since_ = now;
  if (now.has_run_since(unspilled_since_, proof_of_help)) patience_ = 1;

  if (!fit.has_spilled_memory || high_ > fit.room) {
    low_point_.reset();
    is_at_low_point_ = false;
  } else if (now.has_run_since(fits_since_, patience_)) {
    // The next step may not fall quite as low. If it misses this point, the next review sets
    // another.
    low_point_ = low_ + (high_ - low_) / 16;
  } else {
    return;
  }
  fits_since_ = now;
  low_ = high_ = live;
}

void CacheTurnover::emptied() noexcept {
  constexpr unsigned most_patience = 1U << 16;
  // PyTorch keeps some idle pieces all the same, such as those of a CUDA graph's private pool.
  least_worth_releasing_ = std::max(least_worth_releasing_, 2 * idle_plain_bytes_);
  if (!std::exchange(is_at_low_point_, false)) return;
  low_point_.reset();
  patience_ = std::min(2 * patience_, most_patience);
}

CacheTurnover::PlainPiece* CacheTurnover::plain_piece_around(Address address) noexcept {
  auto found = plain_pieces_.upper_bound(address);
  if (found == plain_pieces_.begin()) return nullptr;
  --found;
  return address - found->first < found->second.size ? &found->second : nullptr;
}

}  // namespace spillway
