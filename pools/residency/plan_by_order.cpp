// The planners that need no heat. They keep each segment's first part on the device and
// its last part on the host, as it was placed.
#include "pools/residency/planners.h"

namespace spillway {

using sizing::granule;

std::vector<Move> plan_promotion(const Situation& situation) {
  std::vector<Move> moves;
  size_t left = situation.room.free / granule;
  for (const MovableSegment& segment : situation.segments) {
    for (size_t at = 0; at < segment.granules->count() && left > 0; ++at) {
      if (!segment.granules->is_on_host(at)) continue;
      add_to_plan(moves, segment, at, false);
      --left;
    }
  }
  return moves;
}

std::vector<Move> plan_demotion(const Situation& situation, bool may_demote_any) {
  std::vector<Move> moves;
  size_t left = round_up(situation.room.excess, granule) / granule;
  const auto take_from_the_ends = [&](bool promoted) {
    for (const MovableSegment& segment : situation.segments) {
      const GranuleMap& map = *segment.granules;
      for (size_t at = map.count(); at-- > 0 && left > 0;) {
        if (map.place(at) != GranuleMap::Place::device || map.is_promoted(at) != promoted) continue;
        add_to_plan(moves, segment, at, true);
        --left;
      }
    }
  };
  take_from_the_ends(true);
  if (may_demote_any) take_from_the_ends(false);
  return moves;
}

}  // namespace spillway
