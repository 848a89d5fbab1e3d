#include "report/stacks/ranges.h"

namespace spillway {

/// Replaces each run of digits with '#', so "step 120" becomes "step #".
static std::string without_numbers(std::string_view name) {
  std::string pattern;
  for (const char letter : name) {
    const bool is_digit = letter >= '0' && letter <= '9';
    if (!is_digit || !pattern.ends_with('#')) pattern += is_digit ? '#' : letter;
  }
  return pattern;
}

Ranges& Ranges::of_process() {
  static auto* const ranges = new Ranges;
  return *ranges;
}

void Ranges::push(const void* domain, std::string_view name) {
  // Count the range as unrecorded until it has been stored, so that its pop still matches if
  // `intern` throws.
  if (pushed_beyond_limits_++ > 0) return;
  const LockGuard locked(lock_);
  if (const Range* range = intern(pushed_, domain, std::string(name.substr(0, longest_name)))) {
    pushed_ = range;
    pushed_beyond_limits_ = 0;
  }
}

void Ranges::pop(const void* domain) {
  if (pushed_beyond_limits_ > 0) {
    --pushed_beyond_limits_;
  } else if (pushed_ != nullptr && pushed_->domain == domain) {
    pushed_ = pushed_->outer;
  } else {
    const LockGuard locked(lock_);
    pushed_ = without_innermost_of(domain, pushed_);
  }
}

const Range* Ranges::without_innermost_of(const void* domain, const Range* range) {
  if (range == nullptr) return nullptr;
  if (range->domain == domain) return range->outer;
  return intern(without_innermost_of(domain, range->outer), range->domain, range->frame.symbol);
}

std::uint64_t Ranges::start(std::string_view name) {
  const LockGuard locked(lock_);
  const Range* range = intern(nullptr, this, std::string(name.substr(0, longest_name)));
  // A program may never end its ranges, so forget the oldest to keep the map bounded.
  if (started_.size() == most_paths) started_.erase(started_.begin());
  latest_started_ = started_[++last_id_] = range;
  return last_id_;
}

void Ranges::end(std::uint64_t id) {
  const LockGuard locked(lock_);
  started_.erase(id);
  latest_started_ = started_.empty() ? nullptr : started_.rbegin()->second;
}

/// Returns the stored path for `name` inside `outer`, adding it if it is new. Returns null if the
/// limits allow no new path.
///
/// A numbered range for each step of a loop would create new call sites at every step. So after
/// `most_variants` such names, further ones share the name that `without_numbers` gives.
const Range* Ranges::intern(const Range* outer, const void* domain, std::string name) {
  std::tuple key(outer, domain, std::move(name));
  if (const auto known = paths_.find(key); known != paths_.end()) return &known->second;
  const unsigned depth = outer != nullptr ? outer->depth + 1 : 1;
  const bool has_room = paths_.size() < most_paths && depth <= greatest_depth;
  std::string pattern = without_numbers(std::get<std::string>(key));
  if (const std::string& given = std::get<std::string>(key); pattern != given) {
    if (has_room && variants_[pattern].size() < most_variants) variants_[pattern].insert(given);
    if (!has_room || !variants_[pattern].contains(given))
      return intern(outer, domain, std::move(pattern));
  }
  if (!has_room) return nullptr;
  const Frame frame{.kind = Frame::Kind::range, .symbol = std::get<std::string>(key)};
  return &paths_.emplace(key, Range{outer, domain, frame, depth}).first->second;
}

}  // namespace spillway
