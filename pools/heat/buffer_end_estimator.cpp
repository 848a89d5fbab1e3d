// Unless a tensor or a copy from the host shows it, a buffer's end is a guess among a few
// candidates: the "marks" above the pointer, and each length that `KnownLengths` hints at. A mark
// is another pointer that is in use, or the end of the region.
//
// Each candidate gets odds, relative to 1 for the next pointer in use. The constants below were
// fitted to recorded jobs, and are frozen: no fitting makes them right for every program, so moves
// that rest on them are trials (residency/trials.h).
#include "pools/heat/buffer_end_estimator.h"

#include <utility>

namespace spillway {
namespace {

/// The odds that a buffer at a region's base fills the whole region. The second value applies once
/// another pointer has been seen inside the region.
constexpr float odds_of_whole_region = 10;
constexpr float odds_of_whole_split_region = 1.25F;

/// The odds that a buffer above the region's base, with no pointer above it, has a length that no
/// hint suggests.
constexpr float odds_of_unknown_length = 0.1F;

/// The odds of a hint of full confidence that ends at a mark. The second constant multiplies them
/// if the hint takes a buffer from above the region's base exactly to the region's end, which is
/// unlikely to happen by chance.
constexpr float odds_of_hint = 40;
constexpr float hint_that_fills_region = 15;

/// Lengths count as equal if they differ by no more than this share.
constexpr float tolerance = 0.015F;

/// Scales the confidence of an end that lies at no mark. Such an end was derived from other hints,
/// so it is little evidence itself. If it counted in full, such guesses would keep confirming each
/// other.
constexpr float confidence_if_unmarked = 0.04F;

/// Returns the chance that a buffer ends short of the next mark, after `share_filled` of the
/// distance to it. `is_last` says that the mark is the region's end.
float chance_of_gap(float share_filled, bool is_last) {
  // Before a region's end the chance falls faster. This approximates the power 1.5 without libm.
  if (is_last) share_filled *= 3 * share_filled / (1 + 2 * share_filled);
  return 0.07F * std::max(share_filled, 0.003F);
}

/// Returns the chance that a buffer extends past a pointer that is still in use, because the two
/// use the same memory at different times. `idle` is the time since that pointer's last use, and
/// `gap_of_buffer` the time between the buffer's own last two uses. An overlap is impossible within
/// one launch, and less likely if the two are used in turn.
float chance_to_be_covered(BufferEndEstimator::Time idle, BufferEndEstimator::Time gap_of_buffer) {
  if (idle == 0) return 0;
  if (idle <= 3) return 0.33F;
  return idle < gap_of_buffer ? 0.5F : 0.99F;
}

}  // namespace

std::span<const BufferEndEstimator::Stretch> BufferEndEstimator::follow(Address pointer,
                                                                        OperandRole role,
                                                                        const Region& region,
                                                                        Time now) {
  stretches_.clear();
  const Address tensor_end = end_of_tensor(pointer);
  if (const Address end = tensor_end != 0 ? tensor_end : uploads_.end_of(pointer)) {
    stretches_.push_back({pointer, end});
    return stretches_;
  }
  lengths_.find(role, pointer, hints_);
  find_ends(pointer, region, now);

  float all_odds = 0;
  for (const End& end : ends_) all_odds += end.odds;
  // Each stretch runs from one candidate end to the next. Its chance is that the buffer hasn't
  // ended at any lower candidate.
  LengthHint likeliest;
  Stretch stretch{.to = pointer, .is_guess = true};
  for (const End& end : ends_) {
    if (end.odds == 0) continue;
    stretch.from = std::exchange(stretch.to, end.address);
    if (stretch.chance >= 0.01F) stretches_.push_back(stretch);
    const float chance = end.odds / all_odds;
    stretch.chance -= chance;
    const float confidence = end.is_marked ? chance : chance * confidence_if_unmarked;
    if (confidence > likeliest.confidence) {
      likeliest = {pointer, static_cast<float>(end.address - pointer), confidence};
    }
  }
  lengths_.add(role, likeliest);
  return stretches_;
}

Address BufferEndEstimator::end_of_tensor(Address pointer) const noexcept {
  const auto above = tensors_.upper_bound(pointer);
  if (above == tensors_.begin()) return 0;
  const Address end = std::prev(above)->second;
  return pointer < end ? end : 0;
}

/// Fills `ends_` with the candidate ends in rising order, from `hints_` and the marks above the
/// pointer.
void BufferEndEstimator::find_ends(Address pointer, const Region& region, Time now) {
  constexpr size_t most_marks = 16;
  const Address region_end = region.base + region.size;
  // Skip marks that are very close. A pointer just above another is usually a view of the same
  // buffer, such as its second column.
  const size_t least_distance = std::clamp<size_t>(region.size / 256, 1, 128 * KiB);
  const Time own_gap = history_.last_gap(pointer, now);
  const bool is_base = pointer == region.base;

  ends_.clear();
  auto hint = hints_.begin();
  float chance_to_reach = 1;
  PointerHistory::Live mark{pointer};
  for (size_t passed = 0; passed < most_marks; ++passed) {
    mark = history_.first_live(mark.address + least_distance, region_end, now);
    const auto distance = static_cast<float>(mark.address - pointer);
    const bool is_last = mark.address == region_end;
    float odds = 0;
    for (; hint != hints_.end() && hint->bytes <= distance * (1 + tolerance); ++hint) {
      const float hinted = odds_of_hint * hint->confidence;
      if (hint->bytes >= distance * (1 - tolerance)) {
        odds += is_last && !is_base ? hinted * hint_that_fills_region : hinted;
      } else {
        const float chance = chance_to_reach * chance_of_gap(hint->bytes / distance, is_last);
        ends_.push_back({pointer + static_cast<size_t>(hint->bytes), chance * hinted});
      }
    }
    if (is_last && is_base) {
      const bool is_split = history_.has_any(pointer + least_distance, region_end);
      odds += is_split ? odds_of_whole_split_region : odds_of_whole_region;
    } else if (is_last && passed == 0) {
      // The rest of a large region is usually empty, so assume that the buffer is no longer than
      // the part of the region below it, or than 32 MiB if that is more.
      const Address end = std::min(pointer + std::max(pointer - region.base, 32 * MiB), region_end);
      ends_.push_back({end, odds_of_unknown_length, end == region_end});
    } else if (passed == 0) {
      odds += 1;
    }
    ends_.push_back({mark.address, chance_to_reach * odds, true});
    chance_to_reach *= chance_to_be_covered(mark.idle, own_gap);
    if (is_last || chance_to_reach == 0 || (hint == hints_.end() && !is_base)) break;
  }
  merge_close_ends(pointer);
}

/// Sorts `ends_`. Among ends that are equal within the tolerance, the highest gets all their odds.
void BufferEndEstimator::merge_close_ends(Address pointer) {
  std::ranges::sort(ends_, {}, &End::address);
  for (size_t at = 1; at < ends_.size(); ++at) {
    End& lower = ends_[at - 1];
    End& end = ends_[at];
    if (static_cast<float>(end.address - lower.address) <=
        static_cast<float>(lower.address - pointer) * tolerance) {
      end.odds += std::exchange(lower.odds, 0.0F);
      end.is_marked |= lower.is_marked;
    }
  }
}

}  // namespace spillway
