// Decides when granules are swapped by their heat, and whether the swaps are kept.
//
// Where the extents of buffers are known, the heat is right, and swaps are simply made. Where they
// are guessed, the heat can be wrong by any amount, so the swaps are a trial. A trial measures the
// job's pace, swaps a little, and measures again. It goes on in ever larger stages while the pace
// holds, and is undone if the pace falls.
#pragma once

#include <deque>
#include <optional>

#include "pools/heat/pace_meter.h"
#include "pools/residency/planners.h"
#include "pools/stats/usage.h"

namespace spillway {

/// It makes no move itself, and takes its time from the caller. Only one thread may use it.
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): a device has only one.
class Trials {
 public:
  /// Takes the next sample of the job's pace. `spilled` is how many bytes are on the host now.
  void observe(const PaceSample& sample, size_t spilled = 0);

  /// Has the next trial, and the report, go only by samples that begin after `now`.
  void forget_paces(Instant now) noexcept {
    if (phase_ == Phase::resting) before_.clear();
    settled_at_ = now;
  }

  /// Returns the moves of one round. Call it only when all earlier moves have arrived.
  std::vector<Move> plan(const Situation& situation, size_t device_bytes, Instant now);

  Swaps describe() const noexcept;

 private:
  /// The latest samples of the pace, under one placement and one mix of kernels.
  class Paces {
   public:
    void add(double pace);
    void clear() noexcept { paces_.clear(); }
    size_t count() const noexcept { return paces_.size(); }

    /// These two need at least one sample.
    double mean() const;
    double noise() const;  ///< The variance, relative to the squared mean.

   private:
    std::vector<double> without_pauses() const;

    std::deque<double> paces_;
  };

  enum class Phase : std::uint8_t {
    resting,    ///< No trial is running. Samples go to `before_`.
    swapping,   ///< A stage's moves are on their way.
    measuring,  ///< Samples go to `after_`.
    passed,     ///< The stage hasn't slowed the job, and the next one may start.
    undoing
  };

  /// How many samples it takes to know the pace well enough, given the noise before the trial.
  size_t samples_needed() const;
  void judge_stage(Instant now);
  void fail(Instant now);
  void undo(const Origins& swaps);
  void start_new_workload(const KernelMix& mix);

  std::vector<Move> plan_without_trial(const Situation& situation, size_t device_bytes);
  std::vector<Move> plan_stage(const Situation& situation, size_t device_bytes, Instant now);
  void note_first_swap();
  void report_pace_before(const PaceSample& sample, size_t spilled);

  Phase phase_ = Phase::resting;
  std::optional<KernelMix> mix_;  ///< That of the workload's first sample.
  Instant settled_at_;            ///< Samples that began before this have moves in them.
  bool is_settling_ = false;      ///< Moves have been planned since `settled_at_`.
  Paces before_;
  Paces after_;

  size_t stage_bytes_ = 0;

  /// The last stage has passed, but a loss of a tenth is within the noise. A larger stage may yet
  /// show a gain. If there is none to make, the trial fails.
  bool may_hide_a_loss_ = false;

  Instant trial_start_;
  Instant next_trial_;
  unsigned failures_ = 0;  ///< Trials undone since the last one that raised the pace.

  Origins unproven_;  ///< The swaps of this trial that haven't been seen to raise the pace.
  Origins all_;       ///< Every swap of this workload that has rested on a guess.
  Origins to_undo_;

  /// Counts the samples until the pace is known well enough for a report. See `plan_without_trial`.
  unsigned samples_seen_ = 0;
  bool is_pace_known_ = false;

  // For the report.
  Swaps swaps_;
  bool has_swapped_ = false;   ///< Since the pace before was measured.
  size_t reported_spill_ = 0;  ///< What was on the host then.
  std::uint64_t reported_step_ = 0;
  std::optional<KernelMix> reported_mix_;  ///< The workload that the two paces belong to.
  Paces latest_;
};

}  // namespace spillway
