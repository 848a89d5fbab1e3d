#include "interpose/callers/tensors.h"

namespace spillway {

void Tensors::add_pieces(Address address, size_t bytes, size_t reserved, FindPiece find) {
  std::vector<Piece> found;
  for (Address at = address; at < address + bytes;) {
    const Piece piece = find(at);
    if (piece.size == 0) break;
    found.push_back(piece);
    at = piece.base + piece.size;
  }
  const LockGuard locked(lock_);
  if (ledger_ == nullptr) ledger_ = std::make_unique<Ledger>();
  any_ = true;
  for (const Piece& piece : found) {
    if (!pieces_.emplace(piece.base, piece).second) continue;
    ledger_->reserved_changed(0, piece.size);
    bytes_in_pieces_ += piece.size;
  }
  reserved_seen_ = reserved;
}

void Tensors::remove_pieces(Address base, size_t size) {
  const LockGuard locked(lock_);
  if (turnover_) turnover_->remove_pieces(base, size);
  auto each = pieces_.lower_bound(base);
  for (; each != pieces_.end() && each->first - base < size; each = pieces_.erase(each)) {
    ledger_->reserved_changed(each->second.size, 0);
    bytes_in_pieces_ -= each->second.size;
    // Make the next `add` search for pieces, even if a new piece has brought the cache back to the
    // size that was last seen.
    reserved_seen_ = unlimited;
  }
}

void Tensors::review_cache(const JobTime& time, const DeviceAllocator::Shortfall& shortfall) {
  const LockGuard locked(lock_);
  if (ledger_ == nullptr) return;
  if (!turnover_) {
    auto turnover = std::make_unique<CacheTurnover>(shortfall.device, time, live());
    for (const auto& [base, piece] : pieces_) {
      if (piece.would_return_movable) turnover->add_plain_piece(base, piece.size);
    }
    const size_t bytes_live = live();
    ledger_->for_each([&](Address address, size_t /*bytes*/) {
      turnover->tensor_allocated(address, bytes_live);
    });
    turnover_ = std::move(turnover);
  }
  const size_t room = saturating_sub(bytes_in_pieces_ + shortfall.room, shortfall.spilled);
  turnover_->review(time, {shortfall.spilled > 0, room}, live());
}

bool Tensors::is_emptying_due() {
  const LockGuard locked(lock_);
  return turnover_ && turnover_->is_due();
}

void Tensors::note_emptied() {
  const LockGuard locked(lock_);
  if (turnover_) turnover_->emptied();
}

void Tensors::relog_tensors_if_due() {
  const LockGuard locked(lock_);
  if (ledger_ != nullptr && log_.is_watching()) log_all_if_due();
}

void Tensors::log(const UseEvent& event) {
  log_all_if_due();
  log_.add(event);
}

void Tensors::log_all_if_due() {
  const std::uint64_t epoch = log_.tensor_epoch();
  if (std::exchange(logged_epoch_, epoch) == epoch) return;
  size_t count = 0;
  ledger_->for_each([&](Address address, size_t bytes) {
    // Log only so many. More would fill the log, which would then ask for all tensors again.
    if (++count > UseLog::most_events / 2) return;
    log_.add({.kind = UseEvent::Kind::tensor, .address = address, .size = bytes});
  });
}

std::optional<std::pair<size_t, size_t>> Tensors::live_and_cached() {
  const LockGuard locked(lock_);
  if (ledger_ == nullptr) return std::nullopt;
  return std::pair(live(), saturating_sub(bytes_in_pieces_, live()));
}

std::optional<TensorUsage> Tensors::describe() {
  const LockGuard locked(lock_);
  if (ledger_ == nullptr) return std::nullopt;
  TensorUsage usage{ledger_->describe()};
  usage.bytes_gradients = backward_.bytes_of_gradients();
  usage.bytes_gradients_at_peak = backward_.bytes_at_peak();
  usage.bytes_beside_at_peak = bytes_beside_at_peak_;
  // Find the pieces that no live tensor overlaps. PyTorch could give those back to the driver.
  std::map<Address, Piece> unused = pieces_;
  ledger_->for_each([&](Address address, size_t bytes) {
    auto first = unused.upper_bound(address);
    if (first != unused.begin() &&
        address - std::prev(first)->first < std::prev(first)->second.size)
      --first;
    unused.erase(first, unused.lower_bound(address + bytes));
  });
  for (const auto& [base, piece] : unused) usage.bytes_cached += piece.size;
  for (const auto& [base, piece] : pieces_) usage.is_expandable |= piece.is_mapping;
  usage.bytes_fragmented =
      saturating_sub(usage.bytes_reserved(), usage.bytes_cached + usage.bytes_in_use.now);
  return usage;
}

}  // namespace spillway
