#include "pools/residency/trials.h"

namespace spillway {
namespace {

/// A change of the pace within `least_change` counts as none, as the clock is no finer. In a noisy
/// job so does any that the noise can explain, but never more than `tolerance`.
constexpr double least_change = 0.01;
constexpr double tolerance = 0.05;

constexpr size_t fewest_samples = 3;
constexpr size_t most_samples = 16;

/// The first stage swaps this part of the device, so that a wrong guess costs little. Each further
/// stage swaps `stage_growth` times as much.
constexpr size_t parts_of_first_stage = 64;
constexpr size_t stage_growth = 4;

/// After a failed trial, the job runs this many times as long before the next, and each further
/// failure doubles that. So failed trials take a small and shrinking share of a run.
constexpr unsigned rest_after_failure = 16;
constexpr unsigned most_doublings = 10;

constexpr double squared(double value) { return value * value; }

}  // namespace

/// A job's first steps differ from its later ones, and would pass for noise. So once the latest
/// samples agree more closely than noise would let them, the earlier ones are dropped.
void Trials::Paces::add(double pace) {
  constexpr size_t latest = 4;
  if (count() == most_samples) paces_.pop_front();
  paces_.push_back(pace);
  if (count() <= latest) return;
  const auto [least, most] = std::minmax_element(paces_.end() - latest, paces_.end());
  const double earlier = *(paces_.end() - latest - 1);
  const bool do_latest_agree = *most < *least * (1 + 2 * least_change);
  if (do_latest_agree && std::abs(earlier / pace - 1) > tolerance) {
    paces_.erase(paces_.begin(), paces_.end() - latest);
  }
}

/// A sample that is several times slower than the median has a pause in it, as when a server waits
/// for a request. Before a trial it would make any swap look like a gain.
std::vector<double> Trials::Paces::without_pauses() const {
  constexpr double slowest = 3;
  std::vector<double> paces(paces_.begin(), paces_.end());
  std::ranges::sort(paces);
  const double median = paces[paces.size() / 2];
  std::erase_if(paces, [median](double pace) { return pace * slowest < median; });
  return paces;
}

/// The harmonic mean, which is the pace over all the samples if each has as many launches.
double Trials::Paces::mean() const {
  const std::vector<double> paces = without_pauses();
  double time = 0;
  for (const double pace : paces) time += 1 / pace;
  return static_cast<double>(paces.size()) / time;
}

double Trials::Paces::noise() const {
  const std::vector<double> paces = without_pauses();
  const double average = mean();
  double sum = 0;
  for (const double pace : paces) sum += squared(average / pace - 1);
  return paces.size() > 1 ? sum / static_cast<double>(paces.size() - 1) : 0;
}

void Trials::observe(const PaceSample& sample, size_t spilled) {
  const bool is_same_work = mix_ && mix_->is_like(sample.mix);
  if (!is_same_work) start_new_workload(sample.mix);
  samples_seen_ += sample.is_whole_steps ? most_samples / 4 : 1;
  is_pace_known_ |= (is_same_work && sample.is_whole_steps) || samples_seen_ >= most_samples;
  if (sample.is_whole_steps) report_pace_before(sample, spilled);

  // The first sample of a workload may hold the end of the one before.
  if (!is_same_work || is_settling_ || sample.start < settled_at_) return;
  if (has_swapped_ && reported_mix_ && reported_mix_->is_like(sample.mix) &&
      latest_.count() < most_samples) {
    latest_.add(sample.pace());
    swaps_.pace_after = latest_.mean();
  }
  if (phase_ == Phase::resting) {
    before_.add(sample.pace());
  } else if (phase_ == Phase::measuring) {
    after_.add(sample.pace());
    judge_stage(sample.end);
  }
}

/// The sample stands as the pace before the swaps, if other moves leave no undisturbed one. A job's
/// first step has other kernels than the later ones, and often far less on the host. So the
/// comparison starts again if it would be with such a step, or with an inner loop that passed for
/// one.
void Trials::report_pace_before(const PaceSample& sample, size_t spilled) {
  const bool is_other_work = !reported_mix_ || !reported_mix_->is_like(sample.mix);
  if (spilled > 2 * reported_spill_ || sample.step > 2 * reported_step_ ||
      (is_other_work && swaps_.pace_after == 0)) {
    has_swapped_ = false;
  }
  if (has_swapped_) return;
  swaps_.pace_before = sample.pace();
  swaps_.pace_after = 0;
  reported_mix_ = sample.mix;
  reported_spill_ = spilled;
  reported_step_ = sample.step;
}

/// Swaps that have helped one workload can harm the next, and the guessed heat wouldn't show it.
void Trials::start_new_workload(const KernelMix& mix) {
  mix_ = mix;
  before_.clear();
  if (!all_.empty()) undo(std::exchange(all_, {}));
}

size_t Trials::samples_needed() const {
  const double needed = before_.noise() / squared(tolerance / 2);
  return std::clamp(static_cast<size_t>(needed), fewest_samples, most_samples);
}

/// A clear fall or rise decides early. "Clear" is three standard errors beyond `least_change`.
void Trials::judge_stage(Instant now) {
  const double change = after_.mean() / before_.mean() - 1;
  const double variance = before_.noise() * (1 / static_cast<double>(before_.count()) +
                                             1 / static_cast<double>(after_.count()));
  const double beyond = std::abs(change) - least_change;
  const bool is_clear = beyond > 0 && squared(beyond) > squared(3) * variance;
  const bool is_complete = after_.count() >= samples_needed();

  if ((change < 0 && is_clear) || (change < -tolerance && is_complete)) {
    fail(now);
  } else if (is_complete) {
    phase_ = Phase::passed;
    may_hide_a_loss_ = squared(change + 2 * tolerance) < variance;
    if (!is_clear) return;
    // Later stages have to keep this gain, and only they are undone if they don't.
    unproven_.clear();
    before_ = after_;
    failures_ = 0;
  }
}

void Trials::fail(Instant now) {
  const unsigned rest = rest_after_failure << std::min(failures_++, most_doublings);
  next_trial_ = now + rest * (now - trial_start_);
  ++swaps_.trials_undone;
  undo(std::exchange(unproven_, {}));
}

void Trials::undo(const Origins& swaps) {
  for (const auto& [address, origin] : swaps) to_undo_[address] = origin;
  unproven_.clear();
  before_.clear();
  phase_ = Phase::undoing;
}

std::vector<Move> Trials::plan(const Situation& situation, size_t device_bytes, Instant now) {
  if (std::exchange(is_settling_, false)) settled_at_ = now;
  std::vector<Move> moves;
  if (phase_ == Phase::swapping) {
    phase_ = Phase::measuring;
  } else if (phase_ == Phase::undoing) {
    moves = plan_return(situation, to_undo_);
    if (moves.empty()) {
      to_undo_.clear();
      phase_ = Phase::resting;
    }
  } else if (situation.heat.are_extents_known()) {
    // The known heat corrects whatever earlier guesses have done.
    phase_ = Phase::resting;
    unproven_.clear();
    all_.clear();
    moves = plan_without_trial(situation, device_bytes);
  } else if (phase_ != Phase::measuring) {
    moves = plan_stage(situation, device_bytes, now);
  }
  is_settling_ = !moves.empty();
  if (is_settling_) latest_.clear();
  return moves;
}

/// The first swap waits for the pace, so that the report can compare it with the pace afterwards.
/// That takes two samples of whole steps, and never more than four.
std::vector<Move> Trials::plan_without_trial(const Situation& situation, size_t device_bytes) {
  std::vector<Move> moves =
      plan_by_use(situation, is_pace_known_ ? most_swapped_in_a_round(device_bytes) : 0);
  if (is_swap(moves)) {
    note_first_swap();
    before_.clear();
  }
  return moves;
}

std::vector<Move> Trials::plan_stage(const Situation& situation, size_t device_bytes, Instant now) {
  const bool is_first = phase_ == Phase::resting;
  if (is_first && (now < next_trial_ || before_.count() < fewest_samples ||
                   before_.count() < samples_needed())) {
    return {};
  }
  stage_bytes_ = is_first ? round_up(device_bytes / parts_of_first_stage, sizing::granule)
                          : std::min(stage_growth * stage_bytes_, device_bytes);
  std::vector<Move> moves = plan_by_use({situation.segments, {}, situation.heat}, stage_bytes_);
  if (moves.empty() && !is_first && may_hide_a_loss_) {
    fail(now);
    return {};
  }
  if (moves.empty()) {
    swaps_.trials_kept += is_first ? 0 : 1;
    unproven_.clear();
    phase_ = Phase::resting;
    return {};
  }
  if (is_first) trial_start_ = now;
  note_first_swap();
  note_origins(moves, unproven_);
  note_origins(moves, all_);
  after_.clear();
  phase_ = Phase::swapping;
  return moves;
}

void Trials::note_first_swap() {
  if (std::exchange(has_swapped_, true) || before_.count() == 0) return;
  swaps_.pace_before = before_.mean();
  reported_mix_ = mix_;
}

Swaps Trials::describe() const noexcept {
  return has_swapped_ ? swaps_ : Swaps{0, 0, swaps_.trials_kept, swaps_.trials_undone};
}

}  // namespace spillway
