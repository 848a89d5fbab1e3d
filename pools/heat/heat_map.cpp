#include "pools/heat/heat_map.h"

#include <bit>
#include <numeric>

namespace spillway {

using sizing::granule;

static std::uint64_t mix(std::uint64_t hash, std::uint64_t word) {
  return std::rotl((hash ^ word) * 0x9E3779B97F4A7C15ULL, 29) * 0x9E3779B97F4A7C15ULL;
}

void HeatMap::add(const Region& region) {
  while (const Watched* old = region_around(region.base)) remove(old->base, old->serial);
  for (auto next = regions_.lower_bound(region.base);
       next != regions_.end() && next->first < region.base + region.size;) {
    const Watched& old = next++->second;
    remove(old.base, old.serial);
  }
  regions_[region.base] = {region, now_};
  watched_bytes_ += region.size;
}

void HeatMap::remove(Address base, std::uint64_t serial) noexcept {
  const auto found = regions_.find(base);
  if (found == regions_.end() || found->second.serial != serial) return;
  buffer_ends.forget(base, base + found->second.size);
  watched_bytes_ -= found->second.size;
  last_removal_ = now_;
  regions_.erase(found);
}

void HeatMap::note_move(Address start, size_t bytes, bool to_host) {
  Watched* region = region_around(start);
  if (region == nullptr || bytes > region->end() - start) return;
  // The estimate of the traffic to the host should describe the job as it runs now, so the
  // granules' past uses are recounted on the side where they now lie. They count only in part,
  // because the move was chosen for these very uses, and later uses will differ. They aren't
  // recounted if the job's steps vary, or if it has just freed memory, as it does at its end.
  const double change = last_removal_ == now_ || repetition_.steps_vary(step_or_epoch()) ? 0
                        : to_host                                                        ? 0.7
                                                                                         : -0.95;
  const std::span<Granule> all = with_granules(*region).granules;
  for (Granule& each : all.subspan((start - region->base) / granule, bytes / granule)) {
    use_in_epoch_.on_host[region->site] += change * each.uses;
    earlier_use_.on_host[region->site] += change * each.traffic_earlier;
    each.moves = static_cast<std::uint8_t>(std::min(each.moves + 1, 100));
  }
}

std::span<const HeatMap::Granule> HeatMap::granules_of(Address base,
                                                       std::uint64_t serial) const noexcept {
  const auto found = regions_.find(base);
  if (found == regions_.end() || found->second.serial != serial) return {};
  return found->second.granules;
}

void HeatMap::follow(std::uint64_t signature, auto cover_all) {
  recurrence_ = steps_.recurrence(signature, now_);
  reawakened_ = 0;
  cover_all();
  if (recurrence_ == 0 || reawakened_ == 0) return;
  steps_.vote(recurrence_, reawakened_, now_);
  has_new_votes_ = true;
}

void HeatMap::launch(std::uint64_t kernel, std::span<const Address> pointers) {
  // Ignore a launch that uses none of this device's memory, as it is probably another device's.
  if (std::ranges::none_of(pointers, [this](Address each) { return region_around(each); })) return;
  ++now_;
  for (const Address pointer : pointers) {
    if (region_around(pointer) != nullptr) buffer_ends.note(pointer, now_);
  }
  *std::shift_left(last_kernels_.begin(), last_kernels_.end(), 1) = kernel;
  OperandRole role =
      std::accumulate(last_kernels_.begin(), last_kernels_.end(), OperandRole{0}, mix);
  for (const Address pointer : pointers) {
    Watched* region = region_around(pointer);
    if (region == nullptr) continue;
    has_kernels_ = true;
    kernel = mix(kernel, 1);  // Give each pointer of the launch its own signature and role.
    role = mix(role, 1);
    follow(mix(kernel, pointer), [&] {
      for (const auto& each : buffer_ends.follow(pointer, role, *region, now_)) cover(each);
    });
  }
  end_launch();
}

void HeatMap::launch_unread_graph() {
  last_unread_graph_ = ++now_;
  end_launch();
}

void HeatMap::note_upload(Address start, size_t bytes, Address source) {
  if (region_around(start) != nullptr && region_around(source) == nullptr) {
    buffer_ends.add_upload(start, bytes);
  }
}

void HeatMap::use_range(Address start, size_t bytes) {
  if (region_around(start) == nullptr) return;
  buffer_ends.note(start, ++now_);
  follow(mix(bytes, start), [&] { cover({start, start + bytes}); });
  end_launch();
}

void HeatMap::note_pace(Time launches, double seconds) noexcept {
  constexpr double shortest_seconds = 0.25;
  const auto wanted = static_cast<Time>(static_cast<double>(launches) / seconds * shortest_seconds);
  shortest_epoch_ = shortest_epoch_ == 0 ? wanted : (3 * shortest_epoch_ + wanted) / 4;
}

bool HeatMap::are_extents_known() const noexcept {
  constexpr double most_guessed = 0.02;  // Nearly every job has a few small buffers of a library's.
  const bool sees_all = last_unread_graph_ == 0 || now_ - last_unread_graph_ > 2 * epoch_length();
  return sees_all && recent_use().guessed < most_guessed * recent_use().all;
}

std::optional<Traffic> HeatMap::traffic() const {
  if (!has_kernels_ || !are_extents_known()) return std::nullopt;
  const Used& used = recent_use();
  Traffic traffic;
  for (const auto& [site, granules] : used.on_host) {
    traffic.on_host += traffic.on_host_by_site[site] = std::clamp(granules / used.all, 0.0, 1.0);
  }
  traffic.on_host = std::min(traffic.on_host, 1.0);
  traffic.on_host_by_use = std::min(share_by_use_, traffic.on_host);
  traffic.on_host_when_settled = std::min(share_when_settled_, traffic.on_host);
  return traffic;
}

HeatMap::Watched& HeatMap::with_granules(Watched& region) {
  region.granules.resize(round_up(region.size, granule) / granule);
  return region;
}

HeatMap::Watched* HeatMap::region_around(Address address) noexcept {
  const auto above = regions_.upper_bound(address);
  if (above == regions_.begin()) return nullptr;
  Watched& region = std::prev(above)->second;
  return address - region.base < region.size ? &region : nullptr;
}

double HeatMap::total(float Granule::*figure) const noexcept {
  double sum = 0;
  for (const auto& [base, region] : regions_) {
    for (const Granule& each : region.granules) sum += each.*figure;
  }
  return sum;
}

void HeatMap::cover(const BufferEndEstimator::Stretch& stretch) {
  for (Address start = stretch.from; start < stretch.to;) {
    Watched* region = region_around(start);
    if (region == nullptr) return;
    const Address end = std::min(stretch.to, region->end());
    cover_within(*region, {std::exchange(start, end), end, stretch.chance, stretch.is_guess});
  }
}

void HeatMap::cover_within(Watched& region, const BufferEndEstimator::Stretch& stretch) {
  const auto [from, to, chance, is_guess] = stretch;
  std::vector<Granule>& granules = with_granules(region).granules;
  double all = 0;
  double on_host = 0;
  for (Address start = from; start < to; ++visits_) {
    const size_t index = (start - region.base) / granule;
    const Address end = std::min(to, region.base + (index + 1) * granule);
    const float share = static_cast<float>(end - start) / granule * chance;
    Granule& each = granules[index];
    each.uses += share;
    const std::uint32_t idle = static_cast<std::uint32_t>(now_) - each.last_use;
    if (idle >= recurrence_ / 2) reawakened_ += share;
    each.last_use = static_cast<std::uint32_t>(now_);
    all += share;
    on_host += region.is_on_host(index) ? share : 0;
    start = end;
  }
  use_in_epoch_.all += all;
  if (is_guess) use_in_epoch_.guessed += all;
  if (on_host > 0) use_in_epoch_.on_host[region.site] += on_host;
}

void HeatMap::end_launch() {
  if (std::exchange(has_new_votes_, false) || now_ % 64 == 0) {
    const Time before = epoch_length();
    constexpr double share_that_makes_a_step = 0.06;
    step_ = steps_.length(static_cast<double>(watched_bytes_) / granule * share_that_makes_a_step,
                          now_);
    buffer_ends.set_step(step_);
    // The epochs so far have been much shorter than the step, so their heat is misleading.
    if (step_ > before + before / 2) return end_epoch(true);
  }
  if (now_ - epoch_start_ >= epoch_length()) return end_epoch(false);
  // During the first epoch, update the estimate whenever the number of launches doubles. A short
  // run may never finish an epoch, and may have freed its regions by the time of its report.
  if (epoch_start_ == 0 && std::has_single_bit(now_)) update_ideal_shares();
}

/// Returns the length of an epoch in launches: the fewest whole steps that reach the shortest
/// epoch. While no step is known, epochs grow with the run, up to three times the shortest.
HeatMap::Time HeatMap::epoch_length() const noexcept {
  const Time shortest = shortest_epoch_ > 0 ? std::max<Time>(shortest_epoch_, 16) : 4096;
  if (step_ == 0) return std::clamp(epoch_start_, shortest, 3 * shortest);
  return (shortest + step_ - 1) / step_ * step_;
}

/// Returns the share of this epoch's uses that fell on other granules than the last epoch's uses.
float HeatMap::difference_from_last_epoch() const noexcept {
  const double uses = total(&Granule::uses);
  const double latest = total(&Granule::latest);
  if (uses == 0 || latest == 0) return 1;
  double difference = 0;
  for (const auto& [base, region] : regions_) {
    for (const Granule& each : region.granules) {
      difference += std::max(0.0, each.uses / uses - each.latest / latest);
    }
  }
  return static_cast<float>(difference);
}

/// Detects whether the workload has changed, by comparing recent uses with the heat. A change must
/// show in both this epoch and the last. A single epoch may differ by chance, as when batches vary
/// in length.
HeatMap::Change HeatMap::detect_workload_change(float launches) const noexcept {
  const double uses = total(&Granule::uses) / launches;
  const double heat = total(&Granule::heat);
  if (uses == 0 || heat == 0) return Change::none;
  double unforeseen = 0;
  double abandoned = 0;
  for (const auto& [base, region] : regions_) {
    for (const Granule& each : region.granules) {
      const auto [less, more] = std::minmax({each.uses / launches, each.latest});
      unforeseen += std::max(0.0, less / uses - 1.5 * each.heat / heat);
      abandoned += std::max(0.0, each.heat / heat - 1.5 * more / uses);
    }
  }
  if (unforeseen > 0.05) return Change::uses_cold_memory;
  return abandoned > 0.1 ? Change::leaves_hot_memory : Change::none;
}

/// Folds this epoch's uses into the heat, and starts a new epoch. `step_has_grown` says that the
/// step has proved longer than the epochs were. Those epochs then say little, so the heat is
/// replaced by each region's average over its whole life.
void HeatMap::end_epoch(bool step_has_grown) {
  constexpr unsigned longest_memory = 6;
  const Time length = now_ - std::exchange(epoch_start_, now_);
  const auto launches = static_cast<float>(length);
  const float difference = difference_from_last_epoch();
  const bool steps_vary = repetition_.steps_vary(step_or_epoch());
  // If the job's steps always vary, only a large difference can mean that the workload has changed.
  const Change change =
      steps_vary && difference < 0.6F ? Change::none : detect_workload_change(launches);
  const bool restarts_average = step_has_grown || change != Change::none;
  // The weight that earlier epochs keep in the estimate of the traffic.
  const float kept = step_has_grown ? 1
                                    : std::min(change == Change::uses_cold_memory ? 0.25F : 0.6F,
                                               RepetitionDetector::weight_of_the_past(difference));
  // Once epochs repeat, average over fewer of them, so that the job's start is soon forgotten.
  const float most_averaged =
      !steps_vary && RepetitionDetector::is_repeat(difference) ? 1.5F : longest_memory;
  repetition_.note_epoch(difference, length, step_or_epoch());
  const bool was_used = use_in_epoch_.all > 0;
  for (auto& [base, region] : regions_) {
    // If steps vary, a new region was probably made for a rare large step. Treat it as having been
    // cold until now.
    if (steps_vary && region.epochs == 0) region.epochs = longest_memory;
    region.epochs = restarts_average ? 1 : std::min(region.epochs + 1, longest_memory + 1);
    // The first epoch after the workload changes still holds some of the old workload, so the
    // second epoch replaces it.
    const float averaged =
        std::min(static_cast<float>(std::max(region.epochs, 2U) - 1), most_averaged);
    const auto age = static_cast<float>(std::max<Time>(now_ - region.since, 1));
    const float watched = steps_vary ? launches : std::min(launches, age);
    for (Granule& each : region.granules) {
      each.earlier += each.uses;
      const float uses = std::exchange(each.uses, 0.0F);
      const float rate = step_has_grown ? each.earlier / age : uses / watched;
      each.heat += (rate - each.heat) / averaged;
      each.latest = step_has_grown ? rate : uses / launches;
      if (was_used) each.traffic_earlier = kept * each.traffic_earlier + uses;
      if (restarts_average) each.moves = 0;
    }
    if (step_has_grown) region.epochs = 0;
  }
  if (!was_used) return;
  Used ended = std::exchange(use_in_epoch_, {});
  ended.all += kept * earlier_use_.all;
  ended.guessed += kept * earlier_use_.guessed;
  for (const auto& [site, granules] : earlier_use_.on_host) {
    if (granules > 1e-6) ended.on_host[site] += kept * granules;
  }
  earlier_use_ = std::move(ended);
  update_ideal_shares();
}

void HeatMap::update_ideal_shares() {
  share_by_use_ = ideal_share(Region::Kind::plain);
  share_when_settled_ = ideal_share(Region::Kind::movable);
}

/// Returns the share of the uses that would go to the host under an ideal placement: one with as
/// many granules on the host as now, but with the coldest granules there. Only regions of the kinds
/// up to `last_that_moves` take part.
double HeatMap::ideal_share(Region::Kind last_that_moves) const {
  std::vector<float> movable;
  size_t spilled = 0;
  double on_host = 0;
  double all = 0;
  for (const auto& [base, region] : regions_) {
    for (size_t at = 0; at * granule < region.size; ++at) {
      const Granule each = region.granules.empty() ? Granule{} : region.granules[at];
      // In the first epoch `heat` is 0, and at the end of an epoch `uses` is 0.
      const float heat = each.heat + each.uses;
      all += heat;
      if (region.kind > last_that_moves) {
        on_host += region.is_on_host(at) ? heat : 0;
      } else {
        movable.push_back(heat);
        spilled += region.is_on_host(at) ? 1 : 0;
      }
    }
  }
  const auto coldest_end = movable.begin() + static_cast<std::ptrdiff_t>(spilled);
  std::ranges::nth_element(movable, coldest_end);
  std::for_each(movable.begin(), coldest_end, [&](float heat) { on_host += heat; });
  return on_host > 0 ? on_host / all : 0;
}

}  // namespace spillway
