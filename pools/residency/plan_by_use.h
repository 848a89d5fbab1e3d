// Chooses which granules change sides, so that the coldest lie on the host.
#pragma once

#include "pools/heat/heat_map.h"

namespace spillway {

/// A move to the device comes after the one that makes room for it. Each is a run of neighbouring
/// granules, and those for swaps come to at most `most_swapped` each way.
std::vector<Move> choose_moves(HeatMap& map, int device, Room room, size_t most_swapped);

/// How much one round may swap: a full device can change sides in under two seconds.
constexpr size_t most_swapped_in_a_round(size_t device_bytes) {
  return std::max(32 * MiB, device_bytes / 12);
}

}  // namespace spillway
