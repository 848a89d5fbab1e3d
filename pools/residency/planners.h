// Planners decide which granules should change sides. Each is a pure function: it reads the granule
// maps, the budget and the heat, and returns moves. The `Mover` checks each move and makes it.
#pragma once

#include <functional>
#include <map>

#include "pools/heat/heat_map.h"

namespace spillway {

/// What a planner knows of a movable segment.
struct MovableSegment {
  Address base = 0;
  std::uint64_t serial = 0;
  std::shared_ptr<const GranuleMap> granules;
};

/// What the device's budget says, in bytes. At most one of the two is above 0.
struct Room {
  size_t free = 0;    ///< So much may come to the device.
  size_t excess = 0;  ///< So much has to leave it.
};

/// All that a planner may read.
struct Situation {
  std::span<const MovableSegment> segments;  ///< In the order of their addresses.
  Room room;
  const HeatMap& heat;  ///< It also gives the job's time, which is counted in launches.
};

/// A move to the device must come after any move that makes room for it.
using Planner = std::function<std::vector<Move>(const Situation&)>;

/// Fills the free room with granules from the host, from the lowest address up. This planner and
/// the next serve SPILLWAY_PLACEMENT=order, and any job whose heat is a guess.
std::vector<Move> plan_promotion(const Situation& situation);

/// Clears the excess, for a request or for a new limit. Promoted granules leave
/// first, as they were on the host before. Other granules leave only if `may_demote_any`.
std::vector<Move> plan_demotion(const Situation& situation, bool may_demote_any);

/// Fills the free room with the hottest granules from the host, and
/// clears the excess with the coldest on the device. It also swaps hot granules for colder ones, up
/// to `most_swapped` bytes each way.
std::vector<Move> plan_by_use(const Situation& situation, size_t most_swapped);

/// Where a granule lay before it was swapped. `Origins` has them by the granule's address.
struct Origin {
  std::uint64_t serial = 0;
  bool is_host = false;
};
using Origins = std::map<Address, Origin>;

/// Adds the granules of a plan to `origins`. A granule that is there already keeps its first
/// origin.
void note_origins(std::span<const Move> plan, Origins& origins);

/// Undoes swaps. It brings back the granules that have left the device, and makes room for them by
/// sending back those that have come.
std::vector<Move> plan_return(const Situation& situation, const Origins& origins);

/// Whether a plan moves granules both ways.
inline bool is_swap(std::span<const Move> plan) {
  return std::ranges::adjacent_find(plan, std::not_equal_to(), &Move::to_host) != plan.end();
}

/// How much one round may swap. At ten rounds a second, a whole device can change sides in under
/// two seconds.
constexpr size_t most_swapped_in_a_round(size_t device_bytes) {
  return std::max(32 * MiB, device_bytes / 12);
}

/// Adds one granule to a plan. It extends the last move if it can, as long runs need fewer calls.
inline void add_to_plan(std::vector<Move>& moves, const MovableSegment& segment, size_t index,
                        bool to_host) {
  const GranuleMap::Run one{index * GranuleMap::granule, GranuleMap::granule};
  Move* last = moves.empty() ? nullptr : &moves.back();
  if (last == nullptr || last->base != segment.base || last->to_host != to_host ||
      (last->run.end() != index && last->run.first() != index + 1)) {
    moves.push_back({segment.base, segment.serial, one, to_host});
  } else {
    last->run = {std::min(last->run.offset, one.offset), last->run.bytes + one.bytes};
  }
}

}  // namespace spillway
