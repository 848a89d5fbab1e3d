// How much the job's launches use each granule of one device's regions.
//
// Uses are counted for an epoch, which is a whole number of the job's steps. Then they go into each
// granule's heat, a decaying average.
#pragma once

#include <array>
#include <span>
#include <utility>

#include "pools/core/sizing.h"
#include "pools/heat/buffer_end_estimator.h"
#include "pools/heat/repetition.h"
#include "pools/heat/step_length.h"

namespace spillway {

/// Estimates, as shares of the bytes that one device's recent launches have used. A granule that
/// has been swapped since counts mostly where it lies now.
struct Traffic {
  double on_host = 0;
  double on_host_by_use = 0;  ///< If as many bytes had spilled, but the coldest.
  std::map<SiteId, double> on_host_by_site;
};

class HeatMap {
 public:
  using Time = StepLength::Time;

  struct Granule {
    float heat = 0;             ///< Uses for each launch. A use of half of it counts as half.
    float latest = 0;           ///< The same, in the last epoch alone.
    float uses = 0;             ///< In this epoch.
    float earlier = 0;          ///< In all before.
    float traffic_earlier = 0;  ///< Its part of `earlier_use_`.
    std::uint32_t last_use = 0;
    std::uint8_t moves = 0;  ///< Since the job last changed its habits.
  };

  struct Watched : Region {
    Time since = 0;
    unsigned epochs = 0;            ///< Since the job last changed its habits.
    std::vector<Granule> granules;  ///< Empty until the region is used or moved.
  };

  /// It replaces any region that it overlaps, whose end must have gone unseen.
  void add(const Region& region);
  void remove(Address base, std::uint64_t serial) noexcept;

  /// For a run of granules that SPILLWAY_PLACEMENT=use has started to move.
  void note_move(Address start, size_t bytes, bool to_host);

  /// A kernel, with those words of its parameters that may be pointers.
  void launch(std::uint64_t kernel, std::span<const Address> pointers);

  /// A copy or a set.
  void use_range(Address start, size_t bytes);

  /// For a stretch of the job in which it hasn't paused. That sets the shortest epoch.
  void note_pace(Time launches, double seconds) noexcept;

  Time now() const noexcept { return now_; }
  bool is_steady() const noexcept { return repetition_.is_steady(); }

  /// Its heat, or more if this epoch has had more uses already.
  float least_heat(const Granule& granule) const noexcept {
    return std::max(granule.heat, granule.uses / static_cast<float>(epoch_length()) / 2);
  }

  /// How many granules have been visited so far, as a measure of the work done.
  std::uint64_t visits() const noexcept { return visits_; }

  /// The heat of a region's granules. It is empty if they have never been used.
  std::span<const Granule> granules_of(Address base, std::uint64_t serial) const noexcept;

  /// Empty until a kernel has been seen to use the device.
  std::optional<Traffic> traffic() const;

  BufferEndEstimator buffer_ends;

 private:
  enum class Change : std::uint8_t { none, uses_cold_memory, leaves_hot_memory };

  struct Used {
    double all = 0;
    std::map<SiteId, double> on_host;
  };

  static Watched& with_granules(Watched& region);
  Watched* region_around(Address address) noexcept;
  double total(float Granule::*figure) const noexcept;

  /// Counts a use of the stretch, which may run on from one region into the next.
  void cover(const BufferEndEstimator::Stretch& stretch);
  void cover_within(Watched& region, const BufferEndEstimator::Stretch& stretch);
  void follow(std::uint64_t signature, auto cover_all);
  void end_launch();
  Time epoch_length() const noexcept;
  Time step_or_epoch() const noexcept { return step_ > 0 ? step_ : epoch_length(); }
  float difference_from_last_epoch() const noexcept;
  Change change_of_habits(float launches) const noexcept;
  void end_epoch(bool step_has_grown);
  double share_by_use() const;

  std::map<Address, Watched> regions_;
  Used use_in_epoch_;
  Used earlier_use_;  ///< A decaying sum over the epochs before.
  double share_by_use_ = 0;
  bool has_kernels_ = false;
  size_t watched_bytes_ = 0;
  std::array<std::uint64_t, 12>
      last_kernels_{};  ///< They set an operand's `OperandRole`. Newest last.
  StepLength steps_;
  RepetitionDetector repetition_;
  Time now_ = 0;
  Time last_removal_ = 0;
  Time epoch_start_ = 0;
  Time step_ = 0;  ///< 0 while it is unknown.
  Time shortest_epoch_ = 0;
  Time recurrence_ = 0;  ///< These two are of the pointer that is being followed.
  double reawakened_ = 0;
  bool has_new_votes_ = false;
  std::uint64_t visits_ = 0;
};

}  // namespace spillway
