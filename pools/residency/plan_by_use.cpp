#include "pools/residency/plan_by_use.h"

namespace spillway {
namespace {

using sizing::granule;

/// A granule on the host must be so much hotter than one on the device to take its place.
constexpr float hysteresis = 1.2F;

/// And each earlier move of either adds this, for up to ten, so that a tie ends the moving.
constexpr float hysteresis_for_a_move = 0.1F;

/// A round of swaps must spare this share of what goes to the host, or it isn't worth the moves.
constexpr double least_gain = 0.02;

/// A job that repeats itself has been placed already. Small gains are then mostly drift in the
/// heat.
constexpr double least_gain_when_steady = 0.15;

constexpr size_t granules_in_a_turn = 32;

struct Candidate {
  float heat;
  HeatMap::Watched* region;
  size_t index;

  Address address() const noexcept { return region->base + index * granule; }
  HeatMap::Granule& granule_state() const noexcept { return region->granules[index]; }
};

/// Among equals, neighbours stay together, so that moves are long runs.
void keep_first(std::vector<Candidate>& candidates, size_t count, bool hottest) {
  const auto end =
      candidates.begin() + static_cast<std::ptrdiff_t>(std::min(count, candidates.size()));
  std::ranges::partial_sort(candidates, end, {}, [hottest](const Candidate& each) {
    return hottest ? std::pair(-each.heat, each.address()) : std::pair(each.heat, ~each.address());
  });
  candidates.erase(end, candidates.end());
}

/// Takes up to `count` granules off the front of `chosen`.
void append_runs(std::span<Candidate>& chosen, size_t count, bool to_host,
                 std::vector<Move>& moves) {
  const std::span<Candidate> taken = chosen.first(std::min(count, chosen.size()));
  chosen = chosen.subspan(taken.size());
  for (const Candidate& each : taken) {
    const Move move{each.region->base, each.region->serial, each.index * granule, granule, to_host};
    Move* last = moves.empty() ? nullptr : &moves.back();
    if (last != nullptr && last->to_host == to_host && last->base == move.base &&
        last->offset + last->bytes == move.offset) {
      last->bytes += granule;
    } else {
      moves.push_back(move);
    }
  }
}

/// Granules leave before others take their place. They take turns in small groups, so that the host
/// never holds much more during a round than after it.
std::vector<Move> take_turns(std::span<Candidate> leaving, std::span<Candidate> arriving) {
  std::ranges::sort(leaving, {}, &Candidate::address);
  std::ranges::sort(arriving, {}, &Candidate::address);
  std::vector<Move> moves;
  append_runs(leaving, saturating_sub(leaving.size(), arriving.size()), true, moves);
  while (!arriving.empty()) {
    append_runs(leaving, granules_in_a_turn, true, moves);
    append_runs(arriving, granules_in_a_turn, false, moves);
  }
  return moves;
}

}  // namespace

std::vector<Move> choose_moves(HeatMap& map, int device, Room room, size_t most_swapped) {
  std::vector<Candidate> on_host;
  std::vector<Candidate> on_device;
  double host_traffic = 0;
  map.for_each_region(device, [&](HeatMap::Watched& region) {
    if (region.kind != Region::Kind::movable) return;
    for (size_t at = 0; at < region.granules.size(); ++at) {
      const HeatMap::Granule& each = region.granules[at];
      if (each.on_host) {
        on_host.push_back({each.heat, &region, at});
        host_traffic += on_host.back().heat;
      } else {
        on_device.push_back({map.least_heat(each), &region, at});
      }
    }
  });

  const size_t swaps = most_swapped / granule;
  size_t arriving = std::min(room.free / granule, on_host.size());
  size_t leaving = std::min(round_up(room.excess, granule) / granule, on_device.size());
  keep_first(on_host, arriving + swaps, true);
  keep_first(on_device, leaving + swaps, false);

  size_t swapped = 0;
  double gain = 0;
  for (; arriving + swapped < on_host.size() && leaving + swapped < on_device.size(); ++swapped) {
    const Candidate& hot = on_host[arriving + swapped];
    const Candidate& cold = on_device[leaving + swapped];
    const int moves = std::min(hot.granule_state().moves + cold.granule_state().moves, 10);
    if (hot.heat <= cold.heat * (hysteresis + hysteresis_for_a_move * static_cast<float>(moves)))
      break;
    gain += hot.heat - cold.heat;
  }
  const double least = map.is_steady() ? least_gain_when_steady : least_gain;
  if (gain >= least * host_traffic || swapped == swaps) {
    arriving += swapped;
    leaving += swapped;
  }

  return take_turns(std::span(on_device).first(leaving), std::span(on_host).first(arriving));
}

}  // namespace spillway
