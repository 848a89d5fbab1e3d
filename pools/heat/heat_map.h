// Measures how much the job's launches use each granule (2 MiB) of one device's watched regions.
//
// Time is counted in launches, and a copy or a set counts as a launch. Uses are added up over an
// epoch, which is normally a whole number of the job's steps, such as training iterations. At the
// end of an epoch they go into each granule's heat, which is a decaying average.
#pragma once

#include <array>
#include <span>
#include <utility>

#include "pools/core/sizing.h"
#include "pools/heat/buffer_end_estimator.h"
#include "pools/heat/repetition.h"
#include "pools/heat/step_length.h"

namespace spillway {

/// Estimates of how much of a device's recent memory traffic went to the host, as shares of the
/// bytes that its launches used. A granule that has moved since counts mostly where it lies now.
struct Traffic {
  double on_host = 0;
  double on_host_by_use = 0;        ///< What `on_host` would be if the coldest memory had spilled.
  double on_host_when_settled = 0;  ///< The same, if only what is movable now could spill.
  std::map<SiteId, double> on_host_by_site;
};

class HeatMap {
 public:
  using Time = StepLength::Time;

  struct Granule {
    float heat = 0;             ///< Average uses per launch. Using half of the granule counts 0.5.
    float latest = 0;           ///< Uses per launch in the last epoch alone.
    float uses = 0;             ///< Uses in the current epoch.
    float earlier = 0;          ///< Uses in all earlier epochs.
    float traffic_earlier = 0;  ///< This granule's part of `earlier_use_`.
    std::uint32_t last_use = 0;
    std::uint8_t moves = 0;  ///< Moves since the workload last changed.
  };

  struct Watched : Region {
    Time since = 0;                 ///< When the region was added.
    unsigned epochs = 0;            ///< Epochs since the workload last changed.
    std::vector<Granule> granules;  ///< Empty until the region is used or moved.
  };

  /// Starts to watch a region. Any region that overlaps it is removed, as that region must have
  /// been freed without the log recording it.
  void add(const Region& region);
  void remove(Address base, std::uint64_t serial) noexcept;

  /// Records that the mover has started to move a run of granules.
  void note_move(Address start, size_t bytes, bool to_host);

  /// Counts a launch. `pointers` are those words of the kernel's parameters that may be pointers.
  void launch(std::uint64_t kernel, std::span<const Address> pointers);

  /// Counts the launch of a graph whose kernels are unknown.
  void launch_unread_graph();

  /// Records a copy into `start`, which shows a buffer's extent unless `source` is on the device.
  void note_upload(Address start, size_t bytes, Address source);

  /// Counts a copy or a set, whose range is known exactly.
  void use_range(Address start, size_t bytes);

  /// Records that the job has made `launches` in `seconds` without a pause. That determines how
  /// many launches make the shortest epoch, which lasts about a quarter of a second.
  void note_pace(Time launches, double seconds) noexcept;

  Time now() const noexcept { return now_; }
  Time step() const noexcept { return step_; }

  /// Whether the heat rests on extents that tensors and copies have shown, and not on guesses.
  bool are_extents_known() const noexcept;

  bool is_steady() const noexcept { return repetition_.is_steady(); }

  /// Returns the granule's heat, or more if its uses so far in this epoch already show that it is
  /// much hotter.
  float least_heat(const Granule& granule) const noexcept {
    return std::max(granule.heat, granule.uses / static_cast<float>(epoch_length()) / 2);
  }

  /// How many granules have been visited so far, as a measure of the work done.
  std::uint64_t visits() const noexcept { return visits_; }

  /// Returns the figures of a region's granules. The result is empty if the region is unknown, or
  /// has never been used or moved.
  std::span<const Granule> granules_of(Address base, std::uint64_t serial) const noexcept;

  /// Returns nothing unless a kernel has used the device's memory, and the extents are known.
  std::optional<Traffic> traffic() const;

  BufferEndEstimator buffer_ends;

 private:
  enum class Change : std::uint8_t { none, uses_cold_memory, leaves_hot_memory };

  /// A sum of uses, in granules, and the part of it that fell on the host for each call site.
  struct Used {
    double all = 0;
    double guessed = 0;  ///< The part of `all` that rests on guessed extents.
    std::map<SiteId, double> on_host;
  };

  static Watched& with_granules(Watched& region);
  Watched* region_around(Address address) noexcept;
  double total(float Granule::*figure) const noexcept;

  /// Counts a use of the stretch, which may run on from one region into the next.
  void cover(const BufferEndEstimator::Stretch& stretch);
  void cover_within(Watched& region, const BufferEndEstimator::Stretch& stretch);

  /// Runs `cover_all`, which counts the uses of one operand. If the operand's `signature` has been
  /// seen before, the time since then gets a vote as the length of the job's step.
  void follow(std::uint64_t signature, auto cover_all);

  void end_launch();
  Time epoch_length() const noexcept;
  Time step_or_epoch() const noexcept { return step_ > 0 ? step_ : epoch_length(); }
  float difference_from_last_epoch() const noexcept;
  Change detect_workload_change(float launches) const noexcept;
  void end_epoch(bool step_has_grown);
  const Used& recent_use() const noexcept {
    return earlier_use_.all > 0 ? earlier_use_ : use_in_epoch_;
  }
  void update_ideal_shares();
  double ideal_share(Region::Kind last_that_moves) const;

  std::map<Address, Watched> regions_;
  Used use_in_epoch_;
  Used earlier_use_;  ///< A decaying sum over the epochs before.
  double share_by_use_ = 0;
  double share_when_settled_ = 0;
  bool has_kernels_ = false;
  size_t watched_bytes_ = 0;

  /// The most recent kernels, newest last. They determine an operand's `OperandRole`.
  std::array<std::uint64_t, 12> last_kernels_{};

  StepLength steps_;
  RepetitionDetector repetition_;
  Time now_ = 0;
  Time last_removal_ = 0;
  Time last_unread_graph_ = 0;
  Time epoch_start_ = 0;
  Time step_ = 0;  ///< The length of the job's step, or 0 while it is unknown.
  Time shortest_epoch_ = 0;

  // These two describe the operand in `follow`: the time since its signature was last seen, and how
  // many of its granules have been idle for at least half of that time.
  Time recurrence_ = 0;
  double reawakened_ = 0;

  bool has_new_votes_ = false;
  std::uint64_t visits_ = 0;
};

}  // namespace spillway
